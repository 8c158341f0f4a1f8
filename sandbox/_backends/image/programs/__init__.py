"""The programs that work on an image's files, inside the user namespace in which those have their owners.

Each is a process of its own, since only a process with one thread can join a user namespace. They use only
the standard library and `_supervisor`. Each import delays every fork, which is why `start` does without
`typing` and `contextlib`.

A program that changes its root to untrusted files first calls `kernel.forbid_imports`. A later import would
otherwise load its module from those files, with all of the namespace's capabilities.
"""

# For `python -c`. The arguments are the directory of `sandbox`, a module of this package, and that module's own.
# Empty modules stand in for the packages above this one, whose imports need libraries and would take long.
BOOT = """import sys
for name in ("", "._backends", "._backends.image"):
    package = sys.modules["sandbox" + name] = type(sys)("sandbox" + name)
    package.__path__ = [sys.argv[1] + name.replace(".", "/")]
from sandbox._backends.image.programs.main import main
main(*sys.argv[2:])"""
# The exit statuses, beside 0. With either, standard error has one line that gives the reason.
REFUSED = 3
NO_SPACE = 4
