"""Repositories whose history changes protected files, for tests of a checkout that a person and an agent share."""

import os
import subprocess

from sandbox._protection.set_aside import everything_held
from tests.support import ALL, RIGS, git, missing, on, repository, write_files

SETTINGS, HOOKS = ".vscode/settings.json", ".pre-commit-config.yaml"
NEW_GIT = RIGS / "git/bin"
GITS = ("old", "new", "reftable")


def among(*names):
    """As `on`, for tests that Kubernetes, which has no shadows, does not run."""
    return on(*[name for name in names if name in ALL])


def numbered(**changes):
    """Twenty distinct lines; `line3="x"` changes one."""
    return "".join(changes.get(f"line{number}", f"line {number}") + "\n" for number in range(20))


def commit(directory, files, message="change"):
    """A content of None removes the file."""
    write_files(directory, {path: content for path, content in files.items() if content is not None})
    for path in files.keys() - {path for path, content in files.items() if content is not None}:
        (directory / path).unlink()
    git(directory, "add", "-A", "--", *files)
    git(directory, "commit", "-qm", message)


def history(directory):
    """`main` and `other` have changed different lines of two protected files, and `other` adds and removes some."""
    repository(directory)
    commit(directory, {SETTINGS: numbered(), HOOKS: numbered(), ".vscode/tasks.json": "{}\n"})
    git(directory, "switch", "-qc", "other")
    commit(directory, {SETTINGS: numbered(line2="other"), HOOKS: numbered(line2="other")})
    commit(directory, {".claude/commands/x.md": "x\n", ".vscode/tasks.json": None, ".envrc": "other\n"})
    git(directory, "switch", "-q", "main")
    commit(directory, {SETTINGS: numbered(line15="main"), HOOKS: numbered(line15="main")})
    return directory


def marker_script(marker):
    return f"#!/bin/sh\ntouch {marker}\n"


def held():
    """The latest content that is set aside for each path."""
    return {each.path: (copy := each.read()) and copy.content for each in everything_held()}


def held_commits():
    """The reference that each held commit is for."""
    return [each.path for each in everything_held() if each.commit]


def use_git(kind, monkeypatch):
    """`old` is the machine's own. The others are a current one, and `reftable` makes new repositories with that."""
    if kind == "old":
        return
    if not (NEW_GIT / "git").exists():
        missing("a current git (.ci/rigs/git installs it)")
    monkeypatch.setenv("PATH", f"{NEW_GIT}:{os.environ['PATH']}")
    if kind == "reftable":
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")


def attempt(directory, script):
    """The person runs a line of shell, which may fail."""
    identity = {
        f"GIT_{who}_{what}": "person@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    environment = {**os.environ, **identity, "GIT_EDITOR": "true"}
    return subprocess.run(["bash", "-c", script], cwd=directory, env=environment, capture_output=True, text=True)


def works(box, script, *, notices=0):
    done = box.run(f"set -e; {script}")
    assert done.exit_code == 0, done.stderr
    assert notices is None or len(done.notices) == notices, done.notices
    return done.stdout


def branches(directory):
    rows = git(directory, "for-each-ref", "--format=%(refname:short) %(objectname)", "refs/heads").splitlines()
    return dict(row.split() for row in rows)


def subjects(directory, *revisions):
    return git(directory, "log", "--format=%s", *revisions).splitlines()
