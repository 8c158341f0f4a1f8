"""What a mechanism can do. Each backend declares its own, and nothing outside it asks for a mechanism's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    mechanism: str
    backend: str  # As the policy's `backend` names it.
    module: str = ""  # Below `_backends`, with the functions of `plan.Backend`. Empty if no command runs.
    is_automatic: bool = True  # backend = "auto" may pick it.
    confines: bool = False  # It keeps commands from the host's files, processes and network.
    mounts: bool = False  # It has mounts and a loopback of its own, so it can hide paths and serve an allow-list.
    shadows: bool = False  # It can mount a copy from the state directory over a protected path.
    overlays: bool = False  # It can be started in the namespaces that hold an overlay file system.
    host_paths: bool = True  # It can be granted further paths of the host.
    container: bool = False  # It runs an image.
    container_keys: tuple[str, ...] | None = None  # The keys of [container] that it has, if not all of them.
    scopes: bool = False  # It can apply the policy's limits through a systemd scope.
    limits_processes: bool = False  # It limits the number of processes by itself, for each sandbox.
    limits_disk: bool = False  # Its cluster applies limits.disk, or its `Boundary` has a `disk_usage`.
    adds_capabilities: bool = False  # It can grant the Linux capabilities in `container.capabilities`.
    builds: bool = False  # It can build a Dockerfile, and run the services of a Compose file.
    carries_ssh: bool = False  # Commands can use a Unix socket of the supervisor's, and plain sockets reach the proxy.
    keeps: bool = False  # Its sandboxes can outlive their owner.
    filters: bool = False  # Commands run under our seccomp filter, which can show each exec to the host.

    @property
    def runs_commands(self) -> bool:
        return bool(self.module)

    @property
    def has_engine(self) -> bool:
        """Whether it leaves images to an engine, which limits memory and processor time unasked."""
        return self.container and self.backend != "local"

    @property
    def shares_hosts_view(self) -> bool:
        """Whether commands are confined but have no namespaces: the host's paths exist, and are denied to them."""
        return self.confines and not self.mounts


NO_COMMANDS = Capabilities("none", "none")
