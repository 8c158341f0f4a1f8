"""What `start` is told. Only type checkers import this module."""

from typing import TypedDict


class Spec(TypedDict):
    """What the host has written to the file `spec` in the sandbox's folder."""

    layers: list[str]  # The uppermost first.
    own_mounts: dict[str, str]  # Directories that anyone may read, such as our programs, by their targets.
    # A kind, a target, and the host's path or a tmpfs's options. Beside the kinds of `Mount` there are
    # "scratch", which is a tmpfs, and "image", which is a directory of the image that is writable unless "read_only".
    mounts: list[tuple[str, str, str]]
    links: dict[str, str]
    files: dict[str, bytes]
    optional_files: dict[str, bytes]  # Each is written only if the image has its directory.
    has_writable_root: bool
    has_own_network: bool
    closes_abstract_sockets: bool
    hostname: str
    user: str  # Of commands, as Docker's `USER`.
    stays_root: bool  # The supervisor is root, and becomes that user for each command.
    home: str | None  # If set, the user gets an account with this home.
    capabilities: int  # A bit for each.
    gains_privileges: bool  # Set-id programs work.
    filter: bytes
    workdir: str
    environment: dict[str, str]
    command: list[str]
