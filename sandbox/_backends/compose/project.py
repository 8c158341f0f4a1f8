"""A Compose file with all that it includes and refers to, each path checked against the policy. It blocks."""

import os
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from ..._base.errors import PolicyError
from ..._base.places import is_within
from ..._base.text import printable, suggestion
from ..._policy.model import SandboxPolicy
from ..building.context import IsHidden
from ..building.recipe import Recipe, read_text
from ..environment import command_environment
from ..plan import crosses_link_in, resolve_user_path
from ..secret_sources import require_unreadable, secret_files
from . import documents, model
from .variables import interpolate, read_assignments

_MAX_SERVICES = 32
_MAX_NETWORKS = 16
_MAX_FILES = 32
_USUAL_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")


@dataclass
class Service:
    name: str
    keys: model.Service
    environment: dict[str, str]
    recipe: Recipe | None
    networks: dict[str, list[str]]  # Its names on each.
    dependencies: dict[str, model.Dependency]
    copied: dict[str, model.Mount] = field(default_factory=dict)  # The task's own files, by the path inside.
    granted: dict[str, model.Mount] = field(default_factory=dict)  # The policy's paths, by the path on the host.


@dataclass
class Project:
    path: str
    main: str = ""
    services: dict[str, Service] = field(default_factory=dict)
    networks: dict[str, model.Network] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # Those that decide what a later sandbox is, present or not.
    unset: set[str] = field(default_factory=set)  # The variables that it refers to, and that have no value.


def read_project(policy: SandboxPolicy, workspace: str | None, is_hidden: IsHidden) -> Project:
    assert policy.container.compose is not None
    path = os.path.abspath(os.path.expanduser(policy.container.compose))
    if os.path.isdir(path):
        candidates = [os.path.join(path, name) for name in _USUAL_NAMES]
        path = next(filter(os.path.lexists, candidates), candidates[0])
    reader = _Reader(policy, path, workspace, is_hidden)
    try:
        reader.add_file(path)
        reader.finish()
    except (ValueError, RecursionError) as error:
        raise PolicyError(printable(f"{reader.current_file}: {error}.")) from None
    return reader.project


class _Reader:
    def __init__(self, policy: SandboxPolicy, path: str, workspace: str | None, is_hidden: IsHidden) -> None:
        self._policy = policy
        self._workspace = workspace
        self._is_hidden = is_hidden
        self.project = Project(path)
        self.current_file = path
        self._included: set[str] = set()
        self._volumes: set[str] = set()

        filesystem = policy.filesystem
        self._writable = [resolve_user_path(each) for each in filesystem.writable]
        self._readable = [resolve_user_path(each) for each in filesystem.readable]
        self._changeable = [*self._writable, *filter(None, [workspace])]
        own_folders = [os.path.dirname(path), *filter(None, [policy.container.context])]
        for folder in own_folders:
            if crosses_link_in(os.path.abspath(os.path.expanduser(folder)), self._changeable):
                raise PolicyError(f"{folder} goes through a link that commands could change. Name the folder itself.")
        self._open_folders = [*map(resolve_user_path, own_folders), *self._readable, *self._writable]
        # Each service's sandbox sees only its own grants, and only one of them knows of secrets.
        for name, file in secret_files(policy).items():
            if os.path.lexists(file):
                require_unreadable(name, file, self._grant_around)

        passed = command_environment(policy, {}, {}, container=False)
        self._variables = {os.fsdecode(name): os.fsdecode(value) for name, value in passed.items()}
        self._variables |= policy.container.variables

    # Paths

    def _grant_around(self, path: str) -> str | None:
        return next((each for each in (*self._writable, *self._readable) if is_within(path, each)), None)

    def _real_path(self, given: str, folder: str, key: str) -> str:
        """The real path of one that the file names, if it may be read."""
        path = os.path.abspath(os.path.join(folder, os.path.expanduser(given)))
        real = os.path.realpath(path)
        if not any(is_within(real, each) for each in self._open_folders):
            raise ValueError(
                f"{key}: {given} is a path of the host outside the task's folder. Grant it in filesystem.readable or "
                "filesystem.writable, or name a folder that holds it in container.context"
            )
        if crosses_link_in(path, self._changeable):
            raise ValueError(f"{key}: {given} goes through a link that commands could change. Name its target")
        if self._is_hidden(real, os.path.isdir(real)):
            raise ValueError(f"{key}: the policy hides {given}. Take it out of the one or the other")
        return real

    def _read(self, given: str, folder: str, key: str) -> str:
        real = self._real_path(given, folder, key)
        self.project.files.append(real)
        return read_text(real, next(each for each in self._open_folders if is_within(os.path.dirname(real), each)))

    def _assignments(self, file: model.EnvFile, folder: str, key: str, variables: dict[str, str]) -> dict[str, str]:
        path = os.path.join(folder, file.path)
        is_usable = os.path.lexists(path) and not self._is_hidden(os.path.realpath(path), False)
        if not file.required and not is_usable:
            self.project.files.append(os.path.abspath(path))
            return {}
        text = self._read(file.path, folder, key)
        try:
            return read_assignments(text, variables, self.project.unset)
        except ValueError as error:
            raise ValueError(f"{file.path}: {error}") from None

    # Files

    def add_file(self, path: str) -> None:
        if path in self._included:
            return
        self._included.add(path)
        if len(self._included) > _MAX_FILES:
            raise ValueError(f"it includes over {_MAX_FILES} files. Include fewer")
        self.current_file = path
        folder = os.path.realpath(os.path.dirname(path))
        text = self._read(os.path.basename(path), folder, "the file")
        defaults = self._assignments(model.EnvFile(path=".env", required=False), folder, ".env", self._variables)
        variables = defaults | self._variables
        container = self._policy.container
        has_defaults = container.service_defaults and path == self.project.path
        by_service = {str(container.service): container.service_defaults} if has_defaults else {}
        file = documents.parse(text, lambda value: interpolate(value, variables, self.project.unset), by_service)

        self._volumes |= set(file.volumes)
        self.project.networks |= file.networks
        for name, keys in file.services.items():
            if name in self.project.services:
                raise ValueError(f"services.{name} is in another file too. Keep one")
            if not keys.profiles or name == self._policy.container.service:
                self.project.services[name] = self._service(name, keys, folder, variables)
        for included in [self._real_path(each.path, folder, "include") for each in file.include]:
            self.add_file(included)
        self.current_file = self.project.path

    def _service(self, name: str, keys: model.Service, folder: str, variables: dict[str, str]) -> Service:
        place = f"services.{name}"
        if not keys.image and not keys.build:
            raise ValueError(f"{place} has no image and no build. Add one, or set its variable in container.variables")
        if model.HOST_GATEWAY in keys.extra_hosts.values() and self._policy.network != "open":
            raise ValueError(f'{place}.extra_hosts: host-gateway is the host. Remove it, or set network = "open"')
        environment: dict[str, str] = {}
        for file in keys.env_file:
            environment |= self._assignments(file, folder, f"{place}.env_file", variables)
        environment |= _with_values(keys.environment, variables)

        own_names = list(filter(None, (name, keys.container_name, keys.hostname)))
        attachments = {} if keys.network_mode else keys.networks or {"default": model.Attachment()}
        networks = {network: [*own_names, *each.aliases] for network, each in attachments.items()}
        dependencies = {link.partition(":")[0]: model.Dependency() for link in keys.links} | keys.depends_on

        recipe = self._recipe(keys.build, folder, f"{place}.build", variables) if keys.build else None
        service = Service(name, keys, environment, recipe, networks, dependencies)
        for mount in keys.volumes:
            if mount.type == "bind":
                self._add_bind(service, mount, folder, f"{place}.volumes")
        return service

    def _recipe(self, build: model.Build, folder: str, key: str, variables: dict[str, str]) -> Recipe:
        if "://" in build.context or build.context.startswith("git@"):
            raise ValueError(f"{key}: a context cannot be an address. Fetch it into the task's folder")
        context = self._real_path(build.context, folder, key)
        dockerfile = self.current_file
        if build.dockerfile_inline is None:
            dockerfile = self._real_path(build.dockerfile, context, key)
        recipe = Recipe(dockerfile, context, _with_values(build.args, variables), build.target, build.dockerfile_inline)
        self.project.files += recipe.files
        return recipe

    def _add_bind(self, service: Service, mount: model.Mount, folder: str, key: str) -> None:
        """Only a path that the policy names is mounted. A command could swap one below that for a link."""
        source = self._real_path(mount.source, folder, key)
        is_nested = any(is_within(os.path.dirname(source), each) for each in self._changeable)
        is_granted = source in (*self._writable, *self._readable, self._workspace) and not is_nested
        if not is_granted and self._grant_around(source):
            raise ValueError(f"{key}: only a whole grant can be mounted. Grant {source} itself, and nothing above it")
        if not is_granted:
            service.copied[mount.target] = mount.model_copy(update={"source": source})
        elif source in service.granted:
            raise ValueError(f"{key}: {mount.source} is mounted twice. Keep one")
        else:
            is_read_only = mount.read_only or source not in (*self._writable, self._workspace)
            service.granted[source] = mount.model_copy(update={"source": source, "read_only": is_read_only})

    # The whole

    def finish(self) -> None:
        project = self.project
        project.networks.setdefault("default", model.Network())
        if not project.services:
            raise ValueError("it has no services. Name a Compose file")
        if len(project.services) > _MAX_SERVICES or len(project.networks) > _MAX_NETWORKS:
            raise ValueError(f"it may have {_MAX_SERVICES} services and {_MAX_NETWORKS} networks. Remove some")
        project.main = self._main_service()
        project.services = {project.main: project.services[project.main], **project.services}
        for service in project.services.values():
            self._check_references(service)
            if service.name != project.main and self._workspace in service.granted:
                # One sandbox guards the workspace, so the others get a copy.
                mount = service.granted.pop(self._workspace)
                service.copied[mount.target] = mount
        try:
            TopologicalSorter({name: each.dependencies for name, each in project.services.items()}).prepare()
        except CycleError as error:
            raise ValueError(f"depends_on goes in a circle: {', '.join(error.args[1])}. Remove one") from None

    def _main_service(self) -> str:
        services = self.project.services
        if wanted := self._policy.container.service:
            if wanted not in services:
                raise ValueError(f"container.service: there is no service {wanted!r}; {suggestion(wanted, services)}")
            return wanted
        marked = [name for name, service in services.items() if service.keys.is_default]
        for name in (*marked, "default", "main"):
            if name in services:
                return name
        if len(services) > 1:
            raise ValueError(f"which service runs commands? Set container.service to one of {', '.join(services)}")
        return next(iter(services))

    def _check_references(self, service: Service) -> None:
        place = f"services.{service.name}"
        for name, dependency in list(service.dependencies.items()):
            if name not in self.project.services:
                if dependency.required:
                    raise ValueError(f"{place}.depends_on: there is no service {name!r}. Add it, with no profile")
                del service.dependencies[name]
        for name in service.networks:
            if name not in self.project.networks:
                raise ValueError(f"{place}.networks: {name!r} is not declared. Add it to the file's own `networks`")
        for mount in service.keys.volumes:
            if mount.type == "volume" and mount.source and mount.source not in self._volumes:
                raise ValueError(f"{place}.volumes: {mount.source!r} is not declared. Add it to the file's `volumes`")


def _with_values(assignments: dict[str, str | None], variables: dict[str, str]) -> dict[str, str]:
    """A name with no value takes that of the variable, and is left out if there is none."""
    values = {name: variables.get(name) if value is None else value for name, value in assignments.items()}
    return {name: value for name, value in values.items() if value is not None}
