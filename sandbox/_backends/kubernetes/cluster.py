"""The connection to the API server, and its failures in our own terms."""

import json
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlencode

import tenacity
import urllib3

from ..._base.errors import BackendError
from ..._base.text import printable

Object = dict[str, Any]  # An object of the Kubernetes API, as JSON.
CALL_SECONDS = 30
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# For a request that may have been carried out. Once one has been sent, urllib3 repeats only reading and deleting.
_TRANSPORT_RETRIES = urllib3.Retry(
    3, backoff_factor=0.1, status_forcelist=(502, 503, 504), raise_on_status=False, respect_retry_after_header=False
)
# For a request that the server has turned away.
_MAX_ATTEMPTS = 9
_MAX_TOTAL_WAIT_SECONDS = 120
# The pause doubles from 20 ms to 2 s. Up to half as much again is random, so that clients who collided part ways.
_BACK_OFF = tenacity.wait_exponential(multiplier=0.02, max=2) + tenacity.wait_random_exponential(multiplier=0.01, max=1)
_REMEDIES = {
    401: "Renew the credentials in the kubeconfig.",
    403: "Apply the manifests of deploy/kubernetes to this namespace, and check its quotas and admission rules.",
    404: "Check kubernetes.namespace.",
    409: "Try again, or start fewer sandboxes at once.",
    429: "The API server is overloaded. Try again later, or start fewer sandboxes at once.",
}


class Cluster:
    """A client for one namespace.

    The `kubernetes` library only finds the credentials. Its generated models are slow to load, so we use plain JSON.
    """

    def __init__(self, namespace: str | None) -> None:
        try:
            from kubernetes import client, config
        except ImportError:
            raise BackendError("Kubernetes needs an extra: pip install 'workspace-sandbox[kubernetes]'.") from None
        self.settings: Any = client.Configuration()
        default_namespace = _load_configuration(config, self.settings)
        self.namespace = namespace or default_namespace
        self.pods = f"/api/v1/namespaces/{self.namespace}/pods"
        self.settings.connection_pool_maxsize = 32
        self._pool: urllib3.PoolManager = client.ApiClient(self.settings).rest_client.pool_manager

    def credentials(self) -> dict[str, str]:
        """The headers that authenticate a request. Get them anew for each, since tokens expire."""
        methods = self.settings.auth_settings().values()
        return {method["key"]: method["value"] for method in methods if method["value"]}

    def call(self, doing: str, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        """`doing` completes the sentence "Kubernetes could not ...". A pod that is not there comes back empty."""
        with connection_errors(doing):
            response = self._request(method, path, query, json=body, timeout=CALL_SECONDS)
            if response.status == 404 and path.startswith(f"{self.pods}/"):
                return {}
            if response.status >= 300:
                raise api_error(doing, response.status, response.data)
            return dict(response.json())

    def follow(self, name: str, seconds: float) -> Iterator[Object]:
        """Yields a pod as it is, and after each change, for `seconds`. The last is empty if the pod has gone."""
        deadline = time.monotonic() + seconds

        def sleep_within_deadline(pause: float) -> None:
            left = max(0, deadline - time.monotonic())
            time.sleep(min(pause, left))

        # A watch that has expired, or that a proxy cuts, ends at once. So each is renewed after a longer pause.
        renewals = tenacity.Retrying(retry=tenacity.retry_always, wait=_BACK_OFF, sleep=sleep_within_deadline)
        for renewal in renewals:
            pod = self.call("watch the pod", "GET", f"{self.pods}/{name}")
            yield pod
            seconds_left = math.ceil(deadline - time.monotonic())
            if not pod or seconds_left <= 0:
                return
            yield from self._watch(name, pod["metadata"]["resourceVersion"], seconds_left)
            # `with renewal:` would also catch errors, and the closing of this generator, and try again.
            renewal.retry_state.set_result(None)

    def _watch(self, name: str, since_version: str, seconds: int) -> Iterator[Object]:
        """Yields the pod after each change, until the server ends this one watch."""
        doing = "watch the pod"
        query = {
            "watch": "1",
            "fieldSelector": f"metadata.name={name}",
            "resourceVersion": since_version,
            "timeoutSeconds": str(min(seconds, CALL_SECONDS)),
        }
        with (
            connection_errors(doing),
            self._request("GET", self.pods, query, timeout=2 * CALL_SECONDS, preload_content=False) as response,
        ):
            if response.status >= 300:
                raise api_error(doing, response.status, response.data)
            for line in response:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                yield event["object"]
                if event["type"] == "DELETED":
                    return

    def _request(self, method: str, path: str, query: dict[str, str], **options: Any) -> urllib3.BaseHTTPResponse:
        """A request that was turned away has done nothing, so even one that creates something is sent again."""
        url = f"{self.settings.host}{path}?{urlencode(query)}"

        def send() -> urllib3.BaseHTTPResponse:
            return self._pool.request(method, url, headers=self.credentials(), retries=_TRANSPORT_RETRIES, **options)

        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_result(_was_turned_away),
            wait=_pause_before_resending,
            stop=_should_give_up,
            before_sleep=lambda state: _last_response(state).drain_conn(),  # This frees the connection.
            sleep=time.sleep,
            retry_error_callback=_last_response,  # The caller reports it, in the server's own words.
        )
        return attempts(send)


def _load_configuration(config: ModuleType, settings: Any) -> str:
    """Fill `settings` from a kubeconfig, or from our pod's service account. Returns the namespace named there."""
    file = os.environ.get("KUBECONFIG")
    try:
        if not file and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            return _OWN_NAMESPACE.read_text().strip()
        file = file or "~/.kube/config"
        config.load_kube_config(file, client_configuration=settings, persist_config=False)
        _, current = config.list_kube_config_contexts(file)
        return str(current["context"].get("namespace", "default"))
    except Exception as error:  # A malformed file raises whatever its parsing runs into.
        raise BackendError(
            f"No Kubernetes cluster is configured ({file or 'service account'}: {printable(str(error))}). "
            "Run in a pod that has a service account, or set KUBECONFIG.",
            code="engine_unavailable",
        ) from None


def _was_turned_away(response: urllib3.BaseHTTPResponse) -> bool:
    if response.status == 429:
        return True
    # Pods that are created at once compete to update their namespace's quota, and the loser gets this.
    return response.status == 409 and response.json().get("reason") == "Conflict"


def _last_response(state: tenacity.RetryCallState) -> urllib3.BaseHTTPResponse:
    assert state.outcome is not None
    response: urllib3.BaseHTTPResponse = state.outcome.result()
    return response


def _pause_before_resending(state: tenacity.RetryCallState) -> float:
    """What the server asks for in Retry-After, and our own pause on top."""
    try:
        retry_after = _TRANSPORT_RETRIES.get_retry_after(_last_response(state)) or 0
    except urllib3.exceptions.InvalidHeader:
        retry_after = 0
    return retry_after + _BACK_OFF(state)


def _should_give_up(state: tenacity.RetryCallState) -> bool:
    """The coming pause counts too, so a Retry-After of an hour fails at once."""
    if state.attempt_number >= _MAX_ATTEMPTS:
        return True
    return state.idle_for + state.upcoming_sleep > _MAX_TOTAL_WAIT_SECONDS


@contextmanager
def connection_errors(doing: str, *further: type[Exception]) -> Iterator[None]:
    """Turn a failure to reach the server, or to parse its answer, into an error of ours."""
    errors: tuple[type[Exception], ...] = (OSError, ValueError, urllib3.exceptions.HTTPError, *further)
    try:
        yield
    except errors as error:
        reason = getattr(error, "reason", error)
        raise BackendError(
            f"Kubernetes could not {doing}: the API server does not answer ({reason}). "
            "Check that `kubectl get pods` works with the same credentials.",
            code="engine_unavailable",
        ) from None


def api_error(doing: str, status: int, body: bytes) -> BackendError:
    """The error for a response that refuses a request."""
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        message = f"HTTP status {status}"
    remedy = _REMEDIES.get(status, "")
    if "RuntimeClass" in message:
        remedy = "Check container.runtime."
    if "violates PodSecurity" in message:
        remedy = (
            "A machine runs as root, so its namespace needs the label pod-security.kubernetes.io/enforce=baseline. "
            "Label it so, name another in kubernetes.namespace, or use a preset other than `machine`."
        )
    return BackendError(f"Kubernetes could not {doing}: {printable(message[:1000])}. {remedy}".rstrip())


_clusters: dict[tuple[str | None, ...], Cluster] = {}
_clusters_lock = threading.Lock()


def connect(namespace: str | None = None) -> Cluster:
    """One client serves all sandboxes of a namespace."""
    key = (namespace, os.environ.get("KUBECONFIG"), os.environ.get("HOME"))
    with _clusters_lock:
        if key not in _clusters:
            _clusters[key] = Cluster(namespace)
        return _clusters[key]
