"""The `sandbox` command. Each module imports what is slow only in the command that needs it.

`app.py` starts and ends the process, and `commands.py` is the full command line, which typer reads. Two common cases
have nothing for typer to read, and do without it. `app.py` hands `sandbox run -- COMMAND` straight to `running.py`.
`quick.py` joins a running sandbox without even the engine, so nothing is imported here.
"""
