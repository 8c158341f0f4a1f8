"""Programs that run inside a sandbox, and answer the host.

Nothing here protects the host, which distrusts every answer. An image needs no Python for them.

`files.py` serves a workspace that lies in the image, and with `machine.py` the rest of a machine.
`tools.py` runs tools that nobody has approved. Both need this
whole package, which the sandbox is lent at its start, and speak lines of JSON (`wire.py`). `file_calls.py` makes plain
system calls for `Sandbox.files`, and needs only the supervisor's interpreter, which every sandbox has. So does
`watching.py`, which reads the kernel's events for one directory.

They run inside so that the kernel, and no check of ours, decides what they can reach.
"""
