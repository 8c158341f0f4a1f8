"""The folders in which inner repositories outlive their sandboxes."""

import json
import os
from contextlib import closing

import pytest

from sandbox import BackendError
from sandbox._protection.exchange.base import Base, sweep_repositories, take_folders_with_work, take_free_folder


def test_a_folder_has_one_owner_at_a_time(tmp_path):
    key = (str(tmp_path), str(tmp_path), "inner")
    with closing(take_free_folder(*key)) as first, closing(take_free_folder(*key)) as second:
        first.note_work(True)
        assert first.folder != second.folder
        assert list(take_folders_with_work(*key)) == []
    [unfinished] = take_folders_with_work(*key)
    unfinished.close()
    assert unfinished.folder == first.folder


def test_only_abandoned_repositories_are_swept(tmp_path):
    groups = {}
    for name in ("abandoned", "present", "recent", "unsent"):
        (tmp_path / name).mkdir()
        with closing(take_free_folder(str(tmp_path), str(tmp_path / name), "inner")) as taken:
            taken.note_work(name == "unsent")
        groups[name] = taken.folder.parent
    for name in ("abandoned", "present", "unsent"):
        os.utime(groups[name] / "path", (0, 0))
    for name in ("abandoned", "recent", "unsent"):
        (tmp_path / name).rmdir()
    assert groups["abandoned"].name in sweep_repositories()
    assert [name for name, group in groups.items() if group.exists()] == ["present", "recent", "unsent"]


def test_the_base_keeps_its_stored_format(tmp_path):
    file = tmp_path / "base.json"
    base = Base(skip_worktree={"": [".envrc"]})
    file.write_bytes(base.encoded())
    assert json.loads(file.read_bytes())["fences"] == {"": [".envrc"]}
    assert Base.read(file) == base
    file.write_text('{"version": 1, "unknown": 1}')
    assert Base.read(file) is None
    file.write_text('{"version": 1000}')
    with pytest.raises(BackendError, match="later release"):
        Base.read(file)
