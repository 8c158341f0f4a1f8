"""Stores that releases have written. Each has the same three checkpoints."""

import shutil
import stat

import pytest

from sandbox._protection.recovery_record import RecoveryRecord
from sandbox._trees.entry import CHUNK, Entry
from sandbox._trees.store import opened
from sandbox._views.last_apply import LastApply
from tests.support import SAMPLES, write_files


@pytest.mark.parametrize("sample", ["checkpoints-2-several.sqlite", "checkpoints-4.sqlite"])
def test_every_checkpoint_is_whole_also_after_pruning(workspace, history, sample):
    history.path.parent.mkdir()
    shutil.copy(SAMPLES / sample, history.path)
    write_files(workspace, {"mine.log": "ignored by the saved rules"})
    saved = history.list()
    assert [each.label for each in saved] == ["one", "two", "three"]

    def roll_back_to(checkpoint):
        history.rollback(checkpoint)
        assert (workspace / "src/text").read_text() == checkpoint.label
        assert (workspace / "sparse").read_bytes() == bytes(2 * CHUNK) + checkpoint.label.encode()
        assert (workspace / "mine.log").exists()

    roll_back_to(saved[0])
    assert history.prune(3) == saved[:1]
    roll_back_to(saved[1])
    roll_back_to(saved[2])


def test_the_originals_of_an_open_sandbox_open(tmp_path):
    shutil.copy(SAMPLES / "originals-4.sqlite", tmp_path / "originals.sqlite")
    record = RecoveryRecord.read(tmp_path)
    assert record.originals[".envrc"] == Entry.of(stat.S_IFREG | 0o644, b"mine\n\0")
    assert record.originals[".envrc"].content == b"mine\n\0"
    assert record.covered == [".husky"]


def test_the_last_apply_of_a_view_opens(tmp_path):
    with opened(shutil.copy(SAMPLES / "view-changes-4.sqlite", tmp_path / "changes.sqlite")) as store:
        ((path, old, new),) = LastApply.read(store, tmp_path).differences
        assert (path, store.load(old).content, store.load(new).content) == ("file", b"old\n", b"new\n")
