"""A server of an earlier commit makes the data, and this one serves it."""

import subprocess
from contextlib import nullcontext

import pytest

from tests import support
from tests.server.postgres import postgres
from tests.server.serving import DATABASE, Server, create, run, serving

EARLIER = "bb0d0a2"  # It has version 3 of the records.


@pytest.mark.long
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_data_of_an_earlier_release_opens_whole(tmp_path, kind):
    support.require("docker")
    packed = subprocess.run(["git", "archive", EARLIER], cwd=support.REPOSITORY, capture_output=True)
    if packed.returncode:
        support.missing(f"the commit {EARLIER}, which a shallow clone lacks")
    (source := tmp_path / "source").mkdir()
    subprocess.run(["tar", "-xC", source], input=packed.stdout, check=True)
    options = ("--image", support.DEBIAN, "--policy=hosted", "--policy=base=e2b", f"--first-token={tmp_path}/token")

    with postgres() if kind == "postgresql" else nullcontext() as database:
        variables = {DATABASE: database.url} if database else {}

        def use_the_earlier(server: Server):
            server.environment |= variables | {"PYTHONPATH": str(source)}

        with serving(tmp_path, *options, prepare=use_the_earlier) as server:
            token = (tmp_path / "token").read_text().strip()
            with server.client(token=token) as client:
                assert client.get("/v1/whoami").status_code == 404  # It really is the earlier one.
                made = {}
                for policy in ("hosted", "base"):
                    path = create(client, policy=policy, env={"KEY": "value"}, metadata={"user": "a"})
                    run(client, path, "echo first >file")
                    checkpoint = client.post(f"{path}/checkpoints", json={}).json()["id"]
                    snapshot = client.post(f"{path}/snapshots").json()["id"]
                    run(client, path, "echo second >file")
                    made[path] = checkpoint, snapshot, client.post(f"{path}/token").json()["token"]

        upgraded = serving(tmp_path, *options, prepare=lambda server: server.environment.update(variables))
        with upgraded as server, server.client(token=token) as client, server.admin() as admin:
            assert [each["metadata"] for each in admin.get("/v1/admin/sandboxes").json()] == [{"user": "a"}] * 2
            for path, (checkpoint, snapshot, own_token) in made.items():
                with server.client(token=own_token) as itself:
                    assert run(itself, path, "cat file; echo $KEY")["stdout"] == "second\nvalue\n"
                assert client.post(f"{path}/rollback", json={"to": checkpoint}).is_success
                fork = create(client, snapshot=snapshot)
                for each in (path, fork):
                    assert run(client, each, "cat file")["stdout"] == "first\n"
                    client.delete(each)
