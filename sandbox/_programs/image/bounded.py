"""Executes another program so that it ends with its parent, and cannot write a file past a size."""

import os
import resource

from .. import kernel


def main(parent: str, max_file_bytes: str, *command: str) -> None:
    kernel.die_with_parent()
    if os.getppid() != int(parent):
        return  # It has died already.
    _, limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit == resource.RLIM_INFINITY or limit > int(max_file_bytes):
        limit = int(max_file_bytes)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    os.execv(command[0], command)
