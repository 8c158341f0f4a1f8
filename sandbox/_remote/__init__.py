"""The engine of a sandbox on a server.

It behaves as a local one does, and never repeats a request that may have changed something.

Hooks and custom tools run in this process, through the same pipeline. Each other operation is a request (`client.py`),
or a WebSocket where data flows both ways (`processes.py`). `standing.py` keeps what `Sandbox` offers without waiting,
such as its jobs, and `silence.py` tells a slow answer from a server that has frozen.

The server is another party's, so each answer is bounded and validated before it is used.
"""
