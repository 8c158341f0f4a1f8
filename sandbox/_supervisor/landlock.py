"""Confines this process, and all that it starts, to a list of paths. See landlock(7).

A ruleset names the rights that it handles. A handled right is denied everywhere but below the paths that
are granted it. A right that is not handled stays open, so `seccomp` closes what an old kernel cannot handle.
"""

import os
import stat
import struct

from . import kernel

# The versions of Landlock from which it governs each of these.
ABI_RENAME = 2
ABI_TRUNCATE = 3
ABI_IOCTL = 5
ABI_SCOPES = 6
ABI_SOCKETS = 9

# System calls, which have the same numbers on every architecture.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1

# Rights (LANDLOCK_ACCESS_FS_*).
_EXECUTE = 1 << 0
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_MAKE_CHAR = 1 << 6
_MAKE_BLOCK = 1 << 11
_REFER = 1 << 13  # Move or link a file into another directory.
_TRUNCATE = 1 << 14
_IOCTL_DEV = 1 << 15
_CONNECT = 1 << 16  # Connect to a named Unix socket that was made outside.
_RIGHTS_OF_FIRST_ABI = _REFER - 1  # All the bits below it.
_RIGHTS_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _CONNECT

_SCOPE_ABSTRACT_UNIX_SOCKET = 1
_SCOPE_SIGNAL = 2


def kernel_abi() -> int:
    """The version of Landlock in this kernel, or 0 if it has none or may not be used."""
    if not kernel.LINUX:
        return 0
    try:
        return kernel.call("syscall", _CREATE_RULESET, None, 0, _CREATE_RULESET_VERSION)
    except OSError:
        return 0


def restrict(abi: int, readable: list[str], writable: list[str], connectable: list[str]) -> None:
    file_rights = _file_rights(abi)
    handled = file_rights
    if abi >= ABI_SOCKETS:
        handled |= _CONNECT
    scopes = 0
    if abi >= ABI_SCOPES:
        scopes = _SCOPE_ABSTRACT_UNIX_SOCKET | _SCOPE_SIGNAL

    ruleset = _create_ruleset(handled, scopes)
    _grant(ruleset, readable, _EXECUTE | _READ_FILE | _READ_DIR)
    # A device node of a command's making could open a whole disk.
    _grant(ruleset, writable, file_rights & ~(_MAKE_CHAR | _MAKE_BLOCK))
    if abi >= ABI_SOCKETS:
        _grant(ruleset, connectable, _CONNECT)
    _enforce(ruleset)


def close_named_sockets(connectable: list[str]) -> None:
    """For a sandbox that mounts confine: of the host's sockets, only those in these paths stay open."""
    if kernel_abi() < ABI_SOCKETS:
        return
    ruleset = _create_ruleset(_CONNECT | _REFER, 0)
    # Any ruleset for files forbids moves between directories, unless it grants them.
    _grant(ruleset, ["/"], _REFER)
    _grant(ruleset, connectable, _CONNECT)
    _enforce(ruleset)


def close_abstract_sockets() -> None:
    """For a sandbox that shares the host's network namespace, where such sockets live."""
    _enforce(_create_ruleset(0, _SCOPE_ABSTRACT_UNIX_SOCKET))


def _file_rights(abi: int) -> int:
    """All that this version knows, apart from connecting. The kernel refuses a right that it does not know."""
    rights = _RIGHTS_OF_FIRST_ABI
    if abi >= ABI_RENAME:
        rights |= _REFER
    if abi >= ABI_TRUNCATE:
        rights |= _TRUNCATE
    if abi >= ABI_IOCTL:
        rights |= _IOCTL_DEV
    return rights


def _create_ruleset(handled: int, scopes: int) -> int:
    handled_network_rights = 0
    attributes = struct.pack("=QQQ", handled, handled_network_rights, scopes)
    return kernel.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)


def _grant(ruleset: int, paths: list[str], rights: int) -> None:
    for path in paths:
        try:
            fd = os.open(path, os.O_PATH)
        except (FileNotFoundError, PermissionError):
            continue  # A grant that cannot be made only narrows the sandbox.
        # The kernel refuses a rule that gives a file the rights of a directory.
        is_directory = stat.S_ISDIR(os.fstat(fd).st_mode)
        allowed = rights if is_directory else rights & _RIGHTS_OF_A_FILE
        rule = struct.pack("=Qi", allowed, fd)
        kernel.call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
        os.close(fd)


def _enforce(ruleset: int) -> None:
    kernel.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
