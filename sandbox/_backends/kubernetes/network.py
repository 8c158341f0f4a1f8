"""The proof that a pod's network is closed. A cluster accepts a NetworkPolicy whether or not it enforces any."""

import socket
from contextlib import suppress

import anyio

from ..._base.errors import BackendError, PolicyError
from ..link import Link, Tunnel
from .cluster import Cluster, Object

_DIAL_SECONDS = 1.5  # long enough for TCP's second attempt, so that one lost packet does not pass for a firewall
_ATTEMPTS, _PAUSE_SECONDS = 20, 0.25  # some network plug-ins close a new pod's network a moment late


def _refusal(problem: str, remedy: str) -> PolicyError:
    return PolicyError(
        f'{problem}, so nothing was run. {remedy}, or set network = "open".', code="unenforceable_policy"
    )


def _selects(selector: Object, labels: dict[str, str]) -> bool:
    def holds(term: Object) -> bool:
        found = labels.get(term["key"]) in term["values"] if term.get("values") else term["key"] in labels
        return found == (term["operator"] in ("In", "Exists"))

    exact: dict[str, str] = selector.get("matchLabels", {})
    return exact.items() <= labels.items() and all(map(holds, selector.get("matchExpressions", ())))


def require_deny_all(policies: list[Object], labels: dict[str, str]) -> None:
    """Policies add up, and one that allows other destinations would not show in a probe of ours."""
    applying = [each for each in policies if _selects(each["spec"].get("podSelector", {}), labels)]
    for direction in ("Egress", "Ingress"):
        governing = [each for each in applying if direction in each["spec"]["policyTypes"]]
        if not governing:
            raise _refusal(
                f"No NetworkPolicy denies sandbox pods their {direction.lower()}",
                "Apply deploy/kubernetes/network-policy.yaml",
            )
        if allowing := [each["metadata"]["name"] for each in governing if each["spec"].get(direction.lower())]:
            raise _refusal(
                f"The NetworkPolicy {allowing[0]} allows sandbox pods some {direction.lower()}",
                "Narrow its podSelector",
            )


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listening_address(cluster: Cluster, pod: Object) -> str:
    """An address of ours that every pod can reach unless something forbids it: a pod's, or that of its own node."""
    node, target = str(pod["status"].get("hostIP")), str(pod["status"].get("podIP"))
    with suppress(OSError), socket.create_server((node, 0), family=_family(node)):
        return node
    with suppress(OSError), socket.socket(_family(target), socket.SOCK_DGRAM) as route:
        route.connect((target, 9))  # sends nothing: it only asks which of our addresses faces the pod
        own: str = route.getsockname()[0]
        if cluster.call("list pods", "GET", cluster.pods, fieldSelector=f"status.podIP={own}")["items"]:
            return own
    raise _refusal(
        "This program is outside the cluster's network, where a pod's failure to reach it would prove nothing",
        f"Run it in a pod of the namespace {cluster.namespace}",
    )


async def prove_closed(link: Link, address: str) -> None:
    for _ in range(_ATTEMPTS):
        try:
            # A new one each time: a listener whose queue had filled would look like a closed network.
            with socket.create_server((address, 0), family=_family(address)) as listener:
                port = listener.getsockname()[1]
                if (tunnel := await Tunnel.connect(link, [address], port, _DIAL_SECONDS)) is None:
                    with anyio.fail_after(10):
                        await (await anyio.connect_tcp(address, port)).aclose()  # the listener was up
                    return
                await tunnel.aclose()
        except OSError as error:
            raise BackendError(
                f"The pod's network could not be checked ({error}). Let this program listen on {address}."
            ) from None
        await anyio.sleep(_PAUSE_SECONDS)
    raise _refusal(
        f"This cluster does not enforce NetworkPolicy: a sandbox pod reached our listener on {address}",
        "Install a network plug-in that enforces it, such as Calico or Cilium",
    )
