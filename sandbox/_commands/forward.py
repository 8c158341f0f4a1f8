"""A port on the host's loopback that leads to a server inside the sandbox."""

import os
import sys
from contextlib import suppress
from typing import Protocol

import anyio
import anyio.abc

from .._backends.tunnel import Tunnel
from .._base.errors import RequestError, SandboxError
from .._supervisor import frames
from .journal import log
from .lifecycle import Lifecycle
from .socket_owners import owner_of

_CONNECT_SECONDS = 120  # for a server whose queue is full, about as long as Linux itself tries
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Dialler(Protocol):
    async def dial(self, port: int) -> anyio.abc.ByteStream: ...


class Forward:
    """From `Sandbox.forward`. It serves only this user and root, and lasts until it or the sandbox is closed."""

    host = "127.0.0.1"

    def __init__(self, listener: anyio.abc.SocketListener, inner_port: int, enclosure: Dialler) -> None:
        self._listener, self._inner_port, self._lifecycle = listener, inner_port, enclosure
        self.port: int = listener.extra(anyio.abc.SocketAttribute.local_port)
        self._scope = anyio.CancelScope()
        self._closed = anyio.Event()
        self._has_refused = False

    @property
    def url(self) -> str:
        """The server's address on the host, for HTTP."""
        return f"http://{self.host}:{self.port}"

    async def close(self) -> None:
        """Stop listening, and end the open connections."""
        self._scope.cancel()
        await self._closed.wait()

    async def _serve(self) -> None:
        slots = anyio.Semaphore(frames.MAX_CONNECTIONS // 2)
        try:
            with self._scope:
                async with self._listener, anyio.create_task_group() as connections:
                    while True:
                        await slots.acquire()
                        try:
                            connections.start_soon(self._carry, await self._listener.accept(), slots)
                        except OSError:  # out of descriptors, say
                            slots.release()
                            await anyio.sleep(0.1)
        finally:
            self._closed.set()

    async def _admits(self, client: anyio.abc.SocketStream) -> bool:
        """Every user of the machine shares its loopback, and the server inside may hand out the workspace."""
        address, port = client.extra(anyio.abc.SocketAttribute.raw_socket).getpeername()
        user = await anyio.to_thread.run_sync(owner_of, (address, port), (self.host, self.port))
        if user in (os.geteuid(), 0):
            return True
        if user is not None and not self._has_refused:
            self._has_refused = True
            log.warning("Port %d refused user %d. It serves only the user who opened the sandbox.", self.port, user)
        return False

    async def _carry(self, client: anyio.abc.SocketStream, slots: anyio.Semaphore) -> None:
        async def copy(source: anyio.abc.ByteStream, sink: anyio.abc.ByteStream) -> None:
            try:
                async for data in source:
                    await sink.send(data)
                await sink.send_eof()
            except _BROKEN:
                both.cancel_scope.cancel()

        try:
            with suppress(SandboxError, OSError):
                async with client:
                    if not await self._admits(client):
                        return
                    tunnel = await self._lifecycle.dial(self._inner_port)
                    async with tunnel, anyio.create_task_group() as both:
                        both.start_soon(copy, client, tunnel)
                        both.start_soon(copy, tunnel, client)
        finally:
            slots.release()


async def connect_inside(lifecycle: Lifecycle, port: int) -> anyio.abc.ByteStream:
    if not (isinstance(port, int) and 0 < port < 65536):
        raise RequestError(f"Cannot connect to port {port!r}. A port is a number from 1 to 65535.")
    link = lifecycle.current_link
    if tunnel := link and await Tunnel.connect(link, ["127.0.0.1", "::1"], port, _CONNECT_SECONDS):
        return tunnel
    raise RequestError(f"Nothing listens on port {port} in the sandbox. Start a server there.", code="port_closed")


async def open_forward(port: int, host_port: int, inside: Dialler, tasks: anyio.abc.TaskGroup) -> Forward:
    if not (isinstance(port, int) and 0 < port < 65536 and 0 <= host_port < 65536):
        raise RequestError(f"Cannot forward port {port!r} to {host_port!r}. A port is a number from 1 to 65535.")
    if sys.platform != "linux":
        raise RequestError("Only on Linux can a forwarded port be kept from other users. Use `connect` instead.")
    try:
        listeners = (await anyio.create_tcp_listener(local_host=Forward.host, local_port=host_port)).listeners
    except OSError as error:
        raise RequestError(
            f"Cannot listen on port {host_port}: {error.strerror}. Leave host_port out.",
            details={"host_port": host_port, "reason": error.strerror},
        ) from None
    assert isinstance(listeners[0], anyio.abc.SocketListener)
    forward = Forward(listeners[0], port, inside)
    tasks.start_soon(forward._serve)
    return forward
