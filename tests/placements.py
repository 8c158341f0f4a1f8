"""Runs the contract suite on a workspace that is not the host's directory. `.ci/placements` does so."""

import os

from sandbox import Sandbox
from tests.support import CLAIM

# "private" or "image"; "volume" is the latter under a read-only root. "remote" is through a server.
PLACEMENT = os.environ.get("SANDBOX_TEST_PLACEMENT")
MODULES = {"test_commands", "test_confinement", "test_jobs", "test_files"}
if PLACEMENT == "remote":  # the directory is the host's own there
    MODULES |= {"test_operations", "test_protection", "test_workspace_paths"}
# About the host's own directory, or its surroundings.
_NEED_THE_HOST = {
    "private": {"test_host_sockets_are_out_of_reach", "test_toolchains_on_path_work_without_what_lies_beside_them"},
    # A sandbox that has been deleted has no last notices.
    "remote": {"test_a_background_process_is_caught_at_closing_and_no_placeholder_is_left"},
    "image": {"test_a_readable_file_cannot_be_emptied", "test_granted_paths", "test_read_only_workspace"},
}


def select(config, items):
    if PLACEMENT:
        needs = _NEED_THE_HOST["image" if PLACEMENT == "volume" else PLACEMENT]
        if PLACEMENT == "volume" and not CLAIM:  # the image's home is then read-only
            needs = needs | {"test_home_and_temporary_directory_are_private_and_can_run_programs"}
        left_out = {item for item in items if item.path.stem not in MODULES or item.originalname in needs}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


class Placed(Sandbox):
    """It starts with what the test has put in its directory."""

    def __init__(self, directory, policy):
        self._directory = directory
        if PLACEMENT == "private":
            super().__init__(directory, policy.replace(filesystem={"workspace": "private"}))
        else:
            super().__init__(
                None, policy.replace(container={"workdir": "/testbed", "writable_root": PLACEMENT == "image"})
            )

    async def open(self):
        await super().open()
        for path in [] if PLACEMENT == "private" else self._directory.rglob("*"):
            if path.is_file():
                self.workspace.write_bytes(path.relative_to(self._directory), path.read_bytes())
        return self


def sandbox_for(directory, policy):
    if PLACEMENT == "remote":
        from tests.remote import remote_sandbox

        return remote_sandbox(directory, policy)
    return (Placed if PLACEMENT else Sandbox)(directory, policy)
