"""What a mechanism can do. Each backend declares its own, and nothing outside it asks for a mechanism's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    mechanism: str
    backend: str  # as the policy's `backend` names it
    module: str = ""  # below `_backends`, with the functions of `plan.Backend`; empty if no command runs
    is_automatic: bool = True  # backend = "auto" may pick it
    confines: bool = False  # keeps commands from the host's files, processes and network
    mounts: bool = False  # has mounts and a loopback of its own, so it can hide paths and serve an allow-list
    shadows: bool = False  # can mount a directory of the state directory
    overlays: bool = False  # can be started in the namespaces that hold an overlay
    host_paths: bool = True  # can be granted further paths of the host
    container: bool = False  # runs an image, with limits on memory and processor time
    scopes: bool = False  # can apply the limits that a policy names, where the user has a delegated cgroup
    limits_processes: bool = False  # by itself, for each sandbox
    adds_capabilities: bool = False  # container.capabilities

    @property
    def runs_commands(self) -> bool:
        return bool(self.module)

    @property
    def shares_hosts_view(self) -> bool:
        """Commands are confined, but see the host's own directories and network, closed to them."""
        return self.confines and not self.mounts


NO_COMMANDS = Capabilities("none", "none")
