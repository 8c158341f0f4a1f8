"""A repository's configuration, compared key by key.

The listed sections go in, without credentials. Of a command's changes, only which branch follows which, and where a
submodule is, come out at once. Many other settings name a program, so the rest work inside and are held.
"""

import os
import re
from collections.abc import Callable

from ..._git import config
from ..._git.config import Setting
from ..._git.program import GitError
from ..._git.shareable import shareable_settings
from ..._trees.entry import Entry
from .. import harmless_settings as inert
from ..check import WAITS, Check
from .base import Base
from .directory import DamagedError, GitDirectory, LockedError
from .held import HeldWork
from .host import HostRepository

ByKey = dict[str, list[Setting]]  # Where this is a set of changes, a key with no settings is removed.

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
_KEYS_IN_A_NOTICE = 5


def _allowed_inside(settings: list[Setting]) -> list[Setting]:
    allowed = []
    for setting in settings:
        # The inner repository keeps its references in files, whatever the host's does.
        if setting.section == "extensions" and setting.key not in _EXTENSIONS:
            continue
        if not _NOT_INSIDE.fullmatch(setting.key):
            allowed.append(setting)
    return shareable_settings(allowed)


def _parse_inner(name: str, content: bytes, base: ByKey) -> ByKey:
    """Raises DamagedError unless git could have left the file like this."""
    try:
        inner = config.by_key(config.parse(content))
    except ValueError:
        raise DamagedError(f"its {name} is malformed") from None
    if _FORMAT in base and _FORMAT not in inner:  # git never removes that, so the other keys were not unset either.
        raise DamagedError(f"its {name} was overwritten")
    return inner


def _changes_by_commands(base: ByKey, inner: ByKey, host: ByKey, by_person: ByKey) -> ByKey:
    """Those that the person must get or hear of."""
    found = {}
    for key, settings in config.changes(base, inner).items():
        if key in by_person or _BOOKKEEPING.fullmatch(key):
            continue
        # The person may have accepted a key of a kind that never goes in, and which the base therefore lacks.
        if settings != host.get(key):
            found[key] = settings
    return found


class SettingsExchange:
    def __init__(
        self,
        host: HostRepository,
        inner: GitDirectory,
        base: Base,
        held: HeldWork,
        is_safe_place: Callable[[Setting, str], bool],
    ) -> None:
        self._host = host
        self._inner = inner
        self._base = base
        self._held = held
        self._is_safe_place = is_safe_place
        self._in_sync: dict[str, tuple[bytes, bytes]] = {}  # both sides' content, where nothing was left to do
        self.blocked: str | None = None  # why git refused the last change

    def forget(self) -> None:
        self._in_sync.clear()

    def take_hosts_as_base(self) -> None:
        """For a repository whose configuration the host has just made from the inner one's."""
        settings = _allowed_inside(config.parse_leniently(self._host.read_configuration()))
        self._base.settings["config"] = os.fsdecode(config.render(settings))

    def exchange(self, name: str, check: Check, *, sends: bool, is_quiet: bool) -> None:
        """`name` is `config`, or a checkout's `config.worktree`. Raises LockedError if it cannot go in yet."""
        host_content = self._host.files.read(name) or b""
        inner_content = self._inner.read(name) or b""
        if self._in_sync.get(name) == (host_content, inner_content):
            return
        self.blocked = None
        base = config.by_key(config.parse_leniently(os.fsencode(self._base.settings.get(name, ""))))
        inner = _parse_inner(name, inner_content, base)
        host_settings = config.parse_leniently(host_content)
        by_person = config.changes(base, config.by_key(_allowed_inside(host_settings)))
        by_commands = _changes_by_commands(base, inner, config.by_key(host_settings), by_person)

        passing: ByKey = {}
        refused: ByKey = {}
        if sends:
            passing, refused = self._check(name, by_commands, base, inner)
        if passing:
            self._send(passing)
            host_content = self._host.read_configuration()
        if not refused:
            self._held.release(name)
        elif self._held.was_dropped(name, ascii(refused)):
            by_person |= {key: base.get(key, []) for key in refused}
        elif is_quiet:  # git sets up a remote in several steps, and the person should hear of it once.
            self._hold(name, host_content, refused, check)

        incoming = {key: settings for key, settings in by_person.items() if settings != inner.get(key, [])}
        if incoming:
            inner_content = self._write_inside(name, inner_content, incoming)
        # The base is not read from the host's file, since what the person has changed meanwhile is not yet agreed.
        base |= by_person
        if not self.blocked:
            base |= passing
        agreed = [setting for settings in base.values() for setting in settings]
        self._base.settings[name] = os.fsdecode(config.render(agreed))
        if not by_commands:
            self._in_sync[name] = (host_content, inner_content)

    def _check(self, name: str, changes: ByKey, base: ByKey, inner: ByKey) -> tuple[ByKey, ByKey]:
        """Returns the changes that may come out, and those that may not."""
        passing = {}
        refused = {}
        for key, settings in changes.items():
            if name == "config" and self._may_come_out(key, base, inner):
                passing[key] = settings
            else:
                refused[key] = settings
        return passing, refused

    def _may_come_out(self, key: str, base: ByKey, inner: ByKey) -> bool:
        """Which branch a branch follows, and where a submodule is. Neither lets git reach a place that is new."""
        settings = inner.get(key, [])
        if not all(inert.is_harmless_setting(setting, True, self._is_safe_place) for setting in settings):
            return False
        first = settings[0] if settings else base[key][0]
        if first.kind in ("branch.*.remote", "branch.*.merge"):
            # A branch's remote can also be a URL, which the person's next push would go to.
            remotes = inner.get(f"branch.{first.subsection}.remote", [])
            return all(remote.value == "." or remote.value in self._host.remotes for remote in remotes)
        if first.kind == "submodule.*.url":  # `git submodule init` copies it from .gitmodules, and never changes it.
            return not settings or key not in base
        if first.kind == "core.worktree":
            return "/modules/" in self._host.files.path
        return first.kind in ("branch.*.rebase", "branch.*.description", "submodule.*.active")

    def _send(self, changes: ByKey) -> None:
        present = config.by_key(config.parse_leniently(self._host.read_configuration()))
        try:
            for key, settings in changes.items():
                if key in present and not settings:
                    self._host.git.write("config", "--local", "--unset-all", "--", key)
                for position, setting in enumerate(settings):
                    action = "--replace-all" if position == 0 else "--add"
                    self._host.git.write("config", "--local", action, "--", key, setting.value or "true")
        except GitError as error:
            self.blocked = str(error)

    def _hold(self, name: str, host_content: bytes, refused: ByKey, check: Check) -> None:
        """What is held is the host's file as it would be with the changes."""
        try:
            proposed = config.with_values(host_content, refused)
        except ValueError:  # The person's own file has a mistake, which git will tell them.
            return
        keys = ", ".join(list(refused)[:_KEYS_IN_A_NOTICE])
        message = WAITS.format(f"the change to {keys}")
        self._held.hold_file(name, Entry.of(0o100644, proposed), ascii(refused), message, check, host_content)

    def _write_inside(self, name: str, before: bytes, changes: ByKey) -> bytes:
        """Returns the new content. Raises LockedError unless the file is still as `before`."""
        with self._inner.locked(name) as file:
            if (self._inner.read(name) or b"") != before:
                raise LockedError(name)
            content = config.with_values(before, changes)
            file.write(content)
        return content
