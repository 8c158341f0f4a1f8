"""The probe of a closed network, with a stand-in for the supervisor's connection to our own listener."""

from types import SimpleNamespace

import pytest

from sandbox import BackendError, PolicyError
from sandbox._backends.kubernetes import network

pytestmark = pytest.mark.anyio


@pytest.fixture
def pod(monkeypatch):
    """It reaches the listener on its first `open_for` probes."""
    pod = SimpleNamespace(open_for=0, probes=0, closed_tunnels=0, error=None)

    async def close():
        pod.closed_tunnels += 1

    async def connect(link, addresses, port, seconds):
        pod.probes += 1
        if pod.error:
            raise pod.error
        return SimpleNamespace(aclose=close) if pod.probes <= pod.open_for else None

    monkeypatch.setattr(network, "Tunnel", SimpleNamespace(connect=connect))
    monkeypatch.setattr(network, "_PAUSE_SECONDS", 0)
    return pod


@pytest.mark.parametrize("open_for", [0, 3, 19])
async def test_a_network_that_closes_late_is_accepted(pod, open_for):
    pod.open_for = open_for
    await network.prove_closed(None, "127.0.0.1")
    assert (pod.probes, pod.closed_tunnels) == (open_for + 1, open_for)


async def test_a_network_that_stays_open_is_refused(pod):
    pod.open_for = 1000
    with pytest.raises(PolicyError, match="does not enforce NetworkPolicy"):
        await network.prove_closed(None, "127.0.0.1")
    assert pod.probes == 20


async def test_a_probe_that_fails_is_no_proof(pod):
    pod.error = OSError("no descriptors")
    with pytest.raises(BackendError, match="could not be checked"):
        await network.prove_closed(None, "127.0.0.1")
    assert pod.probes == 1
