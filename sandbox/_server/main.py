"""The server's process: listening until a signal, then draining."""

import ipaddress
import os
import resource
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import anyio.to_thread
import uvicorn

from .. import PolicyError
from .._base.concurrency import owned_tasks
from .._base.places import state_directory
from .._state.locks import locked
from .admin.monitor import Monitor
from .app import create_app
from .chores import Chores
from .fleet import Fleet
from .problems import log
from .records import Records, open_records
from .settings import Settings
from .telemetry import Metrics, log_as_json

_SPARE_THREADS = 40
_DESCRIPTORS = 65536


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # it would stop listening at once, and readiness must be seen to fail


def serve(
    settings: Settings, host: str, port: int, first_token: Path | None, database: str | None, advertise: str | None
) -> None:
    shares_no_files = any(policy.kubernetes.own_claim_size for policy in settings.policies.values())
    if database and shares_no_files and settings.key_file is None:
        # A key that one of them made for itself would go with its pod, and the tenants' variables with it.
        raise PolicyError(
            "Replicas that share no volume need one key for the tenants' variables. "
            "Make it with `openssl rand -hex 32`, and give it to each with --key-file."
        )
    with (
        _lock(is_shared=bool(database)),
        open_records(database, settings.key_file) as records,
        _listen(host, port) as listener,
    ):
        address = _advertised(advertise, listener) if database else ""
        log_as_json()
        if first_token:
            records.tokens.create_first(partial(_write_first_token, first_token))
        if all(token.revoked for token in records.tokens.all()):
            log.warning("no token exists, so every request is refused; run `sandbox token create TENANT`")
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
        anyio.run(_run, settings, records, listener, address)


async def _run(settings: Settings, records: Records, listener: socket.socket, address: str) -> None:
    # Each call may hold a thread while its client is slow, and must not keep the others from theirs.
    anyio.to_thread.current_default_thread_limiter().total_tokens = settings.limits.calls + _SPARE_THREADS
    with (
        anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals,
        anyio.open_signal_receiver(signal.SIGHUP) as hangups,
    ):
        async with owned_tasks() as tasks:
            fleet = Fleet(settings, records, address)
            metrics, chores = Metrics(fleet), Chores(fleet)
            monitor = Monitor(fleet)
            app = create_app(fleet, metrics, monitor)
            config = uvicorn.Config(
                app,
                lifespan="off",
                http="h11",  # which bounds a request's headers
                ws="websockets-sansio",
                ws_ping_timeout=None,  # a client that is slow to read a command's output is slow to answer pings
                ws_per_message_deflate=False,
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that they close first
                timeout_graceful_shutdown=2,
            )
            server = _Uvicorn(config)

            async def drain_on_signal() -> None:
                await anext(signals)
                log.info("draining")
                fleet.is_draining, deadline = True, anyio.current_time() + settings.limits.drain
                while metrics.calls and anyio.current_time() < deadline:
                    with anyio.move_on_after(0.05):
                        await anext(signals)
                        break  # a second signal ends the wait
                chores.scope.cancel()
                await app.state.builds.finish()
                await monitor.finish()
                await fleet.close()
                server.should_exit = True

            tasks.start_soon(chores.run)
            tasks.start_soon(monitor.run)
            tasks.start_soon(app.state.builds.run)
            tasks.start_soon(fleet.lease.keep, fleet)
            tasks.start_soon(_reload_at_each, hangups, chores)
            tasks.start_soon(drain_on_signal)
            host, port = listener.getsockname()[:2]
            log.info("listening", extra={"url": f"http://{f'[{host}]' if ':' in host else host}:{port}"})
            async with app.state.mcp.run():
                await server.serve([listener])
    metrics.tracing.close()
    log.info("stopped")


async def _reload_at_each(signals: AsyncIterator[signal.Signals], chores: Chores) -> None:
    async for _ in signals:
        await chores.reload()


def _lock(*, is_shared: bool) -> AbstractContextManager[None]:
    """Replicas may share a state directory. A server with its records there must be alone."""
    directory = state_directory("server")
    taken = PolicyError(f"Another server uses {directory}. Stop it, or set another SANDBOX_STATE_DIR.")
    return locked(directory / "lock", taken, shared=is_shared)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise PolicyError(f"Cannot listen on {host} port {port}: {error.strerror}. Set --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _advertised(given: str | None, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    try:
        if given is None and ipaddress.ip_address(host).is_unspecified:
            host = socket.getaddrinfo(socket.gethostname(), None, listener.family)[0][4][0]
        named = given or host
        parts = urlsplit(f"//[{named}]" if named.count(":") > 1 and "[" not in named else f"//{named}")
        if not parts.hostname or parts.path:
            raise ValueError
        return f"//{parts.netloc}" if parts.port else f"//{parts.netloc}:{port}"
    except (OSError, ValueError):
        raise PolicyError("Set --advertise to the HOST or HOST:PORT at which other replicas reach this one.") from None


def _write_first_token(path: Path, token: str) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "w") as file:
            os.fchmod(file.fileno(), 0o600)
            print(token, file=file)
    except OSError as error:
        raise PolicyError(f"--first-token: cannot write {path}: {error.strerror}. Name another file.") from None
    log.info("wrote a token for the tenant 'default'", extra={"file": str(path)})
