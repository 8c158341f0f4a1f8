"""Repositories whose history changes protected files, for tests of a checkout that a person and an agent share."""

from sandbox._protection.set_aside import everything_held
from tests.support import ALL, git, on, repository, write_files

SETTINGS, HOOKS = ".vscode/settings.json", ".pre-commit-config.yaml"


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
