"""Makes a user namespace, and stays in it until standard input ends. The host maps its ids meanwhile."""

import os

from .. import kernel


def main() -> None:
    kernel.call("unshare", kernel.CLONE_NEWUSER)
    # AppArmor may allow the namespace and withhold its capabilities. This finds out.
    kernel.call("unshare", kernel.CLONE_NEWNS)
    os.write(1, b".")
    os.read(0, 1)
