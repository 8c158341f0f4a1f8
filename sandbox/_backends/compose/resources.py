"""The networks and volumes of one opening of a project. It all blocks.

A network is a bridge on which the host has no address and that routes nowhere. With no gateway there is no name
server either, so each container has a fixed address and finds the others in /etc/hosts. `bridges` keeps
the host from listening there.
"""

import os
import random
import stat
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Any

import docker.errors

from ..._base.errors import BackendError, FileError, PolicyError
from ..._workspace.resolver import Root
from ..building import context
from ..docker.engine import CALL_SECONDS, connect, engine_errors, remove_container, retried
from ..docker.images import temporary_container
from ..docker.owners import is_orphan, owner_labels
from . import bridges
from .project import Project, Service

LABEL = "workspace-sandbox.project"
_SUBNET_ATTEMPTS = 20
_FIRST_ADDRESS = 10
_FILL_TARGET = "/.filled"
_FILE_NAME = "file"  # Of a single file, in the volume that holds it.


class Resources:
    def __init__(self, project: Project, is_hidden: context.IsHidden) -> None:
        self.engine = connect()
        self.project = project
        self._is_hidden = is_hidden
        self.id = os.urandom(6).hex()
        self._labels = {**owner_labels(""), LABEL: self.id}
        self.networks: dict[str, tuple[str, str]] = {}  # The engine's name, and the first three numbers of the subnet.
        self.volumes: dict[str, str] = {}  # The engine's name, by the file's or by the host's folder that it copies.
        self.files: dict[str, str] = {}  # Where the engine has the copy of a single file, by the host's path.
        self._bridges: dict[str, str] = {}  # The interface of each network, by the engine's name for that.

    @contextmanager
    def made(self, images: dict[str, str]) -> Iterator[None]:
        """`images` has each service's. Every container that uses the resources must end within the block."""
        with suppress(BackendError):  # Another opening may be removing the same ones.
            prune_resources()
        try:
            with engine_errors("make the services' networks and volumes"):
                self._create_networks()
                for service in self.project.services.values():
                    self._create_volumes(service, images[service.name])
            yield
        finally:
            with suppress(BackendError):  # What is left goes once this process has gone.
                _remove(f"{LABEL}={self.id}", only_orphans=False)

    # Networks

    def _create_networks(self) -> None:
        for name in self.project.networks:
            # A service that is alone on a network has nobody to reach there.
            if sum(name in service.networks for service in self.project.services.values()) > 1:
                own_name = f"sandbox-{self.id}-{len(self.networks)}"
                self.networks[name] = own_name, self._create_on_a_free_subnet(own_name)

    def _create_on_a_free_subnet(self, name: str) -> str:
        """An engine allows fixed addresses only in a subnet that we chose, and it refuses one that is taken."""
        for _ in range(_SUBNET_ATTEMPTS):
            prefix = f"10.{random.randrange(208, 240)}.{random.randrange(256)}"
            try:
                self._create_network(name, f"{prefix}.0/24")
            except docker.errors.APIError as error:
                if not any(word in str(error.explanation) for word in ("overlap", "already used")):
                    raise
            else:
                return prefix
        raise BackendError("No subnet of 10.208.0.0/11 is free for the services. Remove networks that are not in use.")

    def _create_network(self, name: str, subnet: str) -> None:
        api = self.engine.api
        if not self.engine.is_podman:
            ipam = docker.types.IPAMConfig(pool_configs=[docker.types.IPAMPool(subnet)])
            options = {"com.docker.network.bridge.inhibit_ipv4": "true"}
            created = api.create_network(name, "bridge", options, ipam, internal=True, labels=self._labels)
            self._bridges[name] = f"br-{created['Id'][:12]}"
            return
        # Podman's own names are the same on every machine, so we could take another engine's bridge for ours.
        self._bridges[name] = f"br-{os.urandom(6).hex()}"
        # Podman's Docker API always adds a name server, for which the host takes an address on the bridge.
        request: dict[str, Any] = {
            "name": name,
            "network_interface": self._bridges[name],
            "internal": True,
            "dns_enabled": False,
            "subnets": [{"subnet": subnet}],
        }
        url = f"{api.base_url}/v4.0.0/libpod/networks/create"
        response = api.post(url, json={**request, "labels": self._labels}, timeout=CALL_SECONDS)
        if not response.ok:
            raise docker.errors.APIError("", response, response.text)

    def close_to_host(self, network: str, runtime: str) -> None:
        name, _ = self.networks[network]
        bridges.close_to_host(self.engine, self._bridges[name], runtime)

    def address(self, service: Service, network: str) -> str:
        _, prefix = self.networks[network]
        return f"{prefix}.{_FIRST_ADDRESS + list(self.project.services).index(service.name)}"

    # Volumes, and the task's own files

    def _create_volumes(self, service: Service, image: str) -> None:
        for mount in service.keys.volumes:
            if mount.type == "volume" and mount.source and mount.source not in self.volumes:
                self._create_volume(mount.source)
        for mount in service.copied.values():
            if mount.source in self.volumes:
                continue
            directory = self._create_volume(mount.source)
            if os.path.isfile(mount.source):
                self._fill(image, mount.source, _FILE_NAME)
                self.files[mount.source] = f"{directory}/{_FILE_NAME}"
            elif os.path.exists(mount.source):  # Compose makes an empty folder for a missing one.
                self._fill(image, mount.source, ".")

    def _create_volume(self, key: str) -> str:
        """Returns its directory on the engine's machine."""
        name = self.volumes[key] = f"sandbox-{self.id}-{len(self.volumes)}"
        return str(self.engine.api.create_volume(name, labels=self._labels)["Mountpoint"])

    def _fill(self, image: str, source: str, name: str) -> None:
        """Never through a service's own container, where the engine would write into the mounts of the host too."""
        api = self.engine.api
        binds = [f"{self.volumes[source]}:{_FILL_TARGET}"]
        with self._archive(source, name) as archive, temporary_container(api, image, ["/"], binds) as filler:
            api.put_archive(filler, _FILL_TARGET, archive)

    @contextmanager
    def _archive(self, source: str, name: str) -> Iterator[IO[bytes]]:
        """A file or a folder of the host's, under this name."""
        with tempfile.TemporaryFile() as archive:
            try:
                if os.path.realpath(source) != source or not (os.path.isfile(source) or os.path.isdir(source)):
                    raise PolicyError(f"{source} is no plain file or folder, so it cannot be copied to a service.")
                context.pack(self._members(source, name), archive)
            except (OSError, FileError) as error:
                raise PolicyError(f"{source} could not be copied to a service: {error}. Check its mode.") from None
            archive.seek(0)
            yield archive

    def _members(self, source: str, name: str) -> Iterator[context.Member]:
        status = os.lstat(source)
        if stat.S_ISDIR(status.st_mode):
            with closing(Root(source)) as root:
                yield from context.members(root, context.Context(root, "", self._is_hidden).listing([""]), name, None)
            return
        with closing(Root(os.path.dirname(source))) as root:
            for member, file in context.members(root, [(os.path.basename(source), status)], "", None):
                if file:
                    member.name = name
                    yield member, file


def prune_resources() -> list[str]:
    """Remove the networks and volumes whose owner has gone, and return their names."""
    return _remove(LABEL, only_orphans=True)


def _remove(label: str, *, only_orphans: bool) -> list[str]:
    api = connect().api
    filters: dict[str, Any] = {"label": label}

    def chosen(listing: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
        return [each for each in listing or () if not only_orphans or is_orphan(each["Labels"])]

    removed = []
    with engine_errors("remove the services' networks and volumes"):
        # A container that is still on its way out would keep them in use.
        for container in chosen(retried(lambda: api.containers(all=True, filters=filters))):
            remove_container(api, container["Id"])
        for network in chosen(retried(lambda: api.networks(filters=filters))):
            with suppress(docker.errors.NotFound):
                api.remove_network(network["Name"])
                removed.append(f"network {network['Name']}")
        for volume in chosen(retried(lambda: api.volumes(filters=filters))["Volumes"]):
            with suppress(docker.errors.NotFound):
                api.remove_volume(volume["Name"])
                removed.append(f"volume {volume['Name']}")
    return removed
