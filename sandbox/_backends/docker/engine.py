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

from ..._errors import BackendError

_T = TypeVar("_T")
CALL_SECONDS = 60
ENGINE_ERRORS = (docker.errors.DockerException, OSError, urllib3.exceptions.HTTPError)


class Engine(NamedTuple):
    api: docker.APIClient
    info: dict[str, Any]

    @property
    def rootless(self) -> bool:
        return any("rootless" in option for option in self.info.get("SecurityOptions") or ())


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
            "works for this user (DOCKER_HOST, or the current Docker context).",
            code="engine_unavailable",
        ) from None


def connect() -> Engine:
    """The engine that the `docker` command would use. One client serves all sandboxes."""
    key = tuple(os.environ.get(name) for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "HOME"))
    with _connecting, engine_errors("be reached"):
        if key not in _engines:
            api = docker.from_env(timeout=CALL_SECONDS, max_pool_size=16).api
            api.trust_env = False  # looking for proxies and .netrc would cost more than many calls take
            api.headers["Connection"] = "close"  # docker-py pools by URL, so a container's would idle, never used again
            _engines[key] = Engine(api, retried(api.info))
        return _engines[key]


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
