"""An open network of a sandbox's own, which slirp4netns connects to the host's. It blocks.

Without it the sandbox shares the host's network. Two sandboxes then cannot listen on the same port.
"""

import functools
import os
import select
import shutil
import subprocess
from collections.abc import Callable

from ..._base.errors import BackendError
from ..._programs import interpreter
from . import ids

NAME_SERVERS = b"nameserver 10.0.2.3\n"  # There slirp4netns passes queries on to the host's resolver.
_TUN = "/dev/net/tun"
_OPTIONS = (
    "--configure",
    "--mtu=65520",
    "--disable-host-loopback",
    # It reads the packets of untrusted commands, so it confines itself.
    "--enable-sandbox",
    "--enable-seccomp",
)
_SECONDS = 60  # For what takes milliseconds, unless the machine is overloaded.


def _program() -> str | None:
    return shutil.which("slirp4netns", path=ids.SYSTEM_PATH)


@functools.cache
def obstacle() -> str | None:
    """Why an open network must be the host's own."""
    if _program() is None:
        return "slirp4netns is not installed"
    if not os.access(_TUN, os.R_OK | os.W_OK):
        return f"you may not open {_TUN}"
    return None


def connect(launcher: int) -> Callable[[], None]:
    """Connect the network of this process. Returns what ends the connection, as our own end does too."""
    # slirp4netns confines itself by unmounting all that it sees. Under root, those unmounts would pass on to the
    # host's shared mounts. For any other user it first joins our user namespace, and the kernel passes none on.
    wrapper = ids.command("apart") if os.geteuid() == 0 else []
    ready, their_ready = os.pipe()
    their_exit, our_exit = os.pipe()
    with open(ready, "rb", buffering=0) as readiness:
        try:
            process = subprocess.Popen(
                [
                    *wrapper,
                    str(_program()),
                    *_OPTIONS,
                    f"--ready-fd={their_ready}",
                    f"--exit-fd={their_exit}",
                    str(launcher),
                    "eth0",
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=interpreter.variables(),
                pass_fds=[their_ready, their_exit],
                start_new_session=True,
            )
        except OSError as error:
            os.close(our_exit)
            raise BackendError(f"slirp4netns could not be started: {error}. Try again.") from None
        finally:
            os.close(their_ready)
            os.close(their_exit)
        waiting = select.poll()
        waiting.register(readiness, select.POLLIN)
        is_ready = bool(waiting.poll(1000 * _SECONDS) and readiness.read(1))

    def disconnect() -> None:
        os.close(our_exit)
        process.kill()
        process.wait(_SECONDS)

    if not is_ready:
        disconnect()
        raise BackendError(
            "slirp4netns could not connect the sandbox. Upgrade it, or use an allow-list as the network."
        )
    return disconnect
