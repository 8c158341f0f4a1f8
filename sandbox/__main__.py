"""The `sandbox` command's entry point."""

import gc


def main() -> None:
    # Importing makes many objects and no garbage. Not searching them, now or at exit, saves a sixth of a short run.
    gc.disable()
    from . import _cli

    _cli.main()  # which turns it on again


if __name__ == "__main__":
    main()
