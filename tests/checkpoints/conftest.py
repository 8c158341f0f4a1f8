import pytest

from sandbox._trees import scan
from tests.checkpoints.trees import history_of


@pytest.fixture
def history(workspace, tmp_path):
    with history_of(workspace, tmp_path / "store") as history:
        yield history


@pytest.fixture
def settled(monkeypatch):
    """Trust every time stamp at once, as if the tree had rested before each scan."""
    monkeypatch.setattr(scan, "SETTLE_NANOSECONDS", -(10**12))
