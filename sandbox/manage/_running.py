"""Seeing and steering the sandboxes that this user runs."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.errors import PolicyError, RequestError
from .._base.places import is_within, shipped
from .._control import client, finding
from .._control.finding import RunningSandbox
from .._control.folders import Address

_ANSWER_SECONDS = 30  # The owner's own hook may be asked, and its audit log may be locked for some seconds.
_STOP_SECONDS = 120  # Closing checks protected paths, and removes a container.


@dataclass(frozen=True)
class Question:
    """A command that the policy's `ask` rules hold until a person answers."""

    number: int
    command: str
    reason: str


def list_running() -> list[RunningSandbox]:
    """Those that use this state directory, on any backend, the oldest first."""
    return list(finding.running().values())


def find_running(id: str | None = None, workspace: str | os.PathLike[str] = ".") -> RunningSandbox:
    """By its name or the start of its id. With None, the one that runs in `workspace` or a folder above it.

    Raises:
        RequestError: There is none, there are several, or it cannot be joined.
    """
    return finding.find(id, workspace)[1]


def _address(sandbox: RunningSandbox | str) -> Address:
    if isinstance(sandbox, RunningSandbox):
        return finding.find(sandbox.id)[0]
    if not isinstance(sandbox, str) or not sandbox:
        raise RequestError("Give a sandbox's name, the start of its id, or what `find_running` returns.")
    return finding.find(sandbox)[0]


def read_logs(sandbox: RunningSandbox | str, *, follow: bool = False) -> Iterator[Mapping[str, Any]]:
    """Its latest records, and with `follow` each later one until it ends. Each has a `time` and an `event`."""
    return client.events(_address(sandbox), "logs", follow=follow)


def allow_hosts(sandbox: RunningSandbox | str, hosts: Sequence[str], *, save: bool = False) -> str | None:
    """Add to its allow-list. With `save`, add to the policy file that it started with too, and return that file's path.

    Raises:
        RequestError: A host is wrong, or the sandbox has no allow-list. Nothing has changed.
        PolicyError: The hosts are allowed, but could not be saved.
    """
    if isinstance(hosts, str):
        raise RequestError("`hosts` is a list.")
    answer = client.ask(_address(sandbox), "allow", _ANSWER_SECONDS, hosts=list(hosts), save=save)
    if not save:
        return None
    from ._saving import add_hosts

    path: str | None = answer["policy_file"]
    try:
        if path is None or is_within(path, os.path.realpath(shipped("policy"))):
            flags = " ".join(f"--allow-host {shlex.quote(host)}" for host in hosts)
            raise PolicyError(
                "It started with no policy file of yours, and a preset is never changed. "
                f"Write one with `sandbox init` and start with --policy FILE, or start with {flags}."
            )
        add_hosts(path, hosts)
    except PolicyError as error:
        raise PolicyError(f"Allowed until the sandbox ends, but not saved. {error}") from None
    return path


def publish_port(sandbox: RunningSandbox | str, port: int, *, host_port: int = 0) -> str:
    """As `Sandbox.forward`, until the sandbox ends. Returns the server's address on the host."""
    return str(client.ask(_address(sandbox), "publish", _ANSWER_SECONDS, port=port, host_port=host_port))


def stop_running(sandbox: RunningSandbox | str) -> None:
    """Returns when it has closed. A private view that holds changes is kept."""
    client.ask(_address(sandbox), "stop", _STOP_SECONDS)


def list_questions(sandbox: RunningSandbox | str) -> list[Question]:
    """Those that wait because a full-screen program has the owner's terminal, the oldest first."""
    return [Question(**each) for each in client.ask(_address(sandbox), "questions", _ANSWER_SECONDS)]


def answer_question(sandbox: RunningSandbox | str, question: Question, *, approved: bool) -> None:
    """Let its command run, or refuse it.

    Raises:
        RequestError: It has been answered, or its time has run out.
    """
    client.ask(_address(sandbox), "answer", _ANSWER_SECONDS, number=question.number, approved=approved)
