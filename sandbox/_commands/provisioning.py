"""The variables and files that commands find when they start. It blocks."""

import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from .._backends import MECHANISMS, terminfo
from .._backends.environment import (
    command_environment,
    git_files,
    git_system_file,
    git_variables,
    granted_links,
    host_zone,
    hosts_locale,
    users_git_configuration,
)
from .._backends.plan import Boundary, Plan
from .._backends.runtime import host_umask
from .._guardrails.secrets import placeholder, secrets_for_commands
from .._trees.entry import Entry
from .._workspace.paths import ancestors

if TYPE_CHECKING:
    from .._guardrails.authority import Authority

_PROXY_PORT = 38128  # on the sandbox's own loopback
_IDLE_SECONDS = 30  # An agent seldom thinks for longer, so a sandbox gives memory back only after that.


def with_caches(plan: Plan, mechanism: str) -> Plan:
    """The plan for one start, with mounts for the person's caches as they are now."""
    from .._backends.setup.caches import cache_mounts

    mounts = cache_mounts(plan, in_container=MECHANISMS[mechanism].container)
    return replace(plan, mounts=sorted([*plan.mounts, *mounts]))


def provision(
    boundary: Boundary,
    plan: Plan,
    secrets: Mapping[str, str],
    authority: "Authority | None",
    notify: Callable[[str], None],
) -> None:
    settings, policy = boundary.settings, plan.policy
    settings.setdefault("directories", [])
    settings["files"], settings["links"] = {}, {}
    variables = git_variables(plan)
    variables |= {name: placeholder(name) for name, secret in policy.secrets.items() if secret.https}
    variables |= secrets_for_commands(policy, secrets)
    settings["waiting_shell"] = policy.waiting_shell and not policy.container.machine
    settings["idle_seconds"] = _IDLE_SECONDS
    if policy.container.bashrc:
        settings["bashrc"] = True
    if (
        plan.in_image and not policy.container.machine
    ):  # the home is the image's, so ours goes before the image's system-wide file
        path = f"{boundary.scratch}/.gitconfig"
        settings["files"][path], settings["environment"][b"GIT_CONFIG_SYSTEM"] = git_system_file(), os.fsencode(path)
    if isinstance(policy.network, tuple):
        from .._guardrails.network_rules import NetworkRules, proxy_environment

        settings["proxy_ports"] = _PROXY_PORT, NetworkRules(policy).by_name()
        variables |= proxy_environment(policy, _PROXY_PORT)
        if plan.membership:  # The other services are reached directly.
            direct = [variables["no_proxy"], *plan.membership.hosts, *set(plan.membership.hosts.values())]
            variables["no_proxy"] = variables["NO_PROXY"] = ",".join(direct)
    if boundary.home:
        variables |= _provision_home(boundary, boundary.home, plan, secrets, notify)
    container = settings.get("container", False)
    environment = command_environment(policy, settings["environment"], variables, container=container)
    if authority or (policy.inherit_settings and boundary.home):
        _add_trust(boundary, plan, authority, environment)
    if boundary.home or container:
        _add_terminal(boundary, plan, environment)
        settings["locale"] = hosts_locale(policy, environment)
    settings["environment"] = environment
    if boundary.home and "TZ" not in policy.env and "TZ" in policy.env_allowlist and (zone := host_zone()):
        settings["zone"] = zone
    if (
        container and not plan.in_image and plan.container_user() == plan.owner
    ):  # another user's files would be closed to the host
        settings["umask"] = host_umask()
    if boundary.found == "running":
        _leave_home_alone(boundary)


def _leave_home_alone(boundary: Boundary) -> None:
    """An earlier owner has set it up, and commands may have changed it since. Only our own folder is written anew."""
    settings = boundary.settings
    ours = f"{boundary.scratch}/.sandbox"
    settings["directories"] = [path for path in settings["directories"] if path.startswith(ours)]
    settings["files"] = {path: content for path, content in settings["files"].items() if path.startswith(ours)}
    settings["links"] = {}


def _provision_home(
    boundary: Boundary, home: str, plan: Plan, secrets: Mapping[str, str], notify: Callable[[str], None]
) -> dict[str, str]:
    """Returns the variables that go with the files."""
    users_git = users_git_configuration(plan)
    files = git_files(plan, users_git)
    variables = {}
    if plan.policy.inherit_settings:
        from .._backends.registries import users_registries

        registries = users_registries(plan.is_trusted_path)
        files |= registries.files
        variables = {name: value for name, value in registries.variables.items() if name not in plan.policy.env}
        for problem in registries.problems:
            notify(problem)
    if store := boundary.pnpm_store:
        files |= store.home_files()
        boundary.settings["links"] |= store.links()
    files |= plan.policy.filesystem.home_files
    entries = {path: Entry.of(stat.S_IFREG | 0o644, os.fsencode(text)) for path, text in files.items()}
    entries |= {path: Entry.of(stat.S_IFLNK, os.fsencode(target)) for path, target in granted_links(plan).items()}
    if plan.policy.ssh_agent:
        from .ssh_setup import home_links

        entries |= {path: Entry.of(stat.S_IFLNK, os.fsencode(target)) for path, target in home_links(boundary).items()}
    entries = {path: each for path, each in entries.items() if entries.keys().isdisjoint(ancestors(path))}
    setup = None
    if not plan.policy.filesystem.setup.is_empty:
        from .._backends.setup.gathering import gather

        setup = gather(plan, home, secrets.values(), users_git.settings, taken=entries.keys())
        entries |= setup.links
    if plan.home:  # by the resolver, since an earlier command may have left links there
        from .._backends import homes

        home_fd = plan.overlay.home_fd if plan.overlay else None
        homes.provision(plan.home, entries, home_fd)
        if setup:
            homes.follow_setup(plan.home, setup, notify, home_fd)
    else:
        if setup:
            entries |= setup.for_empty_home(notify)
        _have_supervisor_write(boundary, home, entries)
    return variables


def _have_supervisor_write(boundary: Boundary, home: str, entries: Mapping[str, Entry]) -> None:
    folders = {folder for path in entries for folder in ancestors(path)}
    boundary.settings["directories"] += [f"{home}/{folder}" for folder in sorted(folders)]
    for path, entry in entries.items():
        if entry.text is None:
            boundary.settings["links"][f"{home}/{path}"] = os.fsdecode(entry.content or b"")
        else:
            boundary.settings["files"][f"{home}/{path}"] = entry.text


def _add_terminal(boundary: Boundary, plan: Plan, environment: dict[bytes, bytes]) -> None:
    name, settings = os.fsdecode(environment.get(b"TERM", b"")), boundary.settings
    if entry := terminfo.missing_entry(name, plan.is_trusted_path, sees_system=not settings.get("container")):
        folder = f"{boundary.scratch}/.sandbox/terminfo"
        settings["directories"] += [f"{boundary.scratch}/.sandbox", folder, f"{folder}/{name[0]}"]
        settings["files"][f"{folder}/{name[0]}/{name}"] = entry
        # An empty item stands for the system's own folders.
        environment[b"TERMINFO_DIRS"] = os.fsencode(folder) + b":" + environment.get(b"TERMINFO_DIRS", b"")


def _add_trust(boundary: Boundary, plan: Plan, authority: "Authority | None", environment: dict[bytes, bytes]) -> None:
    from .._backends import certificates

    if not (authority or certificates.has_named_authorities()):
        return
    trusted = certificates.host_authorities(plan.is_trusted_path) + ([authority.certificate] if authority else [])
    folder, files = f"{boundary.scratch}/.sandbox", boundary.settings["files"]
    boundary.settings["directories"].append(folder)
    files[f"{folder}/authorities.pem"] = b"\n".join(trusted) + b"\n"
    if boundary.settings.get("container"):  # The image may trust authorities that the host does not.
        boundary.settings["appendices"] = {f"{folder}/authorities.pem": list(certificates.SYSTEM_BUNDLES)}
    for name, path in certificates.trust_variables(f"{folder}/authorities.pem").items():
        if authority or name not in plan.policy.env:
            environment[name.encode()] = os.fsencode(path)
    if authority:
        from .._guardrails.authority import java_trust_store

        files[f"{folder}/authorities.p12"] = java_trust_store(trusted)
        option = f"-Djavax.net.ssl.trustStore={folder}/authorities.p12".encode()
        environment[b"JAVA_TOOL_OPTIONS"] = b" ".join(filter(None, (environment.get(b"JAVA_TOOL_OPTIONS"), option)))
