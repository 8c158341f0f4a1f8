"""The `sandbox` command's entry point."""

import gc


def main() -> None:
    # Importing makes many objects and no garbage. Not searching them, now or at exit, saves a sixth of a short run.
    gc.disable()
    from . import _cli

    gc.freeze()
    gc.enable()
    _cli.main()


if __name__ == "__main__":
    main()
