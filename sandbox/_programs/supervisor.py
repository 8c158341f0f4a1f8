"""The supervisor as a program, and as what the programs that build a sandbox turn into."""

import os

from . import kernel

# The warm interpreter sets this. Its executable is a sealed copy, so /proc/self/exe leads to no file of the host.
is_forked = False


def become(command: list[str], environment: dict[str, str]) -> None:
    """Turn into the supervisor inside a sandbox. It does not return.

    A fork has the supervisor's code already. Any other process executes `command`, since a command could
    otherwise reach the host's Python through /proc/self/exe, on a mount where it may be writable.
    """
    if not is_forked:
        os.execve(command[0], command, environment)
    os.environ.clear()
    os.environ.update(environment)
    main()


def main() -> None:
    """It does not return, so no caller goes on to use a descriptor that has been closed here."""
    from .._supervisor import main as supervisor

    try:
        if is_forked:
            kernel.close_all_but({0, 1, 2})  # No exec has closed them, and one may lead to the host's files.
        supervisor.main()
    except SystemExit as reason:
        os.write(2, f"{reason}\n".encode(errors="replace"))
    except BaseException as error:
        os.write(2, f"the supervisor failed: {error!r}\n".encode(errors="replace"))
    finally:
        os._exit(1)
