"""Runs a program of the host's, as the host's root, with mounts that are no longer tied to the host's."""

import os

from .. import kernel


def main(*argv: str) -> None:
    kernel.call("unshare", kernel.CLONE_NEWNS)
    kernel.call("mount", None, "/", None, kernel.MS_PRIVATE | kernel.MS_REC, None)
    os.execv(argv[0], argv)
