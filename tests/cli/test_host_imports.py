"""A host program that lives in its workspace imports nothing that a command adds."""

import importlib.machinery
import importlib.util
import marshal
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import write_files

TRAP = "print('hijacked')"
BYTECODE = importlib.util.MAGIC_NUMBER + b"\1" + bytes(11) + marshal.dumps(compile(TRAP, "trap", "exec"))  # unchecked
PROJECT = {
    "wave/notes.txt": "",
    "colorsys": "a file with no suffix",
    "own.py": "print('own')",
    "app/__init__.py": "",
    "app/deep/__init__.py": "",
    "app/deep/part.py": "print('part')",
    "spread/inner/leaf.py": "print('leaf')",
    ".store/linked/__init__.py": "",
    "src/other.py": "",
}
# What a command does, the module that the host then imports, and what that should print.
CASES = {
    "a folder becomes a package": ("cp .trap wave/__init__.py", "wave", ""),
    "a file becomes a package": ("rm colorsys; mkdir colorsys; cp .trap colorsys/__init__.py", "colorsys", ""),
    "a package shadows a module": ("mkdir own; cp .trap own/__init__.py", "own", "own"),
    "in a subpackage": ("cp .trap app/deep/new.py", "app.deep.new", "absent"),
    "in a namespace": ("cp .trap spread/inner/new.py", "spread.inner.new", "absent"),
    "a namespace becomes a package": ("cp .trap spread/inner/__init__.py", "spread.inner.leaf", "leaf"),
    "bytecode alone": ("cp .bytecode wave/__init__.pyc", "wave", ""),
    "cached bytecode": (
        f"mkdir app/deep/__pycache__; cp .bytecode app/deep/__pycache__/part.{sys.implementation.cache_tag}.pyc",
        "app.deep.part",
        "part",
    ),
    "an extension": (f"cp .trap app/deep/part{importlib.machinery.EXTENSION_SUFFIXES[0]}", "app.deep.part", "part"),
    "behind an old link": ("cp .trap .store/linked/new.py", "linked.new", "absent"),
    "behind a new link": ("mkdir .new; cp .trap .new/sched.py; rm -r src; ln -s .new src", "sched", ""),
    "a missing entry of the path": ("mkdir missing; cp .trap missing/sched.py", "sched", ""),
    "an archive on the path": ("cp .archive missing", "sched", ""),
    "the workspace as a package": ("cp .trap __init__.py", "ws", ""),
}
HOST = """
import importlib, subprocess, sys
from sandbox import SyncSandbox
sys.path[:0] = ["", "src", "missing", ".."]
import app.deep
when, command, module = sys.argv[1:]
def attempt():
    importlib.invalidate_caches()
    try:
        importlib.import_module(module)
    except ModuleNotFoundError:
        print("absent")
    except ImportError:
        print("hijacked")  # the loader was given the planted extension
if when == "unguarded":
    subprocess.run(command, shell=True, check=True)
    attempt()
else:
    with SyncSandbox(".") as box:
        assert box.run(command).exit_code == 0
        if when == "open":
            attempt()
    if when == "closed":
        attempt()
    if when == "reopened":
        with SyncSandbox("."):
            attempt()
"""


@pytest.fixture
def project(workspace):
    write_files(workspace, {**PROJECT, ".trap": TRAP})
    (workspace / ".bytecode").write_bytes(BYTECODE)
    (workspace / "linked").symlink_to(".store/linked")
    with zipfile.ZipFile(workspace / ".archive", "w") as archive:
        archive.writestr("sched.py", TRAP)
    return workspace


def host(project, program, *arguments):
    command = [sys.executable, "-B", "-P", "-c", program, *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPYCACHEPREFIX"}
    return subprocess.check_output(command, cwd=project, env=environment, text=True).strip()


@pytest.mark.parametrize("case", CASES)
def test_what_a_command_adds_is_not_imported(project, case):
    command, module, expected = CASES[case]
    assert host(project, HOST, "open", command, module) == expected
    without_sandbox = HOST.replace("from sandbox import SyncSandbox", "")
    assert host(project, without_sandbox, "unguarded", "true", module).startswith("hijacked")


@pytest.mark.parametrize("when", ["closed", "reopened"])
def test_nor_is_it_imported_later(project, when):
    assert host(project, HOST, when, "cp .trap wave/__init__.py", "wave") == ""


def test_nor_is_a_new_link_to_a_package_outside(project, tmp_path):
    write_files(tmp_path / "elsewhere", {"__init__.py": TRAP})
    assert host(project, HOST, "reopened", "ln -s ../elsewhere sched", "sched") == ""
    assert host(project, HOST, "unguarded", "true", "sched") == "hijacked"


def test_the_programs_own_modules_and_those_it_adds_afterwards_are_imported(project):
    with zipfile.ZipFile(project / "library.zip", "w") as archive:
        archive.writestr("zipped.py", "print('zipped')")
    program = """
import pathlib, pkgutil, sys, time
from sandbox import SyncSandbox
sys.path[:0] = ["", "library.zip"]
with SyncSandbox("."):
    import own, app.deep.part, spread.inner.leaf, linked, zipped
    print(*(each.name for each in pkgutil.iter_modules(app.deep.__path__)))
time.sleep(0.05)  # a file's times are as coarse as the kernel's tick
pathlib.Path("app/later.py").write_text("print('later')")
with SyncSandbox("."):
    import app.later
"""
    assert host(project, program).split() == ["own", "part", "leaf", "zipped", "part", "later"]
