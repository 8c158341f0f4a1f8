"""The connection to the API server, and its failures in our own terms."""

import json
import math
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3

from ..._base.errors import BackendError
from ..._base.text import printable

Object = dict[str, Any]
CALL_SECONDS = 30
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# urllib3 repeats only reading and deleting once a request has been sent.
_RETRIES = urllib3.Retry(
    3, backoff_factor=0.1, status_forcelist=(502, 503, 504), raise_on_status=False, respect_retry_after_header=False
)
_REFUSAL_RETRIES = 8
_MOST_SECONDS_REFUSED = 120  # in all the pauses of one request
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
_REMEDIES = {
    401: "Renew the credentials in the kubeconfig.",
    403: "Apply the manifests of deploy/kubernetes to this namespace, and check its quotas and admission rules.",
    404: "Check kubernetes.namespace.",
    409: "Try again, or start fewer sandboxes at once.",
    429: "The API server is overloaded. Try again later, or start fewer sandboxes at once.",
}


class Cluster:
    """One namespace. The client library finds the credentials; its generated models are slow to load, and unused."""

    def __init__(self, namespace: str | None) -> None:
        try:
            from kubernetes import client, config
        except ImportError:
            raise BackendError("Kubernetes needs an extra: pip install 'workspace-sandbox[kubernetes]'.") from None
        self.settings: Any = client.Configuration()
        file = os.environ.get("KUBECONFIG")
        try:
            if not file and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(self.settings)
                own = _OWN_NAMESPACE.read_text().strip()
            else:
                file = file or "~/.kube/config"
                config.load_kube_config(file, client_configuration=self.settings, persist_config=False)
                own = config.list_kube_config_contexts(file)[1]["context"].get("namespace", "default")
        except Exception as error:  # a malformed file raises whatever its parsing runs into
            raise BackendError(
                f"No Kubernetes cluster is configured ({file or 'service account'}: {printable(str(error))}). "
                "Run in a pod that has a service account, or set KUBECONFIG.",
                code="engine_unavailable",
            ) from None
        self.namespace: str = namespace or own
        self.pods = f"/api/v1/namespaces/{self.namespace}/pods"
        self.settings.connection_pool_maxsize = 32
        self._pool: urllib3.PoolManager = client.ApiClient(self.settings).rest_client.pool_manager

    def credentials(self) -> dict[str, str]:
        """Asked for each time, since tokens expire."""
        return {each["key"]: each["value"] for each in self.settings.auth_settings().values() if each["value"]}

    def call(self, doing: str, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        """A pod that is not there comes back empty."""
        with reaching(doing):
            response = self._request(method, path, query, json=body, timeout=CALL_SECONDS)
            if response.status == 404 and path.startswith(f"{self.pods}/"):
                return {}
            if response.status >= 300:
                raise refusal(doing, response.status, response.data)
            return dict(response.json())

    def follow(self, name: str, seconds: float) -> Iterator[Object]:
        """A pod as it is, and after each change, for `seconds`."""
        deadline, doing = time.monotonic() + seconds, "watch the pod"
        for pause in _pauses():  # a watch that has expired, or that a proxy cuts, ends at once
            yield (pod := self.call(doing, "GET", f"{self.pods}/{name}"))
            if not pod or (left := math.ceil(deadline - time.monotonic())) <= 0:
                return
            query = {
                "watch": "1",
                "fieldSelector": f"metadata.name={name}",
                "resourceVersion": pod["metadata"]["resourceVersion"],
                "timeoutSeconds": str(min(left, CALL_SECONDS)),
            }
            with (
                reaching(doing),
                self._request("GET", self.pods, query, timeout=2 * CALL_SECONDS, preload_content=False) as response,
            ):
                if response.status >= 300:
                    raise refusal(doing, response.status, response.data)
                for event in map(json.loads, response):
                    if event["type"] != "ERROR":
                        yield event["object"]
                    if event["type"] in ("ERROR", "DELETED"):
                        break
            time.sleep(max(0, min(pause, deadline - time.monotonic())))

    def _request(self, method: str, path: str, query: dict[str, str], **options: Any) -> urllib3.BaseHTTPResponse:
        """A request that was turned away has done nothing, so even one that creates something is sent again."""

        def send() -> urllib3.BaseHTTPResponse:
            url = f"{self.settings.host}{path}?{urlencode(query)}"
            return self._pool.request(method, url, headers=self.credentials(), retries=_RETRIES, **options)

        response, waited = send(), 0.0
        for pause in islice(_pauses(), _REFUSAL_RETRIES):
            if response.status != 429 and not _lost_a_race(response):
                break
            pause += _asked_to_wait(response)
            waited += pause
            if waited > _MOST_SECONDS_REFUSED:
                break
            response.drain_conn()
            time.sleep(pause)
            response = send()
        return response


def _asked_to_wait(response: urllib3.BaseHTTPResponse) -> float:
    try:
        return _RETRIES.get_retry_after(response) or 0
    except urllib3.exceptions.InvalidHeader:
        return 0


def _pauses() -> Iterator[float]:
    """Ever longer, and uneven, so that those who collided do not meet again."""
    pause = _FIRST_PAUSE
    while True:
        yield pause * random.uniform(1, 1.5)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _lost_a_race(response: urllib3.BaseHTTPResponse) -> bool:
    """Pods that are made at once compete to update their namespace's quota. The loser's request has done nothing."""
    return response.status == 409 and response.json().get("reason") == "Conflict"


@contextmanager
def reaching(doing: str, *further: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (OSError, ValueError, urllib3.exceptions.HTTPError, *further)
    try:
        yield
    except errors as error:
        raise BackendError(
            f"Kubernetes could not {doing}: the API server does not answer ({getattr(error, 'reason', error)}). "
            "Check that `kubectl get pods` works with the same credentials.",
            code="engine_unavailable",
        ) from None


def refusal(doing: str, status: int, body: bytes) -> BackendError:
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        message = f"HTTP status {status}"
    remedy = "Check container.runtime." if "RuntimeClass" in message else _REMEDIES.get(status, "")
    return BackendError(f"Kubernetes could not {doing}: {printable(message[:1000])}. {remedy}".rstrip())


_clusters: dict[tuple[str | None, ...], Cluster] = {}
_connecting = threading.Lock()


def connect(namespace: str | None = None) -> Cluster:
    """One client serves all sandboxes of a namespace."""
    key = (namespace, os.environ.get("KUBECONFIG"), os.environ.get("HOME"))
    with _connecting:
        if key not in _clusters:
            _clusters[key] = Cluster(namespace)
        return _clusters[key]
