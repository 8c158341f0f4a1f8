"""How one service's container joins the networks and volumes of its project."""

from typing import Any

from ..._policy.allow_list import AllowList
from . import model
from .project import Service
from .resources import LABEL, Resources


class ServiceContainer:
    """It is the `Membership` of `plan`, which describes the attributes."""

    def __init__(self, resources: Resources, service: Service, allow_list: AllowList | None) -> None:
        self._resources = resources
        self._service = service
        self._networks = [network for network in service.networks if network in resources.networks]
        self.allow_list = allow_list
        self.obeyed = resources.project.files
        self.targets = {source: mount.target for source, mount in service.granted.items()}
        self.hosts = self._hosts()
        sources = [mount.source for mount in service.copied.values()]
        self.own_files = [resources.files[source] for source in sources if source in resources.files]
        self.has_network = bool(self._networks)
        self._is_closed = False  # It is to reach only its neighbours.
        self._runtime = ""

    def _hosts(self) -> dict[str, str]:
        service = self._service
        hosts = dict(service.keys.extra_hosts)
        for network in self._networks:
            for other in self._resources.project.services.values():
                for name in other.networks.get(network, ()):
                    hosts.setdefault(name, self._resources.address(other, network))
        for link in service.keys.links:
            name, _, alias = link.partition(":")
            if alias and name in hosts:
                hosts.setdefault(alias, hosts[name])
        # A service that is alone on its network still finds itself.
        for names in service.networks.values():
            for name in names:
                hosts.setdefault(name, "127.0.0.1")
        hosts.pop("localhost", None)
        return hosts

    def adjust(self, config: dict[str, Any]) -> None:
        keys = self._service.keys
        host_config = config["HostConfig"]
        config["Labels"][LABEL] = self._resources.id
        if keys.hostname:
            config["Hostname"] = keys.hostname
        if keys.shm_size:
            host_config["ShmSize"] = keys.shm_size
        host_config["ExtraHosts"] = [f"{name}:{address}" for name, address in self.hosts.items()]
        self._add_mounts(host_config)
        self._runtime = host_config["Runtime"]
        self._is_closed = host_config["NetworkMode"] == "none"
        if keys.dns and not self._is_closed:
            host_config["Dns"] = [str(address) for address in keys.dns]
        if self._networks and self._is_closed:
            self._reach_only_neighbours(config)

    def _add_mounts(self, host_config: dict[str, Any]) -> None:
        keys = self._service.keys
        volumes = self._resources.volumes
        mounts = []
        for mount in (*keys.volumes, *keys.tmpfs):
            if mount.type == "volume":
                mounts.append(_volume_mount(volumes.get(mount.source, ""), mount, mount.volume.nocopy))
            elif mount.type == "tmpfs":
                size = f",size={mount.tmpfs.size}" if mount.tmpfs.size else ""
                host_config["Tmpfs"][mount.target] = f"rw,exec,nosuid,nodev,mode={mount.tmpfs.mode}{size}"
        for mount in self._service.copied.values():
            if file := self._resources.files.get(mount.source):  # A volume cannot be a single file.
                mounts.append({"Type": "bind", "Source": file, "Target": mount.target, "ReadOnly": mount.read_only})
            else:
                mounts.append(_volume_mount(volumes[mount.source], mount, starts_empty=True))
        for each in mounts:
            host_config["Tmpfs"].pop(each["Target"], None)
        host_config["Mounts"] += mounts

    def _reach_only_neighbours(self, config: dict[str, Any]) -> None:
        host_config = config["HostConfig"]
        name, _ = self._resources.networks[self._networks[0]]
        address = self._resources.address(self._service, self._networks[0])
        host_config["NetworkMode"] = name
        config["NetworkingConfig"] = {"EndpointsConfig": {name: {"IPAMConfig": {"IPv4Address": address}}}}
        # Docker's own name server would otherwise pass queries on from the host, and data could leave in them.
        host_config["Dns"] = ["127.0.0.1"]
        # The host has a link-local IPv6 address on the bridge. A raw socket could speak to it, as could IPv6 itself.
        host_config["CapAdd"] = [each for each in host_config["CapAdd"] if each != "NET_RAW"]
        host_config["Sysctls"]["net.ipv6.conf.default.disable_ipv6"] = "1"
        if self._resources.engine.is_podman:  # It adds the interfaces before it applies that default.
            for number in range(len(self._networks)):
                host_config["Sysctls"][f"net.ipv6.conf.eth{number}.disable_ipv6"] = "1"

    def complete(self, container_id: str, config: dict[str, Any]) -> None:
        resources = self._resources
        api = resources.engine.api
        for network in self._networks:
            name, _ = resources.networks[network]
            if name != config["HostConfig"]["NetworkMode"]:
                address = resources.address(self._service, network)
                api.connect_container_to_network(container_id, name, ipv4_address=address)

    def confirm(self) -> None:
        """Podman makes a bridge only as its first container starts."""
        if not self._is_closed:
            return
        for network in self._networks:
            self._resources.close_to_host(network, self._runtime)


def _volume_mount(name: str, mount: model.Mount, starts_empty: bool) -> dict[str, Any]:
    """With no name, the volume goes with its container."""
    settings = {"ReadOnly": mount.read_only, "VolumeOptions": {"NoCopy": starts_empty}}
    return {"Type": "volume", "Source": name, "Target": mount.target, **settings}
