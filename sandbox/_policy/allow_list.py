"""The allow-list of a running sandbox. It starts as the policy's, and can be replaced."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .._base.errors import RequestError
from .denials import parse_entry


class Follower(NamedTuple):
    """Whoever acts on the list."""

    enforce: Callable[[], None]  # It must not wait, so that nothing passes by the old list meanwhile.
    announce: Callable[[], Awaitable[None]]  # What may take time, and decides nothing.


class AllowList:
    """It outlives each supervisor and its proxy. Use it on the sandbox's event loop."""

    def __init__(self, entries: tuple[str, ...]) -> None:
        self._entries = entries
        self._followers: list[Follower] = []

    @property
    def entries(self) -> tuple[str, ...]:
        return self._entries

    async def replace(self, entries: Sequence[str]) -> None:
        """Allow these destinations and no others, and close the connections that they do not allow.

        Unlike a policy's list, this one need not have each secret's hosts. A host that it lacks gets
        no connection, and so no secret. Raises `RequestError`, and then changes nothing.
        """
        self._entries = _checked(entries)
        followers = list(self._followers)
        for follower in followers:
            follower.enforce()
        for follower in followers:
            await follower.announce()

    @contextmanager
    def followed_by(self, follower: Follower) -> Iterator[None]:
        self._followers.append(follower)
        try:
            yield
        finally:
            self._followers.remove(follower)


def _checked(entries: object) -> tuple[str, ...]:
    """The entries in their order, each once."""
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, str) for entry in entries):
        raise RequestError('An allow-list is a list of destinations, such as ["api.example.com"].')
    for entry in entries:
        try:
            parse_entry(entry)
        except ValueError as error:
            raise RequestError(f"{error}.") from None
    return tuple(dict.fromkeys(entries))
