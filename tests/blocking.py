"""Notices when the product holds the event loop, by the calls that it makes there and not by a clock.

A thread with one of the product's coroutines on its stack is an event loop's, whether asyncio's or trio's.
"""

import fcntl
import functools
import inspect
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

import sandbox

PRODUCT, TESTS = os.path.dirname(sandbox.__file__) + "/", os.path.dirname(__file__) + "/"
LOOK = {"os.stat", "os.lstat", "os.readlink", "open"}
LIST = {"os.listdir", "os.scandir"}
CHANGE = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink", "os.truncate", "os.chmod"}
# The bounded, quick calls that are made on the loop on purpose: a file or folder anywhere on the stack, or a
# function in one, and what it may call. A hop to a thread would cost more than they do.
ALLOWED = {
    # A file of up to 32 KiB is read at once.
    "_tools/builtin/reading.py:read_here_or_in_a_thread": LOOK,
    # One append to a file that is open already, under a lock that is never waited for.
    "_guardrails/audit.py": LOOK | {"os.mkdir", "os.truncate"},
    # A command's `cwd` is checked, with one call for each of its names.
    "_engine/files.py:find_directory": LOOK,
    # After git has found no repository, one call for each directory above the workspace.
    "_commands/hints.py:_repository_above": {"os.lstat"},
    # After a program was not found, one call for each directory on PATH.
    "_commands/hints.py:_outside": {"os.stat", "os.lstat", "os.readlink"},
    # /dev/null is opened and closed.
    "_commands/descriptors.py": {"open"},
    # Once for each start, the time of each mount is read.
    "_commands/handshake.py:_modification_times": {"os.lstat"},
    # Once for each opening, the audit log is resolved.
    "_engine/local.py:_start": {"os.lstat", "os.readlink"},
}
_WAITS = {"os.system", "subprocess.Popen", "sqlite3.connect", "socket.getaddrinfo", "socket.gethostbyname"}
_AUDITED = {"open"} | LIST | CHANGE | _WAITS
# What has no audit event, or blocks only with some arguments.
_WRAPPED = [
    *((os, name, None) for name in ("stat", "lstat", "readlink", "fsync")),
    (time, "sleep", None),
    (subprocess.Popen, "wait", None),
    (threading.Condition, "wait", None),
    (threading.Thread, "join", None),
    (fcntl, "flock", lambda file, how: not how & (fcntl.LOCK_NB | fcntl.LOCK_UN)),
    *(
        (socket.socket, name, lambda peer, *_: peer.getblocking())
        for name in ("connect", "accept", "recv", "recv_into", "send", "sendall")
    ),
]
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Modules are loaded once, and the loop's own libraries know what they may call.
_EXEMPT = ("<frozen importlib", "/anyio/", "/asyncio/", "/trio/", "/linecache.py")
_found = None


def _note(call):
    frame, place = sys._getframe(2), None
    on_the_loop = False
    while frame and not frame.f_code.co_filename.startswith(TESTS):
        code = frame.f_code
        if code.co_filename.startswith(PRODUCT):
            file = code.co_filename.removeprefix(PRODUCT)
            for name, calls in ALLOWED.items():
                if call in calls and f"{file}:{code.co_name}".startswith(name):
                    return
            place = place or f"{file}:{frame.f_lineno} ({code.co_name})"
            on_the_loop = bool(code.co_flags & _ASYNC)
            if on_the_loop:
                break
        elif any(part in code.co_filename for part in _EXEMPT):
            return
        frame = frame.f_back
    if on_the_loop and (found := _found) is not None:
        found.add(f"{call} in {place}")


def _hear(event, arguments):
    if _found is not None and event in _AUDITED:
        _note(event)


def _watched(function, call, blocks):
    @functools.wraps(function)
    def watched(*arguments, **options):
        if blocks is None or blocks(*arguments):
            _note(call)
        return function(*arguments, **options)

    # The standard library looks its own functions up in these sets.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if function in able:
            able.add(watched)
    return watched


@functools.cache
def _prepare():
    sys.addaudithook(_hear)  # it cannot be taken off again
    return [
        (owner, name, _watched(getattr(owner, name), f"{owner.__name__}.{name}", if_)) for owner, name, if_ in _WRAPPED
    ]


@contextmanager
def watch():
    """Yields the set of blocking calls, which fills as they are made."""
    global _found
    with pytest.MonkeyPatch.context() as patch:
        for replacement in _prepare():
            patch.setattr(*replacement)
        _found = set()
        try:
            yield _found
        finally:
            _found = None
