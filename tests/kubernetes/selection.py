"""Which tests run on a cluster, and which cannot hold there."""

import pytest

from sandbox import PolicyError
from tests import support

# A pod has no host paths to be granted, so a policy that names one is refused.
_NEED_HOST_PATHS = {
    "test_a_linked_worktree_says_what_to_grant",
    "test_a_readable_file_cannot_be_emptied",
    "test_granted_paths",
}


def select(config, items):
    """On a cluster only the tests of that backend run; without one, all the others."""
    kept, left_out = [], []
    for item in items:
        on_cluster = hasattr(item, "callspec") and item.callspec.params.get("backend") == "kubernetes"
        (kept if on_cluster == bool(support.CLAIM) else left_out).append(item)
        if on_cluster and item.originalname in _NEED_HOST_PATHS:
            item.add_marker(pytest.mark.xfail(raises=PolicyError, reason="a pod cannot be granted host paths"))
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept
