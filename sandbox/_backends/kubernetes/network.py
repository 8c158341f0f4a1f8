"""The proof that a pod's network is closed. A cluster accepts a NetworkPolicy whether or not it enforces any."""

import socket
from contextlib import suppress

import anyio
import tenacity

from ..._base.errors import BackendError, PolicyError
from ..link import Link
from ..tunnel import Tunnel
from .cluster import Cluster, Object

# This is long enough for TCP's second attempt, so that one lost packet does not pass for a firewall.
_CONNECT_SECONDS = 1.5
# Some network plug-ins close a new pod's network a moment late, so they get about five seconds.
_MAX_PROBES = 20
_PAUSE_SECONDS = 0.25


def _refusal(problem: str, remedy: str) -> PolicyError:
    return PolicyError(
        f'{problem}, so nothing was run. {remedy}, or set network = "open".', code="unenforceable_policy"
    )


def _selects(selector: Object, labels: dict[str, str]) -> bool:
    """Whether a label selector matches. An empty one matches every pod."""
    for key, value in selector.get("matchLabels", {}).items():
        if labels.get(key) != value:
            return False
    return all(_expression_matches(expression, labels) for expression in selector.get("matchExpressions", ()))


def _expression_matches(expression: Object, labels: dict[str, str]) -> bool:
    key = expression["key"]
    operator = expression["operator"]
    values = expression.get("values") or ()
    if operator == "In":
        return labels.get(key) in values
    if operator == "NotIn":
        return labels.get(key) not in values
    if operator == "Exists":
        return key in labels
    return key not in labels  # The API server allows only one more operator, DoesNotExist.


def require_deny_all(policies: list[Object], labels: dict[str, str]) -> None:
    """In each direction, some policy must apply to a pod with these labels, and none may allow it anything.

    Policies add up, and one that allows other destinations would not show in a probe of ours.
    """
    selecting = [policy for policy in policies if _selects(policy["spec"].get("podSelector", {}), labels)]
    for policy_type in ("Egress", "Ingress"):
        direction = policy_type.lower()
        applying = [policy for policy in selecting if policy_type in policy["spec"]["policyTypes"]]
        if not applying:
            raise _refusal(
                f"No NetworkPolicy denies sandbox pods their {direction}",
                "Apply deploy/kubernetes/network-policy.yaml",
            )
        for policy in applying:
            if policy["spec"].get(direction):  # Every rule of a NetworkPolicy allows something.
                raise _refusal(
                    f"The NetworkPolicy {policy['metadata']['name']} allows sandbox pods some {direction}",
                    "Narrow its podSelector",
                )


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listening_address(cluster: Cluster, pod: Object) -> str:
    """An address of ours that the pod could reach if no NetworkPolicy forbade it."""
    # If we can listen on the address of the pod's node, we are on that node.
    node_address = str(pod["status"].get("hostIP"))
    with suppress(OSError), socket.create_server((node_address, 0), family=_family(node_address)):
        return node_address

    # Otherwise we must be a pod ourselves, since pods can reach each other.
    pod_address = str(pod["status"].get("podIP"))
    with suppress(OSError), socket.socket(_family(pod_address), socket.SOCK_DGRAM) as route:
        route.connect((pod_address, 9))  # This sends nothing. It only asks which of our addresses faces the pod.
        own_address: str = route.getsockname()[0]
        listing = cluster.call("list pods", "GET", cluster.pods, fieldSelector=f"status.podIP={own_address}")
        if listing["items"]:
            return own_address
    raise _refusal(
        "This program is outside the cluster's network, where a pod's failure to reach it would prove nothing",
        f"Run it in a pod of the namespace {cluster.namespace}",
    )


async def prove_closed(link: Link, address: str) -> None:
    """Have the supervisor connect to a listener of ours on `address`, and refuse the pod if it keeps succeeding."""
    probes = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_result(lambda was_reached: was_reached),
        stop=tenacity.stop_after_attempt(_MAX_PROBES),
        wait=tenacity.wait_fixed(_PAUSE_SECONDS),
        sleep=anyio.sleep,
    )
    try:
        await probes(_pod_reaches_us, link, address)
    except tenacity.RetryError:
        raise _refusal(
            f"This cluster does not enforce NetworkPolicy: a sandbox pod reached our listener on {address}",
            "Install a network plug-in that enforces it, such as Calico or Cilium",
        ) from None
    except OSError as error:
        raise BackendError(
            f"The pod's network could not be checked ({error}). Let this program listen on {address}."
        ) from None


async def _pod_reaches_us(link: Link, address: str) -> bool:
    # Each probe has a new listener, since one whose queue had filled would look like a closed network.
    with socket.create_server((address, 0), family=_family(address)) as listener:
        port = listener.getsockname()[1]
        tunnel = await Tunnel.connect(link, [address], port, _CONNECT_SECONDS)
        if tunnel is not None:
            await tunnel.aclose()
            return True
        # The pod's failure proves something only if the listener works, so we connect to it ourselves.
        with anyio.fail_after(10):
            control = await anyio.connect_tcp(address, port)
            await control.aclose()
        return False
