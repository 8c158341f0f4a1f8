"""The connection to the engine, and its failures in our own terms."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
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
_PING_SECONDS = 10  # An engine that is only busy still answers a ping within this time.
ENGINE_ERRORS = (docker.errors.DockerException, OSError, urllib3.exceptions.HTTPError)


class DockerEngine(NamedTuple):
    """A daemon of Docker's or Podman's, and what it said about itself when we first connected."""

    api: docker.APIClient
    ping_api: docker.APIClient  # The same daemon, with a short timeout.
    info: dict[str, Any]  # As `docker info` shows it.
    is_podman: bool
    address: str

    def has(self, security_option: str) -> bool:
        """Whether it has an option such as "rootless", "userns" or "selinux"."""
        if security_option == "rootless" and self.info.get("Rootless") is True:
            return True  # Podman 4 says it only here.
        options = self.info.get("SecurityOptions") or ()
        return any(f"name={security_option}" in option.split(",") for option in options)

    def describe(self) -> str:
        product = "Podman" if self.is_podman else "Docker"
        parts = [
            f"{product} {self.info.get('ServerVersion')} at {self.address}",
            f"cgroup v{self.info.get('CgroupVersion', 1)}",
        ]
        parts += [option for option in ("rootless", "userns", "selinux") if self.has(option)]
        return ", ".join(parts)


# By the values of the environment variables that choose an engine.
_engines: dict[tuple[str | None, ...], DockerEngine] = {}
_engines_lock = threading.Lock()


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, docker.errors.APIError):
        return error.status_code in (502, 503, 504)
    # A call that timed out has already taken as long as a caller should wait.
    return isinstance(error, requests.ConnectionError) and "timed out" not in str(error)


def retried(call: Callable[[], _T]) -> _T:
    """Use this only for calls that are safe to repeat: reading and removing, never creating or starting."""
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_exponential(multiplier=0.05),
        reraise=True,
    )
    return attempts(call)


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    """Turn the client's errors into ours. `doing` completes the sentence "Docker could not ..."."""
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


def connect() -> DockerEngine:
    """The engine that the environment names. One client serves all sandboxes."""
    key = tuple(os.environ.get(name) for name in address.VARIABLES)
    with _engines_lock, engine_errors("be reached"):
        keep_tunnels_open()
        if key not in _engines:
            _engines[key] = _new_connection()
        return _engines[key]


def _new_connection() -> DockerEngine:
    arguments = address.client_arguments()
    # This has the long timeout, since the first request may be what starts the service.
    version = _client(arguments, CALL_SECONDS, "1.24").version(api_version=False)
    api = _client(arguments, CALL_SECONDS, version["ApiVersion"])
    ping_api = _client(arguments, _PING_SECONDS, version["ApiVersion"])

    components = version.get("Components") or ()
    is_podman = any("Podman" in component["Name"] for component in components)
    info = retried(api.info)
    if is_podman:
        info |= _podman_limit_support(api)
    return DockerEngine(api, ping_api, info, is_podman, arguments["base_url"])


def _podman_limit_support(api: docker.APIClient) -> dict[str, bool]:
    """Which limits Podman can enforce, under the keys of `docker info`.

    Its own API is asked, since its Docker API wrongly denies a processor quota under cgroup v2.
    """
    url = f"{api.base_url}/v4.0.0/libpod/info"
    response = retried(lambda: api.get(url, timeout=CALL_SECONDS))
    if not response.ok:
        return {}
    controllers = response.json()["host"].get("cgroupControllers") or ()
    return {
        "MemoryLimit": "memory" in controllers,
        "CpuCfsQuota": "cpu" in controllers,
        "PidsLimit": "pids" in controllers,
    }


def _client(arguments: dict[str, Any], seconds: int, version: str) -> docker.APIClient:
    api = docker.APIClient(**arguments, version=version, timeout=seconds, max_pool_size=16)
    # Looking for proxies and .netrc would take longer than many of the calls do.
    api.trust_env = False
    # docker-py pools connections by URL. One for a container's URL would stay open, never to be used again.
    api.headers["Connection"] = "close"
    return api


def require_answer(engine: DockerEngine) -> None:
    """Fail soon if the engine is frozen. Use it before a call that has a long timeout."""
    with engine_errors("be reached"):
        retried(engine.ping_api.ping)


def remove_container(api: docker.APIClient, container_id: str) -> None:
    """Returns once the container has gone. It is no error if it had gone already."""
    with suppress(docker.errors.NotFound):
        try:
            retried(lambda: api.remove_container(container_id, force=True, v=True))
        except docker.errors.APIError as error:
            if error.status_code != HTTPStatus.CONFLICT:
                raise
            # The engine is already removing it.
            api.wait(container_id, timeout=CALL_SECONDS, condition="removed")
