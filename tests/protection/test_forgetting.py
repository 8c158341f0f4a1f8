"""What protection keeps for a workspace can be deleted with it."""

from sandbox import SyncSandbox, forget_workspace, remove_workspace
from sandbox._base.places import state_root
from tests import support


def kept():
    return [set((state_root() / name).glob("*")) for name in ("set-aside", "shown", "repositories")]


def leave_held_work(workspace):
    workspace.mkdir()
    support.repository(workspace)
    with SyncSandbox(workspace, support.policy_for("bubblewrap")) as box:
        assert box.run("echo planted >.envrc; git commit --allow-empty -m work").exit_code == 0


def test_only_the_named_workspace_is_forgotten(tmp_path):
    leave_held_work(tmp_path / "project-2")
    of_another = kept()
    leave_held_work(tmp_path / "project")
    assert [now > before for now, before in zip(kept(), of_another, strict=True)] == [True] * 3
    remove_workspace(tmp_path / "project")
    forget_workspace(tmp_path / "project")
    assert kept() == of_another
