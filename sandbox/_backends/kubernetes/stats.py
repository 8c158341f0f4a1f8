"""The processor and memory use of pods, from the cluster's metrics server."""

import os
from collections.abc import Collection, Iterator

from ..._policy.kubernetes import Kubernetes
from ..consumption import Consumption
from ..keeping import ID_LABEL
from .cluster import Object, connect
from .manifest import NETWORK_LABEL


def measure(names: Collection[str], settings: Kubernetes) -> dict[str, Consumption]:
    cluster = connect(settings.namespace)
    path = f"/apis/metrics.k8s.io/v1beta1/namespaces/{cluster.namespace}/pods"
    listing = cluster.call("read its metrics server", "GET", path, labelSelector=NETWORK_LABEL)
    metrics = {each["metadata"]["name"]: each["containers"] for each in listing["items"]}
    found: dict[str, Consumption] = {}
    for pod in cluster.call("list pods", "GET", cluster.pods, labelSelector=NETWORK_LABEL)["items"]:
        if containers := metrics.get(pod["metadata"]["name"]):
            memory, cores = _total(containers, "memory"), _total(containers, "cpu")
            consumption = Consumption(pod["metadata"]["uid"], int(memory), cores=cores)
            found |= {name: consumption for name in _names_of(pod, settings) if name in names}
    return found


def _total(containers: list[Object], resource: str) -> float:
    from kubernetes.utils import parse_quantity

    return float(sum(parse_quantity(container["usage"][resource]) for container in containers))


def _names_of(pod: Object, settings: Kubernetes) -> Iterator[str]:
    """Its own (a claim of its own has the same), the id that it is kept as, and its directories on the shared claim."""
    yield pod["metadata"]["name"]
    if kept_as := pod["metadata"].get("labels", {}).get(ID_LABEL):
        yield kept_as
    top = os.path.realpath(settings.mount_path)
    for mount in pod["spec"]["containers"][0].get("volumeMounts", ()):
        if "subPath" in mount:
            yield os.path.join(top, mount["subPath"])
