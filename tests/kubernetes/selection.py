"""Which tests run on a cluster."""

from tests import support

# Contract tests that cannot hold there, and why.
CANNOT_HOLD = {}


def is_left_out(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if not support.CLAIM:
        return backend == "kubernetes"
    return backend != "kubernetes" or item.originalname in CANNOT_HOLD
