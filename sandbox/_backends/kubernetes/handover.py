"""Runs in the pod, with the standard library only: gives an exec stream to process 1, which becomes the supervisor.

A process that exec starts could be killed or stopped by a command, and would leave the others running. Process 1
cannot, and takes all with it when it exits. It accepts one stream in its life, and is never restarted.
"""

import fcntl
import os
import signal
import socket
import time

_ADDRESS = b"\0sandbox-handover"
_WAIT_SECONDS = 120  # after this the owner is taken to have died while the pod was starting


def receive() -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_ADDRESS)
        listener.listen()
        listener.settimeout(_WAIT_SECONDS)
        courier = listener.accept()[0]
    for target, fd in enumerate(socket.recv_fds(courier, 1, 3)[1]):
        os.dup2(fd, target)
        os.close(fd)
    # Without the process that it started, a runtime may never tell us that the stream has ended. So end with it.
    signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(courier, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(courier.detach(), fcntl.F_SETFL, os.O_ASYNC)
    for name in [name for name in os.environ if name.startswith(("KUBERNETES_SERVICE_", "KUBERNETES_PORT"))]:
        del os.environ[name]


def send() -> None:
    with socket.socket(socket.AF_UNIX) as first_process:
        deadline = time.monotonic() + 20
        while first_process.connect_ex(_ADDRESS):
            if time.monotonic() > deadline:
                raise SystemExit("the pod's first process takes no stream")
            time.sleep(0.01)
        socket.send_fds(first_process, [b"."], [0, 1, 2])
        os.closerange(0, 3)
        first_process.recv(1)  # nothing comes: the cluster keeps the stream open for as long as this process lives
