import time

import pytest

from sandbox import FileError
from sandbox._checkpoints import history as module


def test_a_rollback_leaves_what_is_written_meanwhile(history, workspace, monkeypatch):
    (workspace / "file").write_text("first")
    history.checkpoint()
    (workspace / "file").write_text("second")
    restore = module.write_differences

    def after_a_save(*arguments):
        time.sleep(0.02)  # File times advance in ticks.
        (workspace / "file").write_text("in no checkpoint")
        return restore(*arguments)

    monkeypatch.setattr(module, "write_differences", after_a_save)
    with pytest.raises(FileError, match="meanwhile"):
        history.rollback()
    assert (workspace / "file").read_text() == "in no checkpoint"


def test_a_rollback_leaves_an_old_file_that_is_moved_in_meanwhile(history, workspace, tmp_path, monkeypatch):
    (draft := tmp_path / "draft").write_text("in no checkpoint")
    (workspace / "file").write_text("first")
    history.checkpoint()
    (workspace / "file").write_text("second")
    write = module.write_differences
    monkeypatch.setattr(module, "write_differences", lambda *given: draft.rename(workspace / "file") and write(*given))
    with pytest.raises(FileError, match="meanwhile"):
        history.rollback()
    assert (workspace / "file").read_text() == "in no checkpoint"
