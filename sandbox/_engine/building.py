"""Building a sandbox's image as it opens.

It is not left to the backend's start, which is repeated after a crash: a command could then cause a build.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import anyio.to_thread

from .._backends.building.builder import Surroundings, built_image
from .._backends.building.recipe import recipe_of
from .._backends.plan import resolve_user_path
from .._backends.secret_sources import secret_files
from .._base.places import is_within
from .._policy.model import SandboxPolicy
from .._workspace.rules import PathRules
from .placing import Place

_T = TypeVar("_T")


def surroundings_of(
    policy: SandboxPolicy, workspace: str | None, rules: PathRules | None, report: Callable[[str], None]
) -> Surroundings:
    """`workspace` is the host's directory, also if commands get a private view: what is applied ends up there."""
    changeable = [resolve_user_path(path) for path in policy.filesystem.writable]
    secrets = set(secret_files(policy).values())

    def is_hidden(path: str, is_directory: bool) -> bool:
        if path in secrets:
            return True
        if workspace is None or rules is None:
            return False
        is_below = is_within(os.path.dirname(path), workspace)
        return is_below and rules.is_hidden(os.path.relpath(path, workspace), is_directory)

    if workspace and rules and not policy.read_only:
        changeable.append(workspace)
    return Surroundings(policy, report, changeable, is_hidden)


async def in_a_thread(work: Callable[[], _T], surroundings: Surroundings) -> _T:
    """A build can take minutes, so a cancellation tells the thread to give up, and does not wait for it."""
    try:
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
    except BaseException:
        surroundings.abandoned.set()
        raise


async def with_built_image(place: Place) -> Place:
    """The same place, with a plan that names the image of `container.dockerfile`."""
    policy = place.plan.policy
    rules = place.access.rules if place.access else None
    surroundings = surroundings_of(policy, place.plan.origin or place.plan.workspace, rules, place.plan.report)
    image = await in_a_thread(lambda: built_image(recipe_of(policy.container), surroundings), surroundings)
    container = policy.container.model_copy(update={"image": image})
    return replace(place, plan=replace(place.plan, policy=policy.model_copy(update={"container": container})))
