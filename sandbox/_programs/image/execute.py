"""Runs a program of the host's as the namespace's root, who can read a sandbox's files whatever their owners."""

import os

from .. import kernel


def main(namespace: str, *argv: str) -> None:
    kernel.join(namespace)
    os.execv(argv[0], argv)
