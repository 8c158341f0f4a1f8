"""Back-ups of a running server, and what a restore makes of them."""

import io
import os
import shutil
import stat
import subprocess
import time
import zipfile
from contextlib import nullcontext

import pytest

from sandbox import SandboxError, manage
from sandbox._server.backup import files
from sandbox._server.backup.restoring import Destination, restore
from sandbox._server.records import open_records
from sandbox._server.store.database import sqlite_file
from tests import support
from tests.server.postgres import postgres
from tests.server.serving import DATABASE, Server, create, refusal, run, serving

LOCAL = ("--allow-uncontained", "--policy=trusted", "--limit=check_every=0.2")
AWKWARD = r"""
mkdir -p private/empty '~' .git && chmod 700 private && echo text >'~/a' && echo x >.git/config
printf '#!/bin/sh' >tool && chmod 755 tool && ln tool twin && ln -s /etc/passwd outward && ln -s nowhere broken
printf a >"$(printf 'not-utf8-\377')" && printf b >"$(printf 'line\nbreak')" && touch -d 2020-02-02 old
printf start >sparse && truncate -s 1T sparse && printf end >>sparse && truncate -s 1G hole && mkfifo fifo
"""


def cli(server, *arguments):
    return support.cli(*map(str, arguments), "--workspaces", str(server.workspaces), env=server.environment)


def succeed(server, *arguments):
    done = cli(server, *arguments)
    assert done.returncode == 0, done.stderr


def facts(top):
    """All that a back-up promises to keep."""
    found = {}
    for path in top.rglob("*"):
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            found[path.relative_to(top)] = os.readlink(path)
        elif stat.S_ISDIR(status.st_mode):
            found[path.relative_to(top)] = status.st_mode, int(status.st_mtime)
        elif stat.S_ISREG(status.st_mode):
            with path.open("rb") as file:
                ends = file.read(100), os.pread(file.fileno(), 100, max(status.st_size - 100, 0))
            found[path.relative_to(top)] = status.st_mode, int(status.st_mtime), status.st_size, status.st_nlink, ends
    return found


def test_awkward_files_come_back_and_gnu_tar_reads_them_too(tmp_path):
    original, ours, gnus = (tmp_path / name for name in ("original", "ours", "gnus"))
    for directory in (original, ours, gnus):
        directory.mkdir()
    subprocess.run(["sh", "-ec", AWKWARD], cwd=original, check=True)
    packed = io.BytesIO()
    assert files.pack(original, packed) == (True, [])
    assert packed.tell() < 1 << 20
    packed.seek(0)
    files.unpack(packed, ours)
    subprocess.run(["tar", "-xp", "--delay-directory-restore"], cwd=gnus, input=packed.getvalue(), check=True)
    assert facts(ours) == facts(original) == facts(gnus)


def test_a_tree_that_is_too_deep_is_named_and_does_not_spoil_the_restore(tmp_path):
    support.write_files(tmp_path / "live", {"d/" * 300 + "lost": "", "d/" * 249 + "kept": "1"})
    (copy := tmp_path / "copy").mkdir()
    packed = io.BytesIO()
    assert files.pack(tmp_path / "live", packed).unreadable == ["d/" * 250 + "d"]
    files.unpack(io.BytesIO(packed.getvalue()), copy)
    assert (copy / ("d/" * 249 + "kept")).read_text() == "1"


@pytest.mark.parametrize(("changes", "is_of_one_moment"), [(1, True), (99, False)])
def test_a_workspace_that_changes_while_it_is_read_is_read_again(tmp_path, changes, is_of_one_moment):
    class Disturbing(io.BytesIO):
        left = changes

        def write(self, data):
            if self.left and data[:1] == b"1":  # "a" has been read, and "b" is next
                self.left -= 1
                for name in "ab":
                    with (tmp_path / "live" / name).open("a") as file:
                        file.write("+")
            return super().write(data)

    support.write_files(tmp_path / "live", {"a": "1", "b": "2"})
    packed = Disturbing()
    assert files.pack(tmp_path / "live", packed).is_of_one_moment == is_of_one_moment
    if is_of_one_moment:
        (copy := tmp_path / "copy").mkdir()
        files.unpack(io.BytesIO(packed.getvalue()), copy)
        assert [(copy / name).read_text() for name in "ab"] == ["1+", "2+"]


@pytest.mark.parametrize(
    "kinds",
    [
        "sqlite-sqlite",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("sqlite-postgresql", "postgresql-sqlite")),
    ],
)
def test_a_backup_restored_elsewhere_serves_the_same_files(tmp_path, kinds):
    old, new, backup = tmp_path / "old", tmp_path / "new", tmp_path / "backup.zip"
    old.mkdir(), new.mkdir()
    with postgres() if "postgresql" in kinds else nullcontext() as database:
        first, second = ({DATABASE: database.url} if kind == "postgresql" else {} for kind in kinds.split("-"))
        with serving(old, *LOCAL, prepare=lambda server: server.environment.update(first)) as server:
            token = server.token("acme")
            with server.client(token=token) as client:
                path = create(client, env={"KEY": "made-up-secret"}, metadata={"user": "a"})
                run(client, path, "echo first >file")
                checkpoint = client.post(f"{path}/checkpoints", json={}).json()["id"]
                snapshot = client.post(f"{path}/snapshots").json()["id"]
                run(client, path, "echo second >file")
                client.post(f"{path}/jobs", json={"command": "sleep 600"})
                own_token = client.post(f"{path}/token").json()["token"]
                support.wait_until(lambda: client.get("/v1/tenant/usage").json())
                succeed(server, "backup", backup)
                assert "Stop it" in cli(server, "restore", backup, "--replace").stderr
        assert backup.stat().st_mode & 0o777 == 0o600
        with zipfile.ZipFile(backup) as archive:
            everything = b"".join(map(archive.read, archive.namelist()))
        key = old / "state/server/key"
        assert not [
            each for each in (b"made-up-secret", key.read_bytes().strip(), token.encode()) if each in everything
        ]

        def restore_it(server):
            server.environment.update(second)
            assert "--key-file" in cli(server, "restore", backup).stderr
            assert not list(server.workspaces.iterdir())
            succeed(server, "restore", backup, "--key-file", key)
            assert "--replace" in cli(server, "restore", backup, "--key-file", key).stderr

        shutil.rmtree(old / "workspaces")
        with (
            serving(new, *LOCAL, f"--key-file={key}", prepare=restore_it) as server,
            server.client(token=token) as client,
        ):
            assert client.get("/v1/tenant/usage").json()[0]["metadata"] == {"user": "a"}
            with server.client(token=own_token) as itself:
                assert run(itself, path, "cat file; echo $KEY")["stdout"] == "second\nmade-up-secret\n"
            assert client.post(f"{path}/rollback", json={"to": checkpoint}).is_success
            assert client.get(f"{path}/files/file").text == "first\n"
            assert client.get(f"{create(client, snapshot=snapshot)}/files/file").text == "first\n"


@pytest.mark.long
def test_a_snapshots_variables_need_the_key_too_and_it_serves_without_them(tmp_path):
    old, new, backup = tmp_path / "old", tmp_path / "new", tmp_path / "backup.zip"
    old.mkdir(), new.mkdir()
    with serving(old, *LOCAL) as server, server.client(token=(token := server.token("acme"))) as client:
        run(client, (path := create(client, env={"KEY": "made-up-secret"})), "echo kept >file")
        snapshot = client.post(f"/sandboxes/{path[-24:]}/snapshots").json()["snapshotID"]
        client.delete(path)
        succeed(server, "backup", backup)

    def restore_it(server):
        assert "--key-file" in cli(server, "restore", backup).stderr
        succeed(server, "restore", backup, "--without-variables")

    with serving(new, *LOCAL, prepare=restore_it) as server, server.client(token=token) as client:
        made = client.post("/v2/sandboxes", json={"templateID": snapshot}).json()["sandboxID"]
        assert run(client, f"/v1/sandboxes/{made}", "cat file; echo $KEY")["stdout"] == "kept\n\n"
        assert server.events("variables lost")


@pytest.mark.long
def test_going_back_revives_no_token_and_lists_newer_workspaces_as_orphans(tmp_path):
    with serving(tmp_path, *LOCAL) as server:
        token, leaked = server.token("acme"), server.token("acme")
        with server.client(token=token) as client:
            path = create(client)
            run(client, path, "echo first >file")
            succeed(server, "backup", tmp_path / "backup.zip")
            run(client, path, "echo second >file")
            newer = create(client)
        support.cli("token", "revoke", leaked.split("_")[1], env=server.environment)
    succeed(server, "restore", tmp_path / "backup.zip", "--replace")
    with serving(tmp_path, *LOCAL) as server, server.client(token=token) as client, server.admin() as admin:
        assert client.get(f"{path}/files/file").text == "first\n"
        assert refusal(client.get(path, headers={"Authorization": f"Bearer {leaked}"})) == (401, "unauthorized")
        ours = [each["id"] for each in admin.get("/v1/admin/orphans").json() if each["is_ours"]]
        assert ours == [newer[-24:]]
        assert refusal(admin.delete(f"/v1/admin/orphans/{path[-24:]}"))[0] == 404
        assert admin.delete(f"/v1/admin/orphans/{newer[-24:]}").status_code == 204
        assert [each.name for each in server.workspaces.iterdir() if each.name in (path[-24:], newer[-24:])] == [
            path[-24:]
        ]


@pytest.mark.long
@pytest.mark.parametrize("engine", ["newer-docker", "newer-podman"])
def test_machines_and_their_snapshots_move_to_another_engine(tmp_path, monkeypatch, engine):
    support.require("docker")
    old, new, backup = tmp_path / "old", tmp_path / "new", tmp_path / "backup.zip"
    old.mkdir(), new.mkdir()
    options = ("--image", support.DEBIAN, "--policy=base=e2b")
    with serving(old, *options) as server, server.client(token=(token := server.token("acme"))) as client:
        path, unstarted = create(client), create(client)
        run(client, path, "echo first >/var/tmp/file")
        snapshot = client.post(f"{path}/snapshots").json()["id"]
        run(client, path, "echo second >/var/tmp/file; echo home >file")
        job = client.post(f"{path}/jobs", json={"command": "sleep 600"}).json()["id"]
        succeed(server, "backup", backup)
        assert client.get(f"{path}/jobs/{job}").json()["running"]
        assert "another server's" in cli(Server(new), "restore", backup).stderr  # which would lose its disks
        for each in (path, unstarted, f"/v1/snapshots/{snapshot}"):
            assert client.delete(each).is_success

    support.use_engine(engine, monkeypatch)
    restored = serving(new, *options, prepare=lambda server: succeed(server, "restore", backup))
    with restored as server, server.client(token=token) as client:
        after = client.post(f"{path}/run", json={"command": "whoami; cat /var/tmp/file ~/file"})
        assert after.json()["stdout"] == "user\nsecond\nhome\n"
        assert "restored from" in after.headers["sandbox-notice"]
        assert run(client, unstarted, "whoami")["stdout"] == "user\n"
        fork = create(client, snapshot=snapshot)
        assert run(client, fork, "cat /var/tmp/file")["stdout"] == "first\n"
        for each in (path, unstarted, fork, f"/v1/snapshots/{snapshot}"):
            assert client.delete(each).is_success


@pytest.mark.long
def test_a_container_that_outlived_the_old_server_is_not_taken_for_the_restored_sandbox(tmp_path):
    support.require("docker")
    old, new, backup = tmp_path / "old", tmp_path / "new", tmp_path / "backup.zip"
    old.mkdir(), new.mkdir()
    options = ("--image", support.DEBIAN, "--policy=hosted")
    with serving(old, *options) as server, server.client(token=(token := server.token("acme"))) as client:
        run(client, (path := create(client)), "echo first >file")
        succeed(server, "backup", backup)
        run(client, path, "echo second >file")
    restored = serving(new, *options, prepare=lambda server: succeed(server, "restore", backup))
    with restored as server, server.client(token=token) as client:
        assert run(client, path, "cat file; echo third >file")["stdout"] == "first\n"
        client.delete(path)
    assert (old / "workspaces" / path[-24:] / "file").read_text() == "second\n"


def test_the_sample_restores_with_the_time_that_its_sandbox_had_left(tmp_path):
    key = support.SAMPLES / "server-3.key"
    assert restore(support.SAMPLES / "backup-1.zip", Destination(None, tmp_path, None, key)) == 1
    with open_records(None, key) as records:
        (record,) = records.sandboxes.of("acme")
        assert record.details.env == {"API_KEY": "sample-value"}
        assert record.expires > time.time() + 80_000
        assert (len(records.snapshots.of("acme")), records.tenants.all()[0].limits) == (1, {"tenant_calls": 7})
    assert (tmp_path / record.id / "folder/file").read_text() == "second\n"
    with manage.open_checkpoints(tmp_path / record.id) as checkpoints:
        checkpoints.rollback()
    assert (tmp_path / record.id / "folder/file").read_text() == "first\n"


@pytest.mark.parametrize("damage", ["cut", "flipped", "later", "text"])
def test_a_damaged_backup_changes_nothing(tmp_path, damage):
    data = bytearray((support.SAMPLES / "backup-1.zip").read_bytes())
    data[data.index(b"checkpoints/") + 200] ^= damage == "flipped"
    (file := tmp_path / "backup.zip").write_bytes({"cut": data[:-100], "text": b"hello\r\n"}.get(damage, data))
    if damage == "later":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("backup.json", '{"version": 99}')
    (workspaces := tmp_path / "workspaces").mkdir()
    with pytest.raises(SandboxError, match="later release" if damage == "later" else "damaged"):
        restore(file, Destination(None, workspaces, None, None, without_variables=True))
    assert (list(workspaces.iterdir()), sqlite_file().exists()) == ([], False)
