"""Where a sandbox's workspace lies: in the host's directory, in a view of it, or in the image."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .._backends.choice import Choice, choose_here
from .._backends.enforcement import watches_execs, why_execs_are_unseen
from .._backends.plan import DEFAULT_WORKDIR, Keep, Plan
from .._base.errors import PolicyError, file_error
from .._base.places import is_within, writing_state
from .._commands.journal import Journal
from .._commands.protection import Protection
from .._policy.model import SandboxPolicy
from .._protection.imports import frozen_imports
from .._workspace.files import Access
from .._workspace.mounts import Mount
from .._workspace.paths import ancestors
from .._workspace.resolver import Root
from .._workspace.rules import PathRules, unprotected
from .interface import Setup

if TYPE_CHECKING:
    from .._views.view import View


@dataclass(frozen=True)
class Place:
    choice: Choice
    protection: Protection
    plan: Plan  # without protection's mounts
    access: Access | None  # None in the image
    view: "View | None" = None


def with_files_shown(policy: SandboxPolicy, directory: str | None) -> SandboxPolicy:
    """Lift `hidden_if_untracked` from each path of the workspace that the policy grants by name. It blocks."""
    filesystem = policy.filesystem
    if directory is None or not filesystem.hidden_if_untracked:
        return policy
    top = os.path.realpath(directory)
    granted = (os.path.realpath(os.path.expanduser(path)) for path in (*filesystem.readable, *filesystem.writable))
    shown = [os.path.relpath(path, top) for path in granted if is_within(path, top) and path != top]
    if not shown:
        return policy
    exceptions = ("!/" + re.sub(r"([\[*?\\ ])", r"\\\1", path) for path in shown)
    filesystem = filesystem.model_copy(update={"hidden_if_untracked": (*filesystem.hidden_if_untracked, *exceptions)})
    rules = PathRules(filesystem.model_copy(update={"hidden": ()}))
    for path in shown:
        if folder := next((above for above in ancestors(path) if rules.is_hidden(above, True)), None):
            raise PolicyError(f"{path!r} cannot be shown alone, since all of {folder!r} is hidden. Name that instead.")
    return policy.model_copy(update={"filesystem": filesystem})


def to_be_kept(place: Place, keep: Keep) -> Place:
    """A sandbox can outlive its owner only if no rule of its policy needs one."""
    plan, can = place.plan, place.choice.can
    policy = plan.policy
    filesystem = policy.filesystem
    obstacles = {
        "it needs Docker, Podman or Kubernetes": not can.keeps,
        "a private view ends with its owner": place.view is not None,
        "only an owner can guard protected and hidden paths": place.protection.needs_an_owner,
        "only an owner can mask hidden paths": bool(filesystem.hidden or filesystem.hidden_if_untracked),
        "only an owner can judge and record each program that starts": (
            watches_execs(policy) and why_execs_are_unseen(policy, can, plan) is None
        ),
        "the services of a Compose file end with their owner": plan.membership is not None,
        "only an owner can lend ssh keys": bool(policy.ssh_agent),
        "with no directory of the host, it must be a machine": (
            plan.in_image and not (policy.container.writable_root or policy.kubernetes.own_claim)
        ),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise PolicyError(
                f"This sandbox cannot be kept, since {obstacle}. Use the preset `machine` or `hosted`, or leave out "
                "`keep_as`.",
                code="cannot_keep",
            )
    return replace(place, plan=replace(plan, keep=keep))


@contextmanager
def placed(setup: Setup, policy: SandboxPolicy, journal: Journal) -> Iterator[Place]:
    """Entering and leaving it block."""
    try:
        with ExitStack() as held:
            with writing_state():
                place = _place(setup, policy, journal, held)
            if member := setup.membership:
                place = replace(place, plan=replace(place.plan, membership=member, allow_list=member.allow_list))
            yield place
    except OSError as error:
        raise file_error(str(error.filename or "."), error.errno) from None


def _place(setup: Setup, policy: SandboxPolicy, journal: Journal, held: ExitStack) -> Place:
    host = None if setup.directory is None else held.enter_context(closing(Root(setup.directory)))
    if host:
        if host.path == "/":
            raise PolicyError("The workspace cannot be the whole file system. Name a project's directory.")
        held.enter_context(frozen_imports(host.path))
    is_shared = host is not None and policy.filesystem.workspace == "shared"
    if setup.view and (host is None or is_shared):
        raise PolicyError('To go on in a view, name its directory and set filesystem.workspace = "private".')
    choice = choose_here(policy, host.owner[0] if host else None)
    rules = PathRules(policy.filesystem)
    obeyed = [*setup.tool_paths, *_recipe_files(setup)]
    protection = Protection(policy, choice.can, host, rules, journal, obeyed, is_shared=is_shared)
    held.callback(protection.close)
    workdir = policy.container.workdir
    has_home = policy.filesystem.home == "persistent" and choice.can.runs_commands
    home = held.enter_context(_home(setup)) if has_home else None
    if host and is_shared:
        plan = Plan(policy, host.path, host.owner, [], setup.on_progress, None if workdir else host.alias, home)
        host.set_paths(host.path, workdir or host.alias)
        protection.place_workspace(alias=host.alias, view=None)
        return Place(choice, protection, plan, Access(host, rules, read_only=policy.read_only))
    source, path = host, host.path if host else DEFAULT_WORKDIR
    if setup.snapshot:
        from .._views.snapshots import in_use

        source, path = held.enter_context(in_use(setup.snapshot)), setup.snapshot.workspace
    if source is None and choice.can.container:
        if policy.filesystem.home_files:
            raise PolicyError("With no host directory the image's user keeps its home. Put home_files in the image.")
        return Place(choice, protection, Plan(policy, path, (-1, -1), [], setup.on_progress, in_image=True), None)

    from .._views.lifetime import new_view, resumed_view

    can_show = choice.can.mounts and policy.filesystem.confine
    overlays = choice.can.overlays and can_show
    if host and setup.view:
        opening = resumed_view(setup.view, host, policy.filesystem, rules, overlays=overlays, home=home)
    else:
        opening = new_view(
            source,
            policy.filesystem,
            rules,
            journal.notify,
            is_checkout=host is not None,
            overlays=overlays,
            home=home,
            name=setup.name,
        )
    view = held.enter_context(opening)
    view.notify = journal.notify
    protection.place_workspace(alias=None, view=view.folder)
    origin, alias = (host.path, host.alias) if host else (None, None)
    path, alias = (path, alias) if can_show or not choice.can.runs_commands else (view.directory, None)
    view.root.set_paths(path, workdir or alias or origin)
    mount = Mount(path, "read_only" if policy.read_only else "writable", view.directory)
    plan = Plan(policy, path, view.root.owner, [mount], setup.on_progress, None if workdir else alias, origin=origin)
    plan = replace(plan, overlay=view.overlay, home=view.home)
    inner = PathRules(unprotected(policy.filesystem))
    inner.tracked, inner.hidden_aliases = rules.tracked, rules.hidden_aliases
    return Place(choice, protection, plan, Access(view.root, inner, read_only=policy.read_only), view)


def _recipe_files(setup: Setup) -> list[str]:
    """They decide what a later sandbox is, as a policy file does."""
    if setup.membership:
        return setup.membership.obeyed
    if not setup.policy.container.dockerfile:
        return []
    from .._backends.building.recipe import recipe_of

    return recipe_of(setup.policy.container).files


@contextmanager
def _home(setup: Setup) -> Iterator[str]:
    from .._backends.homes import kept_home

    if setup.directory is None:
        raise PolicyError('A persistent home belongs to a host directory. Set filesystem.home = "temporary".')
    with kept_home(os.path.realpath(setup.directory)) as home:
        yield home
