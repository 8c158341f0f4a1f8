"""The secret files that the agents' presets hide, in a shared workspace, in a view and in an image."""

import io
import os

import pytest

from sandbox import DeniedError, PolicyError, SandboxPolicy, SyncSandbox, remove_snapshot
from sandbox._backends.docker.engine import connect
from sandbox._base.places import state_root
from tests.support import DEBIAN, cli, git, policy_for, repository, require, wait_until, write_files

SECRET = "made-up-secret"
SECRETS = [".env", ".env.local", "api/.env.production", "api/tls.key", ".npmrc", ".aws/credentials"]
PUBLIC = [".env.sample", "node_modules/tool/test.pem", "api/.env/lib/site-packages/grpc/roots.pem"]
both_places = pytest.mark.parametrize("place", ["shared", "private"])


@pytest.fixture
def agent(workspace, home):
    require("bubblewrap")
    write_files(workspace, {".env.example": "public\n", "tests/key.pem": "public\n", ".gitignore": "node_modules\n"})
    repository(workspace)
    return lambda place: SyncSandbox(workspace, SandboxPolicy(extends="claude", filesystem={"workspace": place}))


def save(path, text):
    """As most editors do."""
    path.with_name("being-saved").write_text(text)
    path.with_name("being-saved").replace(path)


def ask(job, command):
    """Run a command within a job, where no look precedes it, as an agent does."""
    start = job.read().cursor
    job.write(f"{command}; echo END\n")
    wait_until(lambda: job.read(start).text.endswith("END\n"))
    return job.read(start).text.removesuffix("END\n")


@both_places
def test_untracked_secrets_are_hidden_and_the_rest_is_not(agent, workspace, place):
    write_files(workspace, dict.fromkeys(SECRETS, SECRET) | dict.fromkeys(PUBLIC, "public\n"))
    shown = [".env.example", "tests/key.pem", *PUBLIC]
    with agent(place) as box:
        assert box.run(["cat", *SECRETS, *shown]).stdout == "public\n" * len(shown)
        assert box.call("read_file", {"path": ".env"}).details["error"] == "hidden"
        assert box.run("git add -A && git commit -qm all && git ls-files .env .npmrc .env.sample").stdout == (
            ".env.sample\n"
        )
    with SyncSandbox(workspace, "dev") as control:
        assert control.run(["cat", *SECRETS]).stdout == SECRET * len(SECRETS)


@pytest.mark.parametrize(("preset", "flags"), [("claude", []), ("codex", ["--private"])])
def test_one_flag_shows_one_file(agent, workspace, preset, flags):
    write_files(workspace, {".env": "shown", ".env.local": SECRET})
    done = cli("run", "--policy", preset, *flags, "--readable", ".env", "cat .env .env.local", cwd=workspace)
    assert done.stdout == "shown"


def test_a_file_of_a_hidden_directory_cannot_be_shown_alone(agent, workspace):
    write_files(workspace, {".aws/config": "shown"})
    policy = SandboxPolicy.preset("claude")
    with pytest.raises(PolicyError, match=r"all of '\.aws'"):
        SyncSandbox(workspace, policy.replace(filesystem={"readable": [workspace / ".aws/config"]})).open()
    with SyncSandbox(workspace, policy.replace(filesystem={"readable": [workspace / ".aws"]})) as box:
        assert box.run("cat .aws/config").stdout == "shown"


@both_places
def test_later_secrets_are_hidden_from_an_agent_that_lives_on(agent, workspace, place):
    write_files(workspace, {".env": "old"})
    later = [".env.local", "tests/.env", "new/deep/.env", ".ssh/id"]
    with agent(place) as box:
        job = box.start("while :; do sleep 0.01; done & exec sh 2>/dev/null")
        assert ask(job, f"cat {' '.join(later)}") == ""  # An overlay now remembers that they are missing.
        write_files(workspace, dict.fromkeys(later, SECRET) | {"ordinary": "seen"})
        for _ in range(2):
            save(workspace / ".env", SECRET)
            save(workspace / ".env.local", SECRET)
            wait_until(lambda: ask(job, f"cat .env {' '.join(later)} ordinary") == "seen")
        assert ask(job, f"grep -r {SECRET} .") == ""
        wait_until(lambda: ask(job, "git add -A && git diff --cached --name-only") == "ordinary\n")
        (workspace / ".env").unlink()
        assert (box.run("true").exit_code, job.running) == (0, True)
    assert [(workspace / path).read_text() for path in later] == [SECRET] * len(later)
    if place == "private":
        assert list(state_root().glob("views/*")) == []


@both_places
def test_a_later_secret_is_hidden_from_the_very_next_command(agent, workspace, place):
    with agent(place) as box:
        box.start("sleep 1000")
        write_files(workspace, {"new/.env": SECRET, "new/plain": "seen"})
        assert box.run("cat new/.env new/plain").stdout == "seen"


def test_a_file_that_arrives_with_a_commit_is_not_hidden(agent, workspace):
    with agent("shared") as box:
        box.start("sleep 1000")
        git(workspace, "clone", "-q", ".", "clone")
        assert box.run("cat clone/tests/key.pem").stdout == "public\n"


def test_hiding_leaves_a_view_an_overlay_and_is_no_change(agent, workspace):
    write_files(workspace, dict.fromkeys(SECRETS, SECRET) | {"api/code": ""})
    with agent("private") as box:
        assert (box.run("stat -fc %T .; cat .env").stdout, box.changes()) == ("overlayfs\n", [])
        write_files(workspace, {"tests/.env": SECRET})
        assert box.run("rm -r api; echo own >tests/.env; cat tests/.env").stdout == "own\n"
        view = box.keep_view()
    assert SECRET not in cli("diff", view).stdout
    assert cli("apply", view).returncode == 0
    assert {(workspace / path).read_text() for path in (*SECRETS, "tests/.env")} == {SECRET}
    assert not (workspace / "api/code").exists()


def test_a_views_own_directory_is_not_merged_with_a_later_secret_one(agent, workspace):
    with agent("private") as box:
        box.run("mkdir .aws own; echo own >.aws/config")
        write_files(workspace, {".aws/credentials": SECRET, "own/.env": SECRET})
        assert box.run("cat .aws/* own/.env").stdout == "own\n"
        view = box.keep_view()
    upper = state_root() / "views" / view / "upper"  # The kernel may at any time look these up afresh.
    assert any(name.endswith("overlay.opaque") for name in os.listxattr(upper / ".aws"))
    assert (upper / "own/.env").is_char_device()


@pytest.fixture(scope="module")
def image():
    require("docker")
    recipe = f"""FROM {DEBIAN}
WORKDIR /testbed
RUN mkdir vault && echo {SECRET} >vault/key && echo {SECRET} >.env && ln .env alias && echo code >code
"""
    events = list(connect().api.build(fileobj=io.BytesIO(recipe.encode()), tag="rig/hiding", forcerm=True, decode=True))
    assert not [event for event in events if "error" in event]
    return "rig/hiding"


@pytest.mark.parametrize("container", [{"writable_root": True}, {"workdir": "/testbed"}], ids=["root", "volume"])
def test_an_images_hidden_files_are_masked_and_not_deleted(image, container):
    policy = policy_for("docker", container={"image": image, **container}, filesystem={"hidden": [".env", "vault/"]})
    look = "rm -rf .env vault; cat .env alias vault/key code; ls -A"
    expected = "code\n.env\nalias\ncode\nvault\n"
    with SyncSandbox(None, policy) as box:
        assert (box.run(look).stdout, box.notices) == (expected, [])
        snapshot = box.snapshot()
    try:
        with SyncSandbox.from_snapshot(snapshot) as fork:
            assert fork.run(look).stdout == expected
    finally:
        remove_snapshot(snapshot)


def test_moving_a_hidden_files_directory_does_not_bring_it_into_a_snapshot(image):
    policy = policy_for(
        "docker", container={"image": image, "workdir": "/testbed"}, filesystem={"hidden": ["/vault/key"]}
    )
    with SyncSandbox(None, policy) as box:
        assert box.run("mv vault moved && mkdir vault && touch vault/key").exit_code == 0
        with pytest.raises(DeniedError, match="above the hidden 'vault/key' was moved"):
            box.snapshot()
        box.run("rm -r vault; mv moved vault")
        remove_snapshot(box.snapshot())
