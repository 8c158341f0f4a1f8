"""The resident program that runs every command, inside the boundary.

It uses the standard library only, and imports everything at its start: afterwards the interpreter's files may be
out of its reach. It runs as a top-level package, so it imports nothing from the rest of `sandbox`.
"""

# For `python -c`. The argument is the directory that holds this package; it goes last, so that it shadows nothing.
BOOT = "import sys;sys.path.append(sys.argv[1]);from _supervisor.main import main;main()"
FLAGS = ("-I", "-S", "-X", "utf8")
