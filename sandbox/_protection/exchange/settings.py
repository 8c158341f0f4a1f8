"""A repository's configuration, key by key. Listed sections go in without credentials, and tracking comes out."""

import os
import re
from collections.abc import Callable

from ..._git import config
from ..._git.config import Setting
from ..._git.program import GitError
from ..._git.shareable import shareable_settings
from ..._trees.entry import Entry
from .. import inert
from ..look import WAITS, Look
from .base import Base
from .directory import DamagedError, GitDirectory, LockedError
from .holding import Holding
from .host import HostRepository

Changes = dict[str, list[Setting]]

_EXTENSIONS = ("extensions.objectformat", "extensions.worktreeconfig", "extensions.partialclone")
# These need a key or a socket that stays outside, or would have git write an index that depends on other files.
_NOT_INSIDE = re.compile(
    r"(commit|tag|push)\.gpgsign|tag\.forcesignannotated|core\.(fsmonitor|splitindex)|index\.sparse"
)
# git and its helpers write these for themselves. They stay inside, and the person need not hear of them.
_BOOKKEEPING = re.compile(
    r"extensions\..*|core\.(repositoryformatversion|filemode|bare|logallrefupdates|symlinks|ignorecase)"
    r"|lfs\.(repositoryformatversion|.*\.(access|locksverify))|branch\..*\.(vscode|gh)-merge-base"
    r"|remote\..*\.gh-resolved|includeif\.gitdir:\*\*/.*\.path"
)
_FORMAT = "core.repositoryformatversion"
_NAMED_KEYS = 5


def passed_in(settings: list[Setting]) -> list[Setting]:
    """The inner repository keeps its references in files, whatever the host's does."""
    usable = (each for each in settings if each.section != "extensions" or each.key in _EXTENSIONS)
    return shareable_settings([each for each in usable if not _NOT_INSIDE.fullmatch(each.key)])


class SettingsExchange:
    def __init__(
        self,
        host: HostRepository,
        inner: GitDirectory,
        base: Base,
        holding: Holding,
        is_safe_place: Callable[[Setting, str], bool],
    ) -> None:
        self._host, self._inner, self._base, self._holding = host, inner, base, holding
        self._is_safe_place = is_safe_place
        self._last: dict[str, tuple[bytes, bytes]] = {}  # of the files in which nothing is left to do
        self.blocked: str | None = None

    def forget(self) -> None:
        self._last.clear()

    def start_from_the_hosts(self) -> None:
        """For a repository whose configuration the host has just made from the inner one's."""
        settings = passed_in(config.parse_leniently(self._host.read_configuration()))
        self._base.settings["config"] = os.fsdecode(config.render(settings))

    def exchange(self, name: str, look: Look, *, sends: bool, is_still: bool) -> None:
        """`name` is `config`, or a checkout's `config.worktree`. Raises LockedError if it cannot go in yet.

        The person hears of held keys only when the file `is_still`, since git sets up a remote in several steps.
        """
        on_host, inside = self._host.files.read(name) or b"", self._inner.read(name) or b""
        if self._last.get(name) == (on_host, inside):
            return
        self.blocked = None
        try:
            ours = config.by_key(config.parse(inside))
        except ValueError:
            raise DamagedError(f"its {name} is malformed") from None
        base = config.by_key(config.parse_leniently(os.fsencode(self._base.settings.get(name, ""))))
        if _FORMAT in base and _FORMAT not in ours:  # git never removes that, so the other keys were not unset either.
            raise DamagedError(f"its {name} was overwritten")
        persons = config.changes(base, config.by_key(passed_in(config.parse_leniently(on_host))))
        changed = config.changes(base, ours)
        changed = {key: each for key, each in changed.items() if key not in persons and not _BOOKKEEPING.fullmatch(key)}
        # The person may have accepted a key of a kind that is never passed in.
        accepted = config.by_key(config.parse_leniently(on_host))
        changed = {key: each for key, each in changed.items() if each != accepted.get(key)}
        listed = {key: each for key, each in changed.items() if name == "config" and self._is_listed(key, base, ours)}
        if sends and listed:
            self._send(listed)
            on_host = self._host.read_configuration()
        held = {key: each for key, each in changed.items() if key not in listed} if sends else {}
        value = ascii(held)
        if not held:
            self._holding.release(name)
        elif self._holding.was_dropped(name, value):
            persons |= {key: base.get(key, []) for key in held}
        elif is_still:
            self._hold(name, on_host, held, look)
        incoming = {key: each for key, each in persons.items() if each != ours.get(key, [])}
        if incoming:
            with self._inner.locked(name) as file:
                if (self._inner.read(name) or b"") != inside:
                    raise LockedError(name)
                file.write(inside := config.with_values(inside, incoming))
        # What the person has changed since the reading above must not pass for agreed.
        base |= persons | ({} if self.blocked or not sends else listed)
        self._base.settings[name] = os.fsdecode(config.render(each for group in base.values() for each in group))
        if not changed:
            self._last[name] = (on_host, inside)

    def _is_listed(self, key: str, base: Changes, ours: Changes) -> bool:
        """Which branch a branch follows, and where a submodule is. Neither lets git reach a place that is new."""
        settings = ours.get(key, [])
        first = (settings or base[key])[0]
        if not all(inert.is_inert(each, True, self._is_safe_place) for each in settings):
            return False
        if first.kind in ("branch.*.remote", "branch.*.merge"):
            remotes = ours.get(f"branch.{first.subsection}.remote", [])
            return all(each.value == "." or each.value in self._host.remotes for each in remotes)
        if first.kind == "submodule.*.url":  # `git submodule init` copies it from .gitmodules, once.
            return not (settings and key in base)
        if first.kind == "core.worktree":
            return "/modules/" in self._host.files.path
        return first.kind in ("branch.*.rebase", "branch.*.description", "submodule.*.active")

    def _send(self, changes: Changes) -> None:
        present = config.by_key(config.parse_leniently(self._host.read_configuration()))
        try:
            for key, settings in changes.items():
                if key in present and not settings:
                    self._host.git.write("config", "--local", "--unset-all", "--", key)
                for position, setting in enumerate(settings):
                    how = "--add" if position else "--replace-all"
                    self._host.git.write("config", "--local", how, "--", key, setting.value or "true")
        except GitError as error:
            self.blocked = str(error)

    def _hold(self, name: str, on_host: bytes, held: Changes, look: Look) -> None:
        try:
            proposed = config.with_values(on_host, held)
        except ValueError:  # The person's own file has a mistake, which git will tell them.
            return
        message = WAITS.format(f"the change to {', '.join(list(held)[:_NAMED_KEYS])}")
        self._holding.hold_file(name, Entry.of(0o100644, proposed), ascii(held), message, look, on_host)
