import os
import sys

from mcp import Client, StdioServerParameters

COMMAND = [sys.executable, "-P", "-m", "sandbox", "mcp"]


def connect(*arguments, **options):
    """The SDK's client, on `sandbox mcp` as a subprocess."""
    server = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *map(str, arguments)], env=dict(os.environ))
    return Client(server, read_timeout_seconds=60, **options)
