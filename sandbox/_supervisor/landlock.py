"""Confine this process, and all that it starts, to a list of paths."""

import os
import stat
import struct

from . import kernel

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES = 1 << 6 | 1 << 11
_MOVE, _TRUNCATE, _IOCTL_DEV = 1 << 13, 1 << 14, 1 << 15
_CONNECT = 1 << 16  # to a named socket that was made outside
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _CONNECT
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2

ABI_RENAME, ABI_TRUNCATE, ABI_SCOPES, ABI_SOCKETS = 2, 3, 6, 9


def kernel_abi() -> int:
    """The version of Landlock in this kernel; 0 if it has none or may not be used."""
    try:
        return kernel.call("syscall", _CREATE_RULESET, None, 0, 1) if kernel.LINUX else 0
    except OSError:
        return 0


def restrict(abi: int, readable: list[str], writable: list[str], connectable: list[str]) -> None:
    handled = (1 << {1: 13, 2: 14, 3: 15, 4: 15}.get(abi, 16)) - 1
    scopes = _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS if abi >= ABI_SCOPES else 0
    ruleset = _ruleset(handled | (_CONNECT if abi >= ABI_SOCKETS else 0), scopes)
    _grant(ruleset, readable, _EXECUTE | _READ_FILE | _READ_DIR)
    _grant(ruleset, writable, handled & ~_MAKE_DEVICES)
    if abi >= ABI_SOCKETS:
        _grant(ruleset, connectable, _CONNECT)
    _enforce(ruleset)


def close_named_sockets(connectable: list[str]) -> None:
    """For a sandbox that mounts confine: of the host's sockets, only those in these paths stay open."""
    if kernel_abi() < ABI_SOCKETS:
        return
    ruleset = _ruleset(_CONNECT | _MOVE, 0)
    _grant(ruleset, ["/"], _MOVE)  # any ruleset for files forbids moves between directories, unless it grants them
    _grant(ruleset, connectable, _CONNECT)
    _enforce(ruleset)


def close_abstract_sockets() -> None:
    """For a sandbox that shares the host's network namespace, where such sockets live."""
    _enforce(_ruleset(0, _SCOPE_ABSTRACT_SOCKETS))


def _ruleset(handled: int, scopes: int) -> int:
    attributes = struct.pack("=QQQ", handled, 0, scopes)
    return kernel.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)


def _grant(ruleset: int, paths: list[str], rights: int) -> None:
    for path in paths:
        try:
            fd = os.open(path, os.O_PATH)
        except (FileNotFoundError, PermissionError):
            continue  # a grant that cannot be made only narrows the sandbox
        allowed = rights if stat.S_ISDIR(os.fstat(fd).st_mode) else rights & _FILE_RIGHTS
        kernel.call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, fd), 0)
        os.close(fd)


def _enforce(ruleset: int) -> None:
    kernel.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
