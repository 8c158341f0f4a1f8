"""Tenants' variables at rest, and the databases that operators really have."""

import json
import secrets
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine

from sandbox import BackendError, PolicyError
from sandbox._base.places import state_directory
from sandbox._server.records import open_records
from sandbox._server.settings import Limits
from sandbox._server.store.sandboxes import Details, Record
from tests import support
from tests.server.postgres import postgres
from tests.server.serving import create, run, serving

SAMPLE_ID = "0" * 24
LOCAL = ("--allow-uncontained", "--policy=trusted")
SECRET = "made-up-value-of-a-tenant"


def holders(directory):
    """The files below it that have the secret in them."""
    return [file.name for file in directory.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def sample(version):
    return shutil.copy(support.SAMPLES / f"server-{version}.sqlite", state_directory("server") / "records.sqlite")


def variables(records):
    return {each.id: each.details.env for each in records.sandboxes.of("acme")}


def store_plain_text(database):
    """As version 2 did: for a sandbox that is there, and for many that have been deleted."""
    for name in ("kept", *range(50)):
        details = json.dumps({"env": {"TOKEN": SECRET}, "metadata": {"filler": "x" * 200}})
        database.execute(f"INSERT INTO sandboxes VALUES ('{name}', 'acme', 'p', 1, 2, 0, 0, '{details}', NULL)")
    database.execute("DELETE FROM sandboxes WHERE id <> 'kept'")


def sqlite_with_plain_text():
    with closing(sqlite3.connect(sample(2), isolation_level=None)) as database:
        database.execute("PRAGMA secure_delete = OFF")  # as in SQLite's own builds
        store_plain_text(database)
    assert holders(state_directory("server"))


def make_version_2(database):
    config = Config()
    config.set_main_option("script_location", "sandbox._server.store:migrations")
    engine = create_engine(database.url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as config.attributes["connection"]:
        command.upgrade(config, "2")
    engine.dispose()


def restart(server):
    server.process.kill()
    server.process.wait()
    server.start()


def test_variables_are_in_no_file_and_outlast_a_restart(tmp_path):
    with serving(tmp_path, *LOCAL) as server:
        token = server.token("acme")
        with server.client(token=token) as client:
            kept, deleted = (create(client, env={"TOKEN": SECRET}) for _ in range(2))
            assert client.patch(kept, json={"env": {"TOKEN": f"{SECRET}-2"}}).status_code == 200
            assert client.delete(deleted).status_code == 204
        assert holders(tmp_path) == []
        restart(server)
        with server.client(token=token) as client:
            assert run(client, kept, "echo $TOKEN")["stdout"] == f"{SECRET}-2\n"
    assert (tmp_path / "state/server/key").stat().st_mode & 0o777 == 0o600


def test_the_samples_open_with_their_variables():
    sample(2)
    with open_records() as records:
        assert variables(records) == {SAMPLE_ID: {"A": "1"}}
    sample(3)
    with open_records(None, support.SAMPLES / "server-3.key") as records:
        assert variables(records) == {SAMPLE_ID: {"API_KEY": "sample-value"}}
        assert records.sandboxes.of("acme")[0].details.metadata == {"user": "a"}


def test_old_plain_text_leaves_the_sqlite_file():
    sqlite_with_plain_text()
    with open_records() as records:
        assert holders(state_directory("server")) == []
        assert variables(records) == {"kept": {"TOKEN": SECRET}}


def test_an_upgrade_that_was_cut_short_is_finished(monkeypatch):
    def killed(*arguments):
        raise KeyboardInterrupt

    sqlite_with_plain_text()
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("sandbox._server.store.database.Database.erase_old_rows", killed)
        open_records().__enter__()
    with open_records() as records:
        assert (holders(state_directory("server")), variables(records)) == ([], {"kept": {"TOKEN": SECRET}})


def test_records_that_move_to_postgresql_leave_no_plain_text_behind():
    sqlite_with_plain_text()
    with postgres() as database, open_records(database.url) as records:
        assert (holders(state_directory("server")), variables(records)) == ([], {"kept": {"TOKEN": SECRET}})


def test_old_plain_text_leaves_postgresql_once_the_old_replicas_have_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr("sandbox._server.store.database._LEASE_WAIT_SECONDS", 0.5, raising=False)
    with postgres() as database, psycopg.connect(database.url, autocommit=True) as direct:
        make_version_2(database)
        store_plain_text(direct)
        direct.execute("INSERT INTO replicas VALUES ('old', '', extract(epoch from now()) + 1000)")
        direct.execute("CHECKPOINT")
        assert holders(database.files)
        with pytest.raises(PolicyError, match="Stop them all"), open_records(database.url):
            pass
        direct.execute("DELETE FROM replicas")
        with open_records(database.url) as records:
            direct.execute("CHECKPOINT")
            assert (holders(database.files), variables(records)) == ([], {"kept": {"TOKEN": SECRET}})

        (other := tmp_path / "other").write_text("1" * 64)
        direct.execute("UPDATE sandboxes SET variables = NULL")
        with pytest.raises(PolicyError, match="another key"), open_records(database.url, other):
            pass
        direct.execute("DELETE FROM encryption")  # the way on without a lost key
        with open_records(database.url, other) as records:
            assert variables(records) == {"kept": {}}


def test_a_key_that_will_not_do_is_refused_and_nothing_is_lost(tmp_path):
    sample(3)
    (tmp_path / "short").write_text("password")
    for key, problem in ((None, "another key"), (tmp_path / "short", "32 to"), (tmp_path / "absent", "No such file")):
        with pytest.raises(PolicyError, match=problem), open_records(None, key):
            pass
    assert support.cli("token", "list").returncode == 0  # tokens need no key
    with open_records(None, support.SAMPLES / "server-3.key") as records:
        assert variables(records) == {SAMPLE_ID: {"API_KEY": "sample-value"}}


def test_variables_that_are_moved_to_another_sandbox_do_not_open():
    with closing(sqlite3.connect(sample(3), isolation_level=None)) as database:
        database.execute("UPDATE sandboxes SET id = 'mine'")
    with open_records(None, support.SAMPLES / "server-3.key") as records, pytest.raises(BackendError, match="damaged"):
        variables(records)


@pytest.mark.parametrize(
    ("policy", "options", "problem"),
    [
        ('backend = "kubernetes"\nkubernetes.own_claim_size = "1GiB"', "--database=postgresql:///x", "share no volume"),
        ('filesystem.readable = ["keys"]', "--key-file=keys/key", "holds the server's key"),
    ],
    ids=["it would go with the pod", "tenants could read it"],
)
def test_a_key_in_the_wrong_place_is_refused(tmp_path, policy, options, problem):
    support.write_files(tmp_path, {"p.toml": f'container.image = "any"\n{policy}', "keys/key": "1" * 64})
    done = support.cli("serve", "--port=0", "--policy=p.toml", "--workspaces=workspaces", options, cwd=tmp_path)
    assert (done.returncode, problem in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_pgbouncer(mode):
    def life(number):
        record = Record(secrets.token_hex(12), "acme", "p", 1, 2, details=Details(env={"N": str(number)}))
        assert records.tokens.caller(token).tenant == "acme"
        records.sandboxes.add(record.row(), "one")
        records.sandboxes.assign(record.row(), "one", Limits())
        assert records.sandboxes.claim(record.id, "acme", "one")[0] == record
        records.sandboxes.forget(record.id)

    with postgres() as database, database.pooled(mode) as url, open_records(url) as records:
        token = records.tokens.create("acme")
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(life, range(100))) == [None] * 100


def test_a_pooler_that_allows_no_transactions_is_refused_at_the_start():
    with postgres() as database, database.pooled("statement") as url:
        done = support.cli("token", "list", "--database", url)
    assert (done.returncode, "statement pooling" in done.stderr) == (1, True), done.stderr


def test_no_wait_for_the_database_is_endless_behind_a_pooler(monkeypatch):
    with postgres() as database, database.pooled("transaction") as url, open_records(url) as records:
        with psycopg.connect(database.url) as operator, monkeypatch.context() as patched:
            operator.execute("LOCK TABLE tokens")
            patched.setattr("sandbox._server.store.postgresql._STATEMENT_SECONDS", 0.3)
            with pytest.raises(BackendError, match="canceling statement"):
                records.tokens.all()
        with records.tokens._database.alone() as connection:
            assert connection.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar() == "5s"


def _mapped_sqlite(process):
    with open(f"/proc/{process}/maps") as maps:
        return [line.split()[-1] for line in maps if "libsqlite3" in line]


def test_sandboxes_open_after_a_restart_on_sqlite_3_34(tmp_path):
    if not (library := support.RIGS / "old-sqlite/lib/libsqlite3.so.0").exists():
        support.missing("SQLite 3.34 (.ci/rigs/databases installs it)")

    def use_it(server):
        # Python refers to a few later functions, which nothing calls. The system's library supplies those.
        server.environment["LD_PRELOAD"] = f"{library} {_mapped_sqlite('self')[0]}"

    with serving(tmp_path, *LOCAL, prepare=use_it) as server:
        assert any("old-sqlite" in path for path in _mapped_sqlite(server.process.pid))
        token = server.token("acme")
        with server.client(token=token) as client:
            path = create(client)
            run(client, path, "echo kept >file")
        restart(server)
        with server.client(token=token) as client:
            assert run(client, path, "cat file")["stdout"] == "kept\n"
            assert client.post(f"{path}/checkpoints", json={}).is_success
