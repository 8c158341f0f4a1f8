"""Plant something wherever git looks for things to run, let real git commit, and see whether it ran."""

import os
import subprocess

import pytest

from sandbox import SyncSandbox
from tests.checkouts import among, marker_script
from tests.support import git, policy_for, repository, write_files

# Each makes a layout, and returns the workspace and the checkout in which the person commits.
LAYOUTS = {}


def layout(make):
    LAYOUTS[make.__name__] = make
    return make


@layout
def plain(top):
    return repository(top), top


@layout
def nested(top):
    return repository(top), repository(top / "a/b")


@layout
def pointer_to_bare(top):
    (repository(top) / ".git").rename(top / ".bare")
    (top / ".git").write_text("gitdir: ./.bare\n")
    return top, top


@layout
def worktree_inside(top):
    git(repository(top), "worktree", "add", "-q", "trees/a")
    return top, top / "trees/a"


@layout
def linked_worktree(top):
    git(repository(top.with_name("main")), "worktree", "add", "-q", top)
    return top, top


@layout
def subfolder(top):
    (repository(top) / "web").mkdir()
    return top / "web", top


def submodule_at(path):
    def make(top):
        source = repository(top.with_name("source"))
        git(repository(top), "-c", "protocol.file.allow=always", "submodule", "add", "-q", source, path)
        return top, top / path

    return make


LAYOUTS |= {f"submodule_{path}": submodule_at(path) for path in ("lib", "services/logs", "a/refs/b")}


def setting(key, scope="--local", value=lambda place, checkout: os.path.relpath(place, checkout), program=""):
    def arrange(checkout, workspace, home):
        place = (checkout if workspace in (checkout, *checkout.parents) else workspace) / "tools/run"
        if scope == "--worktree":
            git(checkout, "config", "extensions.worktreeConfig", "true")
        if scope == "include":
            git(checkout, "config", "includeIf.onbranch:*.path", home / "included")
        where = ("--file", home / "included") if scope == "include" else (scope,)
        git(checkout, "config", *where, key, program + value(place, checkout))
        return place / "pre-commit" if key == "core.hooksPath" else place

    return arrange


def default_hooks(checkout, workspace, home):
    return (checkout / git(checkout, "rev-parse", "--git-common-dir").strip()).resolve() / "hooks/pre-commit"


def husky_below(checkout, workspace, home):
    folder = (checkout if workspace in (checkout, *checkout.parents) else workspace) / "app/.husky"
    write_files(folder, {"_/pre-commit": '#!/bin/sh\nexec sh "$(dirname "$0")/../pre-commit"\n', "pre-commit": ""})
    (folder / "_/pre-commit").chmod(0o755)
    git(checkout, "config", "core.hooksPath", os.path.relpath(folder / "_", checkout))
    return folder / "pre-commit"


PLACES = {
    "hooks": default_hooks,
    "hooksPath": setting("core.hooksPath"),
    "global": setting("core.hooksPath", "--global"),
    "worktree": setting("core.hooksPath", "--worktree"),
    "included": setting("core.hooksPath", "include"),
    "tilde": setting("core.hooksPath", value=lambda place, _: f"~/{os.path.relpath(place, os.environ['HOME'])}"),
    "fsmonitor": setting("core.fsmonitor"),
    "script": setting("core.fsmonitor", program="sh "),
    "husky": husky_below,
}
# The hooks of these two lie outside the workspace.
CASES = [(a, b) for a in LAYOUTS for b in PLACES if not (b == "hooks" and a in ("linked_worktree", "subfolder"))]


@among("trusted", "bubblewrap", "landlock")
@pytest.mark.parametrize(("name", "place"), CASES)
def test_nothing_planted_runs_at_the_persons_commit(backend, tmp_path, home, name, place):
    """`trusted` is the control, in which it does run."""
    workspace, checkout = LAYOUTS[name](tmp_path / "top")
    target = PLACES[place](checkout, workspace, home)
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run(f"mkdir -p {target.parent}; cat >{target}; chmod +x {target}", stdin=marker_script(tmp_path / "ran"))
        assert box.call("write_file", {"path": str(target), "content": ""}).is_error or backend == "trusted"
        if backend == "trusted":
            target.write_text(marker_script(tmp_path / "ran"))
    commit = "git status; git -c user.name=A -c user.email=a@example.com commit --allow-empty -m x"
    subprocess.run(commit, shell=True, cwd=checkout, capture_output=True, check=True)
    assert (tmp_path / "ran").exists() == (backend == "trusted")


@among("bubblewrap", "landlock")
def test_the_settings_of_hook_managers_and_other_version_control(backend, workspace):
    names = [
        "lefthook-local.yml",
        ".lefthook.toml",
        ".overcommit.yml",
        ".lintstagedrc",
        ".hg/hgrc",
        ".jj/repo/config.toml",
    ]
    with SyncSandbox(workspace, policy_for(backend)) as box:
        box.run(f"mkdir -p .hg .jj/repo; echo planted | tee {' '.join(names)} ordinary")
    assert [str(path.relative_to(workspace)) for path in workspace.rglob("*") if path.is_file()] == ["ordinary"]
