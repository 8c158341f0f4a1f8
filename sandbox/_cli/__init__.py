"""The `sandbox` command. Each module imports what is slow only in the command that needs it.

`app.py` is the full command line. `quick.py` joins a running sandbox without it, so nothing is imported here.
"""
