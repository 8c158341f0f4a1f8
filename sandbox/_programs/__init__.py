"""Our programs that run on the host, and the warm interpreter that forks them.

What they promise
    A program behaves the same whether it was forked or started afresh. A fork has the user, the limits and
    the namespaces that its caller has at that moment. It holds nothing of the caller's memory, and nothing
    of any other fork. If the warm interpreter dies, no sandbox notices, and the next start replaces it.

How they work
    Only a process with one thread can make or join a user namespace, so each such job is a program: a module
    with a `main` that takes words. `launcher` and `image.start` build a sandbox and become its `supervisor`.
    `mount` adds mounts to one that runs, and `overlay` mounts a private view. They share `kernel`.

    Two modules run in the caller's process. `starting` starts a program, and `forking` keeps the interpreter
    that it asks first. That one runs `warm`.

Why
    Starting Python and importing the supervisor takes ten times as long as making the namespaces, and a fork
    shares most of its memory. The programs use only the standard library and `_supervisor`, and do without
    `typing` and `contextlib` where a sandbox's start would pay for them.

    A program that changes its root to untrusted files first calls `kernel.forbid_imports`. A later import
    would otherwise load its module from those files, with all of the namespace's capabilities.
"""

# For `python -c`. The arguments are the directory of `sandbox`, a module of this package, and that module's own.
# An empty module stands in for `sandbox`, whose own imports are not needed.
BOOT = """import sys
package = sys.modules["sandbox"] = type(sys)("sandbox")
package.__path__ = [sys.argv[1]]
from sandbox._programs.main import main
main(*sys.argv[2:])"""
# The exit statuses, beside 0. With either, standard error has one line that gives the reason.
REFUSED = 3
NO_SPACE = 4
