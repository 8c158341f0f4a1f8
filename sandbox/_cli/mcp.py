"""`sandbox mcp`."""

import importlib.util
import os
from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Any

import anyio

from .. import PolicyError, RequestError
from .choices import SANDBOX, TOOLS, Choices, opened
from .endings import complain
from .options import run_and_exit, takes
from .output import Output
from .sequences import STYLES
from .terminal import claim_stdout, read_input

_MAX_MESSAGE = 128 << 20


@takes(*SANDBOX, "name", "timeout", *TOOLS)
def mcp(
    chosen: Choices,
) -> None:
    """Serve the tools to an MCP client over stdin and stdout.

    \b
    claude mcp add sandbox -- sandbox mcp --workspace "$PWD"
    """

    async def work() -> int:
        if importlib.util.find_spec("mcp") is None:
            raise PolicyError("This needs the MCP SDK. Install it with: pip install 'workspace-sandbox[mcp]'")
        from mcp.server.stdio import stdio_server

        from .._mcp.server import build_server

        # Not the SDK's own streams: a signal cannot interrupt its reads, and it gives stdout back before tools end.
        wire: Any = _Wire()
        async with opened(chosen.sandbox("sandbox mcp"), chosen) as box:
            server = build_server(lambda context: nullcontext(box))
            with wire.connected:
                async with stdio_server(wire, wire) as (incoming, outgoing):
                    await server.run(incoming, outgoing, server.create_initialization_options())
        if wire.failure:
            raise RequestError(wire.failure)
        return 0

    if os.isatty(0):
        complain("Waiting for an MCP client on stdin. Ctrl-C stops this; --help shows how to set a client up.")
    run_and_exit(work)


class _Wire:
    """Stdin and stdout, taken for the protocol alone."""

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), Output(claim_stdout(), STYLES)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self.connected = anyio.CancelScope()
        self.failure = ""

    async def __aiter__(self) -> AsyncIterator[str]:
        line = bytearray()
        async for data in read_input(self._input):
            *endings, rest = data.split(b"\n")
            for ending in endings:
                if text := (line + ending).decode("utf-8-sig", "replace").strip():
                    yield text
                line.clear()
            line += rest
            if len(line) > _MAX_MESSAGE:
                self.failure = f"The client sent a message of over {_MAX_MESSAGE >> 20} MiB. Send less at a time."
                return

    async def write(self, text: str) -> None:
        try:
            await self._output.write(text.encode())
        except OSError:  # the client has gone
            self.connected.cancel()

    async def flush(self) -> None:
        """Nothing is buffered."""
