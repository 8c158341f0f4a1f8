"""The connection to the engine, and its failures in our own terms."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import docker
import docker.errors
import requests
import tenacity
import urllib3.exceptions

from ..._base.errors import BackendError
from . import address
from .ssh import keep_tunnels_open

_T = TypeVar("_T")
CALL_SECONDS = 60
ANSWER_SECONDS = 10  # an engine that is only busy still answers a ping within this
ENGINE_ERRORS = (docker.errors.DockerException, OSError, urllib3.exceptions.HTTPError)


class Engine(NamedTuple):
    api: docker.APIClient
    hasty: docker.APIClient  # gives up after ANSWER_SECONDS
    info: dict[str, Any]
    podman: bool
    address: str

    def has(self, security_option: str) -> bool:
        """Such as "rootless", "userns" or "selinux"."""
        return any(f"name={security_option}" in option.split(",") for option in self.info.get("SecurityOptions") or ())

    def describe(self) -> str:
        name = f"{'Podman' if self.podman else 'Docker'} {self.info.get('ServerVersion')}"
        traits = [option for option in ("rootless", "userns", "selinux") if self.has(option)]
        return ", ".join([f"{name} at {self.address}", f"cgroup v{self.info.get('CgroupVersion', 1)}", *traits])


_engines: dict[tuple[str | None, ...], Engine] = {}
_connecting = threading.Lock()


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, docker.errors.APIError):
        return error.status_code in (502, 503, 504)
    return isinstance(error, requests.ConnectionError) and "timed out" not in str(error)


def retried(call: Callable[[], _T]) -> _T:
    """Only for calls that are safe to repeat: reading and removing. Never for creating or starting."""
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_passing),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_exponential(multiplier=0.05),
        reraise=True,
    )
    return attempts(call)


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise BackendError(f"Docker could not {doing}: {error.explanation or error}") from None
    except ENGINE_ERRORS as error:
        cause: BaseException = error
        while cause.__context__ is not None:
            cause = cause.__context__
        raise BackendError(
            f"Docker could not {doing}: the engine does not answer ({cause}). Check that `docker info` "
            "works for this user (DOCKER_HOST, or the current Docker context). Podman needs its socket: "
            "`systemctl --user enable --now podman.socket`.",
            code="engine_unavailable",
        ) from None


def connect() -> Engine:
    """One client serves all sandboxes."""
    key = tuple(os.environ.get(name) for name in address.VARIABLES)
    with _connecting, engine_errors("be reached"):
        keep_tunnels_open()
        if key not in _engines:
            arguments = address.client_arguments()
            # The first answer may wait for the service to start.
            version = _client(arguments, CALL_SECONDS, "1.24").version(api_version=False)
            api, hasty = (_client(arguments, wait, version["ApiVersion"]) for wait in (CALL_SECONDS, ANSWER_SECONDS))
            podman = any("Podman" in part["Name"] for part in version.get("Components") or ())
            info = retried(api.info) | (_podmans_limits(api) if podman else {})
            _engines[key] = Engine(api, hasty, info, podman, arguments["base_url"])
        return _engines[key]


def _podmans_limits(api: docker.APIClient) -> dict[str, bool]:
    """In Docker's terms. Its own answer in those denies a processor quota under cgroup v2."""
    answer = retried(lambda: api.get(f"{api.base_url}/v4.0.0/libpod/info", timeout=CALL_SECONDS))
    if not answer.ok:
        return {}
    controllers = answer.json()["host"].get("cgroupControllers") or ()
    return {
        key: name in controllers
        for key, name in (("MemoryLimit", "memory"), ("CpuCfsQuota", "cpu"), ("PidsLimit", "pids"))
    }


def _client(arguments: dict[str, Any], seconds: int, version: str) -> docker.APIClient:
    api = docker.APIClient(**arguments, version=version, timeout=seconds, max_pool_size=16)
    api.trust_env = False  # looking for proxies and .netrc would cost more than many calls take
    api.headers["Connection"] = "close"  # docker-py pools by URL, so a container's would idle, never used again
    return api


def check_answers(engine: Engine) -> None:
    """Tells a frozen engine from a busy one, before a call that would wait for long."""
    with engine_errors("be reached"):
        retried(engine.hasty.ping)


def remove_container(api: docker.APIClient, container: str) -> None:
    """Returns once it has gone."""
    try:
        try:
            retried(lambda: api.remove_container(container, force=True, v=True))
        except docker.errors.APIError as error:
            if error.status_code != 409:  # it is removing itself already
                raise
            api.wait(container, timeout=CALL_SECONDS, condition="removed")
    except docker.errors.NotFound:
        pass
