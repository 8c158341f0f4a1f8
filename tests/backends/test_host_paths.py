"""What of the host is readable follows the programs on PATH as they are now, however often it was asked before."""

import os

import pytest

from sandbox import SandboxPolicy
from sandbox._backends.local import host_paths
from sandbox._backends.plan import Plan
from sandbox._base.real_paths import quick_realpath
from sandbox._trees import watch


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_wrapper_that_is_rewritten_in_place_is_read_again(tmp_path, workspace, monkeypatch):
    monkeypatch.setattr(watch, "_TICK_NANOSECONDS", -(10**12))  # Even a new file is then remembered.
    old = script(tmp_path / "old/tool", "")
    new = script(tmp_path / "newer/tool", "")
    wrapper = tmp_path / "wrappers/tool"
    monkeypatch.setenv("PATH", str(wrapper.parent))
    plan = Plan(SandboxPolicy(), str(workspace), (0, 0), [], None)

    script(wrapper, f"exec {old}")
    assert {old, new}.intersection(host_paths.readable_paths(plan)) == {old}
    script(wrapper, f"exec {new}")
    assert {old, new}.intersection(host_paths.readable_paths(plan)) == {new}


@pytest.mark.parametrize("name", ["folder/file", "link", "link/file", "link/absent", "link/..", "circle", "fifo"])
def test_resolved_agrees_with_realpath(tmp_path, name):
    script(tmp_path / "folder/file", "")
    (tmp_path / "link").symlink_to("folder")
    (tmp_path / "circle").symlink_to("circle")
    os.mkfifo(tmp_path / "fifo")
    assert quick_realpath(f"{tmp_path}/{name}") == os.path.realpath(f"{tmp_path}/{name}")
