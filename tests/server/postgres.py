"""A real PostgreSQL of the test's own, on a socket."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests import support


class Postgres:
    def __init__(self, directory, programs):
        self._directory, self._programs = directory, programs
        self.url = f"postgresql://postgres@/postgres?host={directory}"

    def run(self, program, *arguments):
        user = "nobody" if os.geteuid() == 0 else None
        command = [self._programs / program, "-D", self._directory / "data", *arguments]
        subprocess.run(command, user=user, cwd="/", check=True, stdout=subprocess.DEVNULL)

    def control(self, action, *options):
        settings = f"-c listen_addresses= -k {self._directory}"
        self.run("pg_ctl", "-l", self._directory / "log", "-o", settings, *options, action)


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
