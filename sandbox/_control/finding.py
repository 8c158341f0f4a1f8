"""Which sandboxes run, and which of them a person means. Everything here blocks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields

from .._base.errors import RequestError
from .._base.places import is_within
from . import folders, listing
from .folders import Address

_MAX_NAMED = 20


@dataclass(frozen=True)
class RunningSandbox:
    """A sandbox that is open. `started` is a Unix time, and `waiting` has the commands that await approval."""

    id: str
    name: str | None
    backend: str
    workspace: str | None
    command: str
    started: float
    owner_pid: int
    joinable: bool
    waiting: Sequence[str]


def running() -> dict[Address, RunningSandbox]:
    """The oldest first."""
    found = {}
    for address in listing.live_addresses():
        record = listing.read_record(address) or {}
        record |= {"id": address.id, "name": address.name}
        names = [each.name for each in fields(RunningSandbox)]
        if all(name in record for name in names):
            found[address] = RunningSandbox(**{name: record[name] for name in names})
    return dict(sorted(found.items(), key=lambda pair: pair[1].started))


def find(wanted: str | None, workspace: str | os.PathLike[str] = ".") -> tuple[Address, RunningSandbox]:
    """By a name or the start of an id, or else the one whose workspace is nearest above `workspace`."""
    everything = running()
    if wanted is None:
        place = os.path.realpath(workspace)
        matches = _nearest(place, everything)
        asked = f"runs in {place}"
    else:
        matches = folders.matching(wanted, list(everything))
        asked = f"has the name or id {wanted!r:.100}"
    if not matches:
        remedy = "Start one with `sandbox run --name NAME`."
        if everything:
            remedy = f"Pass --id with one of these:{_lines(list(everything.values()))}"
        raise RequestError(f"No sandbox {asked}. {remedy}", code="no_such_sandbox")
    if len(matches) > 1:
        choices = _lines([everything[each] for each in matches])
        raise RequestError(f"More than one sandbox {asked}. Pass --id with one of these:{choices}", code="ambiguous")
    if not everything[matches[0]].joinable:
        raise RequestError(
            f"The program that opened {matches[0].id} lets nobody join it. If that is a server, pass --server.",
            code="not_joinable",
        )
    return matches[0], everything[matches[0]]


def _nearest(place: str, everything: dict[Address, RunningSandbox]) -> list[Address]:
    around = {
        address: each.workspace
        for address, each in everything.items()
        if each.workspace and is_within(place, each.workspace)
    }
    deepest = max(around.values(), key=len, default=None)
    return [address for address, workspace in around.items() if workspace == deepest]


def _lines(sandboxes: list[RunningSandbox]) -> str:
    lines = [f"\n  {each.name or each.id}  {each.workspace or '-'}  {each.command}" for each in sandboxes[:_MAX_NAMED]]
    if len(sandboxes) > _MAX_NAMED:
        lines.append(f"\n  and {len(sandboxes) - _MAX_NAMED} more, which `sandbox ps` lists")
    return "".join(lines)
