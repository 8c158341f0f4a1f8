import json

import pytest

from sandbox import SandboxPolicy
from tests import support
from tests.support import cli, write_files

LOCK = {
    "packages": {
        "a": {"resolved": "https://npm.test/a.tgz", "funding": {"url": "https://sponsor.test/a"}},
        "b": {"resolved": "https://token@planted.test/b.tgz"},
    }
}


@pytest.fixture
def propose(workspace, home, tmp_path, monkeypatch):
    for name in ("PIP_INDEX_URL", "NPM_CONFIG_REGISTRY", "npm_config_registry", "GOPROXY", "CARGO_HOME"):
        monkeypatch.delenv(name, raising=False)

    def propose(*flags, directory=workspace):
        done = cli("init", "--output", tmp_path / "policy.toml", *flags, cwd=directory)
        assert done.stdout == (tmp_path / "policy.toml").read_text(), done.stderr
        return done.stdout, SandboxPolicy.load(tmp_path / "policy.toml")

    return propose


def test_registries_are_allowed_and_what_the_workspace_names_is_only_shown(propose, workspace, home):
    write_files(
        workspace, {"web/package-lock.json": json.dumps(LOCK), "go.mod": "module a", ".env": "A=1", ".env.example": ""}
    )
    write_files(home, {".config/go/env": "GOPROXY=https://me:word@mirror.test", ".npmrc": "registry=https://npm.test"})
    text, policy = propose()
    assert policy.network == ("npm.test", "mirror.test")
    assert '# "planted.test",   # "web/package-lock.json"' in text and "sponsor" not in text and "word" not in text
    assert policy.filesystem.hidden_if_untracked == (".env",) and policy.filesystem.home == "persistent"


def test_a_folders_name_cannot_write_the_policy(propose, workspace):
    write_files(workspace, {'a\n"planted.test",\x1b[2J#/go.mod': ""})
    text, policy = propose()
    assert policy.network == ("proxy.golang.org", "sum.golang.org") and "\x1b" not in text


def test_an_agents_hosts_are_kept(propose, workspace):
    write_files(workspace, {"Cargo.toml": ""})
    assert {"api.anthropic.com", "index.crates.io"} <= set(propose("--extends", "claude")[1].network)


def test_a_repository_outside_is_proposed_and_not_granted(propose, workspace, tmp_path):
    support.git(support.repository(workspace), "worktree", "add", tmp_path / "linked")
    text, policy = propose(directory=tmp_path / "linked")
    assert f'# writable = ["{workspace}/.git"]' in text and not policy.filesystem.writable and policy.network == "none"


def test_no_file_is_overwritten(workspace):
    (workspace / "mine.toml").write_text("mine")
    assert "Name a new file" in cli("init", "--output", "mine.toml", cwd=workspace).stderr
    assert (workspace / "mine.toml").read_text() == "mine"


def test_with_no_mirror_the_tool_names_its_public_registry(propose, workspace):
    support.require("bubblewrap")
    support.require_program("npm")
    write_files(workspace, {"package.json": "{}", ".npmrc": "registry=https://planted.test/"})
    (host,) = propose()[1].network
    assert "npm" in host
