"""A real PostgreSQL of the test's own, on a socket."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests import support

PGBOUNCER = Path("/usr/sbin/pgbouncer")


class Postgres:
    def __init__(self, directory, programs):
        self._directory, self._programs = directory, programs
        self.files = directory / "data" / "base"
        self.url = f"postgresql://postgres@/postgres?host={directory}"

    def run(self, program, *arguments):
        user = "nobody" if os.geteuid() == 0 else None
        command = [self._programs / program, "-D", self._directory / "data", *arguments]
        subprocess.run(command, user=user, cwd="/", check=True, stdout=subprocess.DEVNULL)

    def control(self, action, *options):
        settings = f"-c listen_addresses= -k {self._directory}"
        self.run("pg_ctl", "-l", self._directory / "log", "-o", settings, *options, action)

    @contextmanager
    def pooled(self, mode):
        """The address of a PgBouncer before it, which has fewer connections to it than a server has to the pooler."""
        if not PGBOUNCER.exists():
            support.missing("PgBouncer (.ci/rigs/databases installs it)")
        settings = self._directory / "pgbouncer.ini"
        settings.write_text(
            f"[databases]\npostgres = host={self._directory} user=postgres\n"
            f"[pgbouncer]\nunix_socket_dir = {self._directory}\nauth_type = any\n"
            f"pool_mode = {mode}\ndefault_pool_size = {20 if mode == 'session' else 3}\n"
        )
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen([PGBOUNCER, "--quiet", settings], user=user, cwd="/") as pooler:
            try:
                support.wait_until((self._directory / ".s.PGSQL.6432").exists)
                yield f"{self.url}&port=6432"
            finally:
                pooler.kill()


@contextmanager
def postgres():
    if (programs := max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)) is None:
        support.missing("PostgreSQL")
    with tempfile.TemporaryDirectory(prefix="sandbox-postgres-", dir="/tmp") as directory:
        if os.geteuid() == 0:
            shutil.chown(directory, "nobody")
        database = Postgres(Path(directory), programs)
        database.run("initdb", "--username=postgres", "--auth=trust", "--no-sync")
        database.control("start")
        try:
            yield database
        finally:
            database.control("stop", "--mode=immediate")
