"""The engine: an open sandbox, put together from its parts.

Every operation passes the pipeline, and means the same in a shared, a private and an in-image workspace.

`interface.py` has the typed seams. `tooling.py` is what the local and the remote engine share. `local.py` starts the
parts in order on one exit stack, which takes them apart in the opposite order. `placing.py` decides where the workspace
lies, and that picks its `Files` and `History`: `files.py` and `history.py` for a directory of the host, `private.py`
for a view, and `in_image.py` where only a program inside can open them. `command_files.py` reaches the rest of the
sandbox's files, with a command's rights.

The seams are whole operations, not system calls, so that one which crosses a boundary costs one round trip.
"""
