"""`container.dockerfile`: what is built, when it is built again, and what a build may not get."""

import os
import socket
import time

import pytest

from sandbox import BackendError, PolicyError, SandboxPolicy, SyncSandbox
from sandbox._backends.building import builder
from sandbox._backends.building.plain import rewrite
from sandbox._backends.building.recipe import recipe_of
from sandbox._backends.docker.engine import connect
from tests import support
from tests.support import BUSYBOX, write_files

FEATURES = """# syntax=docker/dockerfile:1
ARG BASE=rig/busybox
FROM $BASE AS first
RUN --mount=type=cache,target=/cache echo staged \\
    # a comment between lines
    >/staged
FROM ${BASE}
ARG WHO TARGETOS
ENV GREETING="hello $WHO"
COPY --from=first /staged /out/
COPY --link --chmod=751 ["a b.txt", "/out/"]
COPY . /all/
COPY <<EOF <<-'RAW' /out/
"$GREETING" on ${TARGETOS:-nothing} for \\$5
EOF
\t$GREETING
\tRAW
RUN <<EOF
echo "$WHO" >/out/script
EOF
RUN cat <<'END' >/out/redirected
$WHO
END
"""


@pytest.fixture
def task(tmp_path, monkeypatch):
    """A folder for a recipe. The images that are built from it are removed."""
    support.require("busybox")
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "none")
    folder = tmp_path / "task"
    folder.mkdir()
    (folder / "unique").write_text(str(folder) + os.urandom(8).hex())
    yield folder
    api = connect().api
    for image in api.images(filters={"label": builder._LABEL}):
        if str(folder).encode().hex() in image["Labels"][builder._LABEL]:
            for tag in image["RepoTags"] or ():
                api.remove_image(tag, force=True)


def policy(task, **container):
    return SandboxPolicy(backend="docker", container={"dockerfile": task / "Dockerfile", **container})


def build(task, reports=None, **container):
    chosen = policy(task, **container)
    surroundings = builder.Surroundings(chosen, (reports if reports is not None else []).append)
    return builder.built_image(recipe_of(chosen.container), surroundings)


@pytest.mark.parametrize("engine", [None, pytest.param("newer-docker", marks=pytest.mark.long)])
def test_newer_syntax_is_built_and_no_link_is_followed(engine, monkeypatch, task, tmp_path):
    if engine:
        support.use_engine(engine, monkeypatch)
    files = {"a b.txt": "spaced\n", "logs/old": "", "logs/kept": "", ".dockerignore": "logs\r\n!logs/kept\r\n"}
    write_files(task, {"Dockerfile": "\ufeff" + FEATURES.replace("\n", "\r\n"), **files})
    write_files(tmp_path, {"outside/key": "private"})
    (task / "file-link").symlink_to(tmp_path / "outside/key")
    (task / "folder-link").symlink_to("../outside")

    with SyncSandbox(None, policy(task, build_args={"WHO": "you"})) as box:
        made = box.run("cd /out; cat staged 'a b.txt' EOF RAW script redirected; stat -c %a 'a b.txt'").stdout
        copied = box.run("cd /all; find . -type f | sort; find . -type l | sort").stdout
    assert made == 'staged\nspaced\n"hello you" on linux for $5\n$GREETING\nyou\n$WHO\n751\n'
    regular = ["./.dockerignore", "./Dockerfile", "./a b.txt", "./logs/kept", "./unique"]
    assert copied.splitlines() == [*regular, "./file-link", "./folder-link"]


@pytest.mark.long
def test_podman_builds_too(monkeypatch, task):
    support.use_engine("newer-podman", monkeypatch)
    stages = f"FROM {BUSYBOX} AS first\nCOPY --chmod=700 unique /\nFROM {BUSYBOX}\nCOPY --from=first /unique /\n"
    steps = "COPY <<END /text\nhere\nEND\nRUN <<END\nls /sys/class/net >/interfaces\nEND\n"
    write_files(task, {"Dockerfile": stages + steps})
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "host")
    with SyncSandbox(None, policy(task, build_network="none")) as box:
        assert box.run("cat /text /interfaces; stat -c %a /unique").stdout == "here\nlo\n700\n"
    write_files(task, {"Dockerfile": f"FROM {BUSYBOX}\nRUN echo said$((1 + 1)); false\n"})
    with pytest.raises(BackendError, match=r"(?s)Line 2 failed.*said2"):
        build(task, build_network="none")


def test_a_secrets_file_stays_out_of_a_build(task):
    write_files(task, {"Dockerfile": f"FROM {BUSYBOX}\nCOPY token /\n", "token": "a-private-value"})
    secret = {"from_file": str(task / "token"), "hosts": ["example.com"], "header": "X-Key: {value}"}
    with_secret = policy(task).replace(secrets={"TOKEN": secret}, network=["example.com"])
    with pytest.raises(PolicyError, match=r"copies 'token'.*hidden by the policy"):
        SyncSandbox(None, with_secret).open()


def test_an_image_is_built_again_only_for_new_content(task):
    write_files(task, {"Dockerfile": f"FROM {BUSYBOX}\nARG A\nCOPY unique /\n"})
    reports = []
    first = build(task, reports)
    assert reports[0].startswith("Building the image of") and reports[-1].endswith("100%")

    reports.clear()
    write_files(task, {"not-copied": "x"})
    os.utime(task / "unique", (0, 0))
    assert build(task, reports, build_args={"UNDECLARED": "1"}) == first
    assert reports == []

    with_argument = build(task, build_args={"A": "1"})
    (task / "unique").chmod(0o600)
    assert len({first, with_argument, build(task)}) == 3


@pytest.mark.long
def test_prune_removes_the_images_that_are_out_of_date(task, monkeypatch):
    # An image is pruned only on the machine that built it, so this keeps other tests' images out of it.
    monkeypatch.setattr(socket, "gethostname", lambda: str(task))
    write_files(task, {"Dockerfile": f"FROM {BUSYBOX}\nCOPY unique /\n"})
    old = build(task)
    assert builder.prune_built_images() == []
    write_files(task, {"unique": str(task)})
    time.sleep(1)  # The engine lists an image's age in seconds.
    new = build(task)
    assert builder.prune_built_images() == [old]
    (task / "Dockerfile").unlink()
    assert builder.prune_built_images() == [new]


def test_a_shift_is_no_here_document():
    plain = rewrite("FROM scratch\nRUN echo $(( 1 << n ))\nRUN cat << END\na\nEND\n", {}, None, "amd64", None)
    assert plain.text.splitlines()[1:] == ["RUN echo $(( 1 << n ))", r'RUN ["/bin/sh", "-c", "cat << END\na\nEND\n"]']


def test_a_failure_shows_its_step_and_output(task):
    write_files(task, {"Dockerfile": f"FROM {BUSYBOX}\n\nRUN printf 'no\\033]0;x\\007 %s\\n' luck; exit 3\nUSER 1\n"})
    with pytest.raises(BackendError, match=r"(?s)Line 3 failed: RUN printf.* luck\n.*3") as caught:
        build(task)
    assert "\x1b" not in str(caught.value)


def test_a_recipe_in_the_workspace_is_protected_and_gets_no_hidden_file_or_network(task, monkeypatch):
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "host")
    recipe = f"FROM {BUSYBOX}\nCOPY . /copied\nRUN ls /sys/class/net >/interfaces\n"
    write_files(task, {"Dockerfile": recipe, "key.pem": "private"})
    with SyncSandbox(task, policy(task).replace(filesystem={"hidden": ["*.pem"]})) as box:
        assert box.run("ls /copied; cat /interfaces").stdout == "Dockerfile\nunique\nlo\n"
        box.run("echo 'RUN evil' >>Dockerfile; echo '!x' >.dockerignore; echo changed >unique")
    assert (task / "unique").read_text() == "changed\n"
    assert (task / "Dockerfile").read_text() == recipe
    assert not (task / ".dockerignore").exists()


@pytest.mark.parametrize("kind", ["dockerfile", "compose"])
def test_a_build_has_a_network_only_if_the_policy_opens_one(task, monkeypatch, kind):
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "host")
    recipe = f"FROM {BUSYBOX}\nCOPY unique /\nRUN ls /sys/class/net >/interfaces\n"
    write_files(task, {"Dockerfile": recipe, "compose.yaml": "services: {app: {build: .}}"})
    source = {kind: task / ("Dockerfile" if kind == "dockerfile" else "compose.yaml")}
    # In this order, neither an image nor a cached step may stand in for one that was built with the other network.
    for network, build_network, is_open in [
        (["example.com"], "auto", False),
        (["example.com"], "open", True),
        ("none", "auto", False),
        ("open", "auto", True),
        ("open", "none", False),
    ]:
        chosen = SandboxPolicy(extends="machine", network=network, container=source | {"build_network": build_network})
        with SyncSandbox(None, chosen) as box:
            assert (box.run("cat /interfaces").stdout != "lo\n") == is_open, (network, build_network)
            assert any("a build" in gap for gap in box.enforcement.not_enforced) == is_open


def test_a_flag_gives_the_build_a_network_and_commands_none(task, monkeypatch):
    monkeypatch.setenv("SANDBOX_BUILD_NETWORK", "host")
    write_files(task, {"Dockerfile": f"FROM {BUSYBOX}\nCOPY unique /\nRUN ls /sys/class/net >/interfaces\n"})
    options = ("--policy", "machine", "--dockerfile", "Dockerfile", "--online-build")
    done = support.cli("run", *options, "--", "ls /sys/class/net; grep -qvx lo /interfaces", cwd=task)
    assert (done.returncode, done.stdout) == (0, "lo\n"), done.stderr


def test_a_download_past_the_allow_list_is_refused_with_the_remedy(task):
    write_files(task, {"Dockerfile": f"FROM {BUSYBOX}\nADD http://files.test/a /\n"})
    with pytest.raises(PolicyError, match='build_network = "open"'):
        SyncSandbox(None, policy(task).replace(network=["example.com"])).open()


def test_a_dockerfile_that_is_a_link_to_elsewhere_is_not_read(task, tmp_path):
    write_files(tmp_path, {"key": "private"})
    (task / "Dockerfile").symlink_to(tmp_path / "key")
    with pytest.raises(PolicyError, match="Replace the link"):
        build(task)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FROM scratch\nRUN --mount=type=secret,id=a true", "line 2: RUN --mount=type=secret,id=a is not supported"),
        ("FROM scratch\nRUN --network=host true", "line 2: RUN --network=host is not supported"),
        ("FROM scratch\nCOPY --parents a /b", "line 2: COPY --parents is not supported"),
        ("FROM scratch\nRUN <<EOF\ntrue", "line 2: the here-document never ends"),
        ("FROM scratch\nRUN a\n  b", "line 3: 'B' is no instruction"),
        ("FROM scratch AS a\nONBUILD ADD http://a.test/ /\nFROM a", "line 3: a has ONBUILD ADD"),
        ("FROM scratch AS a\nONBUILD RUN --network=host true\nFROM a", "line 3: a has ONBUILD RUN --network"),
        ("RUN true", "line 1: a Dockerfile begins with FROM"),
        ("", "no FROM"),
    ],
)
def test_what_cannot_be_built_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        rewrite(text, {}, None, "amd64", find_image=None)


def test_the_keys_in_a_policy_file(tmp_path):
    write_files(tmp_path, {"p/policy.toml": '[container]\ndockerfile = "a/Dockerfile"\ncontext = ".."\n'})
    loaded = SandboxPolicy.load(tmp_path / "p/policy.toml")
    assert (loaded.container.dockerfile, loaded.container.context) == (f"{tmp_path}/p/a/Dockerfile", str(tmp_path))
    assert loaded.replace(container={"image": "other"}).container.dockerfile is None
    with pytest.raises(PolicyError, match="keep one"):
        loaded.replace(container={"image": "other", "dockerfile": "x"})
    for backend in ("kubernetes", "local"):
        with pytest.raises(PolicyError, match=r"cannot enforce.*container\.dockerfile"):
            SyncSandbox(tmp_path, loaded.replace(backend=backend)).open()


@pytest.mark.long
def test_the_flag(task):
    write_files(task, {"Dockerfile": f"FROM {BUSYBOX}\nCOPY unique /\n", "work/file": ""})
    done = support.cli("run", "--dockerfile", "../Dockerfile", "--", "cat", "/unique", cwd=task / "work")
    assert done.stdout == (task / "unique").read_text(), done.stderr
