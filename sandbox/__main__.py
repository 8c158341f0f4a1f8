"""The `sandbox` command's entry point."""

import gc
import os
import sys


def main() -> None:
    # Importing makes many objects and no garbage. Not searching them, now or at exit, saves a sixth of a short run.
    gc.disable()
    _fill_closed_streams()
    if sys.argv[1:3] == ["run", "--id"]:
        from ._cli import quick

        code = quick.run(sys.argv[3:])
        if code is not None:
            gc.freeze()
            sys.exit(code)
    elif sys.argv[1:2] in (["run"], ["shell"], ["call"], ["mcp"]):
        from ._programs import forking

        forking.warm_up()  # It starts on another core while this process imports.
    from ._cli import app

    app.main()  # which turns it on again


def _fill_closed_streams() -> None:
    """Otherwise a socket of ours would get the number, and be taken for the command's input or output."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:
            os.open(os.devnull, os.O_RDWR)  # It gets the lowest number that is free.


if __name__ == "__main__":
    main()
