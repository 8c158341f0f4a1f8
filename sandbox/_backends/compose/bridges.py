"""Keeps the engine's host from taking packets off a bridge between services. It blocks.

The host has no address there, but Linux takes a packet for any of its addresses on any interface, and broadcasts too.
With `rp_filter` on, an interface that has no address takes none. What it passes between containers is not affected.
"""

from contextlib import suppress
from pathlib import Path

from ..._base.errors import PolicyError

_SETTINGS = Path("/proc/sys/net/ipv4/conf")


def close_to_host(bridge: str) -> bool:
    """Returns False if this machine shows no such bridge, as when the engine is rootless or on another."""
    try:
        if not _filters(bridge):
            with suppress(OSError):  # Only root may.
                (_SETTINGS / bridge / "rp_filter").write_text("1")
        is_closed = _filters(bridge)
    except FileNotFoundError:
        return False
    if not is_closed:
        raise PolicyError(
            "The services of container.compose could send packets to this machine, since rp_filter is off for their "
            "bridge. Run `sudo sysctl net.ipv4.conf.default.rp_filter=2`, which most distributions do at boot.",
            code="unenforceable_policy",
        )
    return True


def _filters(bridge: str) -> bool:
    """The kernel goes by the greater of the two values."""
    values = [int((_SETTINGS / name / "rp_filter").read_text()) for name in (bridge, "all")]
    return max(values) > 0
