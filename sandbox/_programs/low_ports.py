"""Opens the ports below 1024 in a sandbox that bwrap has made. Standard input is its network namespace."""

from . import kernel

_NETWORK_NAMESPACE = 0


def main() -> None:
    kernel.join_owner_of(_NETWORK_NAMESPACE)
    kernel.call("setns", _NETWORK_NAMESPACE, kernel.CLONE_NEWNET)
    kernel.open_low_ports()
