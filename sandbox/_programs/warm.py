"""The warm interpreter: it imports the programs once, and forks for each request on its standard input.

A request is only descriptors: a socket for the answers, a file that says what to run, and the program's own.
This process never reads from them. So it holds no path, command or secret that a later fork could inherit.
"""

import ctypes
import fcntl
import gc
import marshal
import os
import signal
import socket
import struct

from .._supervisor import kernel as supervisor_kernel
from .._supervisor import processes
from . import kernel, supervisor
from .main import run

# What starts a sandbox, and all that its supervisor will need, since that can import nothing.
_MODULES = ("_programs.launcher", "_programs.image.start", "_supervisor.main", "_supervisor.execs")
_MAX_DESCRIPTORS = 32
_CREDENTIALS = struct.Struct("=iII")  # struct ucred
_DESCRIPTOR = struct.Struct("=i")
_ROOM = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(_MAX_DESCRIPTORS * _DESCRIPTOR.size)
_NAME = b"sandbox"


def main() -> None:
    """It ends when its caller closes the socket, or dies."""
    kernel.close_all_but({0, 1, 2})
    for name in _MODULES:
        __import__(f"sandbox.{name}")
    _replace_command_line()
    supervisor.is_forked = True
    # A launcher leaves its sandbox's first process behind. That becomes our child, and the kernel collects it.
    supervisor_kernel.become_subreaper()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # A collection in a fork would write to every object, and so copy all of their pages.

    requests = socket.socket(fileno=0)
    while fds := _next_request(requests):
        if os.fork() == 0:
            _serve(*fds)
        for fd in fds:
            os.close(fd)


def _replace_command_line() -> None:
    """Commands see their supervisor's. It would show them paths of the host, and match their `pkill -f python`."""
    fields = processes.stat_fields("self")
    first = int(fields[processes.ARGUMENTS_START])
    length = int(fields[processes.ARGUMENTS_END]) - first
    ctypes.memmove(first, _NAME.ljust(length, b"\0"), length)
    supervisor_kernel.set_name(_NAME)


def _next_request(requests: socket.socket) -> list[int]:
    """Empty if there will be no more. A caller that has given up its user must not get it back from here."""
    _, attachments, _, _ = requests.recvmsg(1, _ROOM)
    data = {kind: content for _, kind, content in attachments}
    if socket.SCM_RIGHTS not in data:
        return []
    _, uid, gid = _CREDENTIALS.unpack(data[socket.SCM_CREDENTIALS])
    if (uid, gid) != (os.getuid(), os.getgid()):
        return []
    return [fd for (fd,) in _DESCRIPTOR.iter_unpack(data[socket.SCM_RIGHTS])]


def _serve(answers_fd: int, request_fd: int, *fds: int) -> None:
    """In the fork. The first answer says that the program will run, and the second is its exit status."""
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        words, numbers = marshal.loads(os.pread(request_fd, os.fstat(request_fd).st_size, 0))
        answers = socket.socket(fileno=_renumber(answers_fd, dict(zip(numbers, fds, strict=True))))
        pid = os.getpid()
        process = kernel.open_process(pid)
        socket.send_fds(answers, [b"%d" % pid], [process])
        os.close(process)

        status = run(*words)
        if os.getpid() == pid:  # A child of the program may return here too.
            answers.send(b"%d" % status)  # It fails if the caller does not ask for it.
    finally:
        os._exit(status)  # A fork must never return into the loop.


def _renumber(answers_fd: int, wanted: dict[int, int]) -> int:
    """Give each descriptor the number that is its key, and close all others. Returns the new `answers_fd`."""
    # These copies lie above every wanted number, so none is overwritten before its turn.
    above = max(wanted) + 1
    answers_fd = fcntl.fcntl(answers_fd, fcntl.F_DUPFD_CLOEXEC, above)
    copies = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, above) for number, fd in wanted.items()}
    for number, copy in copies.items():
        os.dup2(copy, number)
    kernel.close_all_but({answers_fd, *wanted})
    return answers_fd
