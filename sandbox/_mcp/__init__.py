"""A sandbox's tools over the Model Context Protocol.

Each call goes to `Sandbox.call`, and so passes the same pipeline as any other. `server.py` lists the tools, `calls.py`
runs one and relays its progress and questions, and `messages.py` converts the results.
"""
