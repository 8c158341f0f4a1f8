"""Reading a Compose file: what it may not ask for, and agreement with `docker-compose config`. No engine is used."""

import json
import shutil
import subprocess

import pytest

from sandbox import PolicyError, SandboxPolicy, SyncSandbox
from sandbox._backends.compose.policies import policy_for
from sandbox._backends.compose.project import read_project
from tests import support
from tests.support import write_files

VARIED = r"""
x-common: &common
  image: "app:${TAG:-latest}"
  env_file: [app.env, {path: absent.env, required: false}]
include: [more/compose.yaml]
services:
  default:
    <<: *common
    command: sh -c 'echo "a b" $$HOME' c\ d
    mem_limit: 0.5gb
    depends_on: [db]
    environment:
      WORD: no
      PORTS: 22:22
      NESTED: ${UNSET:-${GIVEN:+x${EMPTY-y}}}
      FROM_DOT_ENV: $DOTTED/${GIVEN}
      GIVEN:
  unused: {image: other, profiles: [debug]}
"""
VARIED_FILES = {
    "compose.yaml": VARIED,
    ".env": "DOTTED=dot # a comment\nGIVEN=loses\n",
    "app.env": "# a comment\n\nexport A=\"one\\n$DOTTED\"\nB='$raw #'\nC= spaced out \nD=${C}!\nE=a#b\nWORD=loses\n",
    "more/compose.yaml": "services: {db: {image: db, entrypoint: [a, b c], environment: [X=1=2, GIVEN]}}",
}
VARIABLES = {"GIVEN": "given", "EMPTY": ""}


def read(folder, workspace=None, **changes):
    policy = SandboxPolicy(extends="machine", container={"compose": folder}).replace(**changes)
    project = read_project(policy, workspace, lambda path, is_directory: False)
    return project, {name: policy_for(each, project, policy, workspace) for name, each in project.services.items()}


def summary(folder):
    project, _ = read(folder, container={"variables": VARIABLES})
    return {
        name: (each.keys.image, each.keys.entrypoint, each.keys.command, each.keys.mem_limit or 0, each.environment)
        for name, each in project.services.items()
    }


def test_a_file_means_what_it_does_to_compose(tmp_path):
    program = shutil.which("docker-compose") or shutil.which("docker-compose", path=support.RIGS / "compose/bin")
    if program is None:
        support.missing("docker-compose")
    write_files(tmp_path, VARIED_FILES)
    command = [program, "config", "--format", "json"]
    done = subprocess.run(command, cwd=tmp_path, env={"HOME": str(tmp_path), **VARIABLES}, capture_output=True)
    assert done.returncode == 0, done.stderr
    theirs = {
        name: (each["image"], each["entrypoint"], each["command"], int(each.get("mem_limit", 0)), each["environment"])
        for name, each in json.loads(done.stdout.replace(b"$$", b"$"))["services"].items()
    }
    assert summary(tmp_path) == theirs


def test_files_from_windows_mean_the_same(tmp_path):
    write_files(tmp_path / "unix", VARIED_FILES)
    write_files(
        tmp_path / "windows", {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in VARIED_FILES.items()}
    )
    assert summary(tmp_path / "windows") == summary(tmp_path / "unix")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("privileged: true", "app.privileged: 'true' is not allowed"),
        ("cap_add: [SYS_ADMIN]", "cap_add.0: 'SYS_ADMIN' is not allowed"),
        ("security_opt: [seccomp=unconfined]", "security_opt.0: 'seccomp=unconfined' is not allowed"),
        ("network_mode: host", "network_mode: 'host' is not allowed"),
        ("pid: host, ipc: host, devices: [/dev/kvm]", "pid, ipc, devices: not allowed"),
        ("volumes_from: [x], sysctls: {}", "volumes_from, sysctls: not allowed"),
        ("extra_hosts: ['a.test:host-gateway']", "host-gateway is the host"),
        ("runtime: other", "runtime: 'other' is not allowed"),
        ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", "unless the policy sets `gpus`"),
        ("mem_limit: 5g", "limits.memory"),
        ("volumes: ['../outside:/x']", "volumes: ../outside is a path of the host"),
        ("volumes: ['./link:/x']", "volumes: ./link is a path of the host"),
        ("volumes: ['v:/.sandbox-kit']", "nothing can be mounted at"),
        ("volumes: ['./a:/x:rshared']", "'rshared' is not allowed"),
        ("volumes: ['other:/x']", "'other' is not declared"),
        ("env_file: link/key", "env_file: link/key is a path of the host"),
        ("build: ../outside", "build: ../outside is a path of the host"),
        ("build: {context: ., dockerfile: link/key}", "build: link/key is a path of the host"),
        ("build: {context: ., network: host, ssh: [default]}", "network, ssh: not allowed"),
        ("depends_on: [app]", "goes in a circle"),
        ("command: '${NEEDED:?}'", "NEEDED needs a value"),
        ("command: [", "not valid YAML"),
    ],
)
def test_a_service_is_refused_by_the_name_of_the_key(tmp_path, keys, message):
    task = tmp_path / "task"
    write_files(tmp_path, {"task/compose.yaml": "services: {app: {image: a}}", "outside/key": "A=private"})
    (task / "link").symlink_to("../outside")
    read(task)
    write_files(task, {"compose.yaml": f"services: {{app: {{image: a, {keys}}}}}"})
    with pytest.raises(PolicyError, match=message):
        read(task)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("volumes: {v: {driver_opts: {device: /, o: bind}}}", "volumes.v: driver_opts: not allowed"),
        ("volumes: {v: {external: true}}", "external: not allowed"),
        ("networks: {n: {driver: host}}", "'host' is not allowed"),
        ("secrets: {s: {file: x}}", "secrets: not allowed"),
        ("include: [../other.yaml]", "include: ../other.yaml is a path of the host"),
        ("x-a: &a [*a]", "refers to itself"),
        ("x-0: &0 [a]\n" + "".join(f"x-{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(40)), "fewer aliases"),
    ],
    ids=range(7),
)
def test_a_file_is_refused(tmp_path, text, message):
    write_files(tmp_path, {"compose.yaml": "services: {app: {image: a}}\n" + text})
    with pytest.raises(PolicyError, match=message):
        read(tmp_path)


def test_the_hosts_variables_and_secrets_reach_only_what_the_policy_says(tmp_path, monkeypatch):
    for name in ("PASSED", "KEPT_BACK", "TOKEN"):
        monkeypatch.setenv(name, f"value of {name}")
    services = "main: {image: a}, db: {image: a, networks: [n], environment: [PASSED, KEPT_BACK, TOKEN]}"
    write_files(tmp_path, {"compose.yaml": f"services: {{{services}}}\nnetworks: {{n: {{internal: true}}}}"})
    secrets = {"TOKEN": {"from_env": "TOKEN"}}
    _, policies = read(tmp_path, env_allowlist=["PASSED", "TOKEN"], secrets=secrets, network=["example.com"])
    assert policies["db"].env == {"PASSED": "value of PASSED"}
    assert (list(policies["main"].secrets), list(policies["db"].secrets)) == (["TOKEN"], [])
    assert (policies["main"].network, policies["db"].network) == (("example.com",), "none")


@pytest.mark.parametrize(
    ("main", "other", "message"),
    [
        ("user: root", "", "commands run as its owner"),
        ("volumes: ['.:/app:ro']", "", "only the policy can make the workspace read-only"),
        ("", "volumes: ['..:/all']", "holds the workspace"),
    ],
)
def test_a_file_cannot_get_round_the_workspaces_guards(tmp_path, main, other, message):
    work = tmp_path / "work"
    grants = {"readable": [tmp_path]}
    write_files(work, {"compose.yaml": "services: {main: {image: a}, db: {image: a, user: root}}"})
    read(work, str(work), filesystem=grants)
    write_files(work, {"compose.yaml": f"services: {{main: {{image: a, {main}}}, db: {{image: a, {other}}}}}"})
    with pytest.raises(PolicyError, match=message):
        read(work, str(work), filesystem=grants if other else {})


def test_a_grant_is_no_wider_for_a_service_than_for_any_sandbox(tmp_path):
    services = "main: {image: a}, db: {image: a, volumes: ['../data:/data']}"
    write_files(tmp_path, {"task/compose.yaml": f"services: {{{services}}}", "data/fixed/token": "a-private-value"})
    grants = {"writable": [tmp_path / "data"], "readable": [tmp_path / "data/fixed"]}
    _, policies = read(tmp_path / "task", filesystem=grants, container={"other_users": False})
    assert policies["db"].filesystem.readable == (str(tmp_path / "data/fixed"),)
    assert not policies["main"].container.other_users
    secret = {"from_file": f"{tmp_path}/data/fixed/token", "hosts": ["example.com"], "header": "X-Key: {value}"}
    with pytest.raises(PolicyError, match=r"secrets\.TOKEN comes from"):
        read(tmp_path / "task", filesystem=grants, secrets={"TOKEN": secret}, network=["example.com"])


@pytest.mark.parametrize("backend_name", ["kubernetes", "local"])
def test_other_backends_refuse_it_by_name(tmp_path, backend_name):
    policy = SandboxPolicy(extends="machine", backend=backend_name, container={"compose": tmp_path})
    with pytest.raises(PolicyError, match=r"cannot enforce.*container\.compose"):
        SyncSandbox(None, policy).open()


@pytest.mark.long
def test_a_server_offers_no_compose_file(tmp_path):
    write_files(tmp_path, {"task.toml": 'extends = "machine"\n[container]\ncompose = "compose.yaml"\n'})
    done = support.cli("serve", "--policy", tmp_path / "task.toml", "--workspaces", tmp_path / "workspaces")
    assert done.returncode != 0 and "container.compose, which a server does not run" in done.stderr
