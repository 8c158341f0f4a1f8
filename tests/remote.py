"""A server in a thread of this process, so that a test of the contract gives it its own policy and directory."""

import functools
import os
import socket
import tempfile
import threading
from pathlib import Path
from unittest import mock

import anyio
import uvicorn

from sandbox import Sandbox
from sandbox._server.admin.monitor import Monitor
from sandbox._server.app import create_app
from sandbox._server.fleet import Fleet
from sandbox._server.records import open_records
from sandbox._server.settings import load_settings
from sandbox._server.storage import Storage
from sandbox._server.telemetry import Metrics

_directories = {}  # by the policy's name


class _TheTests(Storage):
    def __init__(self, record, settings):
        super().__init__(record, settings)
        self.directory = _directories[record.policy]

    def make(self):
        pass

    async def remove(self):
        return True


@functools.cache
def _server():
    own = Path(tempfile.mkdtemp(prefix="sandbox-remote-"))
    settings = load_settings(["trusted"], ["tenant_calls=256", "upload=1GiB"], own, None, None, True)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    mock.patch("sandbox._server.hosted.Storage", _TheTests).start()
    with mock.patch.dict(os.environ, SANDBOX_STATE_DIR=str(own / "state")):
        records = (opening := open_records()).__enter__()

    async def serve():
        fleet = Fleet(settings, records, "")
        config = uvicorn.Config(
            create_app(fleet, Metrics(fleet), Monitor(fleet)), lifespan="off", ws="websockets-sansio", log_config=None
        )
        await uvicorn.Server(config).serve([listener])

    threading.Thread(target=anyio.run, args=[serve], daemon=True).start()
    return settings, f"http://127.0.0.1:{listener.getsockname()[1]}", records.tokens.create("tests"), opening


def remote_sandbox(directory, policy):
    settings, url, token, _ = _server()
    name = os.urandom(8).hex()
    settings.policies[name], _directories[name] = policy, directory
    return Sandbox.remote(url, token=token, policy=name)
