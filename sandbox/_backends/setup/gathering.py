"""Decides what of the person's set-up the sandbox's home should hold."""

import json
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase, translate
from functools import cached_property
from typing import Any

from ..._base.places import is_within
from ..._git import config
from ..._git.config import Setting
from ..._git.disk import Disk
from ..._policy.sections import SettingsFile
from ..._trees.entry import Entry
from ..._workspace.paths import ancestors
from ..addresses import WITHHELD
from ..plan import Plan
from . import credentials, markdown, rules, settings
from .briefing import briefing
from .caches import shown_caches
from .host import Host, Source
from .instructions import own_instructions
from .known import Known, known_credentials
from .screening import is_reference, screened
from .settings import Key, Picked

FILE = stat.S_IFREG | 0o644
_PROGRAM = stat.S_IFREG | 0o755
# Headers, or the escapes and quotes of a string, may come before the key itself. An example without one is no secret.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:(?!-----).){0,512}?[A-Za-z0-9+/\\]{40}", re.DOTALL
)
_WORKSPACE = "{workspace}"
# git reads this as well as ~/.gitconfig, which is left to commands once `git config --global` has changed it.
_GIT_SETTINGS = ".config/git/config"
_MAX_NOTICES = 8
_SCREENING = "2"  # Raise this when more is taken out of copies, so that those of an earlier release are made again.
_OTHERS_CODE = {"node_modules", "site-packages"}  # What looks like a key in a published package is no secret.


@dataclass
class Gathered:
    """Each table is by the path from the home."""

    plan: Plan
    host: Host
    secrets: list[bytes]
    known: Known = field(default_factory=lambda: Known(()))
    texts: dict[str, bytes] = field(default_factory=dict)
    settings: dict[str, Picked] = field(default_factory=dict)
    copies: dict[str, Source] = field(default_factory=dict)  # These are read only if they have changed.
    cache_files: set[str] = field(default_factory=set)  # Those of `copies` in which a command's changes may stay.
    links: dict[str, Entry] = field(default_factory=dict)
    named: dict[str, list[str]] = field(default_factory=dict)  # For a file of settings, the copies that it names.
    broken: set[str] = field(default_factory=set)  # Files of rules that cannot be parsed, so what passed before stays.

    def governs(self, path: str) -> bool:
        """Whether this policy would bring the path, if the host had it."""
        setup = self.plan.policy.filesystem.setup
        is_copied = any(is_within(path, top) for top in setup.copied)
        return is_copied or any(fnmatchcase(path, pattern) for pattern in (*setup.settings, *setup.all_caches))

    def treatment(self, path: str) -> str:
        """What is taken out of this copy. If that changes, the copy is made again though its source is the same."""
        if self._holds_rules(path):
            return f"{_SCREENING} {self.known.digest} rules"
        return " ".join([_SCREENING, self.known.digest, *map(",".join, self._front_matter_lists(path))])

    def _holds_rules(self, path: str) -> bool:
        folders = self.plan.policy.filesystem.setup.rule_folders
        return bool(folders) and any(is_within(path, top) for top in folders)

    def _front_matter_lists(self, path: str) -> list[tuple[str, ...]]:
        if not path.lower().endswith(".md"):
            return []
        return [keys for pattern, keys in self._front_matter if pattern.match(path)]

    @cached_property
    def _front_matter(self) -> list[tuple[re.Pattern[str], tuple[str, ...]]]:
        """Every start tries these on each Markdown file. They ignore case, as some agents also take `skill.md`."""
        patterns = []
        for place, keys in self.plan.policy.filesystem.setup.front_matter.items():
            pattern = re.compile(f"{re.escape(place)}/|{translate(place)}", re.IGNORECASE)
            patterns.append((pattern, keys))
        return patterns

    def read_copy(self, path: str) -> Entry | None:
        source = self.copies[path]
        if self._holds_rules(path):
            return self._read_rules(path, source)
        content = Disk().read(source.path, source.status.st_size)
        if content is None:
            self.host.leave_out(source.path, "it could not be read")
            return None
        if _PRIVATE_KEY.search(content) or any(secret in content for secret in self.secrets):
            self.host.leave_out(source.path, "it holds a private key or one of the policy's secrets")
            return None
        try:
            content = self._public_content(path, content)
        except ValueError:
            self.host.leave_out(source.path, "a rule at its head may hold a credential, and is not valid YAML")
            return None
        return Entry.of(_PROGRAM if source.status.st_mode & stat.S_IXUSR else FILE, content)

    def _public_content(self, path: str, content: bytes) -> bytes:
        is_markdown = path.lower().endswith(".md")
        is_binary = b"\0" in content and not is_markdown
        if is_binary or path in self.cache_files or not _OTHERS_CODE.isdisjoint(path.split("/")):
            return content
        text = content.decode("latin-1")  # Whatever the encoding is, this keeps each other byte as it is.
        for keys in self._front_matter_lists(path):
            text = markdown.with_listed_keys(text, keys)
        public = markdown.without_credentials(text) if is_markdown else credentials.replaced(text)
        public = self.known.replaced(public)
        if public != text:
            self.tell_of_credential(self.copies[path].path)
        return public.encode("latin-1")

    def tell_of_credential(self, place: str) -> None:
        remedy = "To pass one, refer to a variable there, and declare that in the policy"
        self.host.leave_out(f"What looks like a credential in {place}", f"it is replaced or cut off. {remedy}")

    def _read_rules(self, path: str, source: Source) -> Entry | None:
        if not path.endswith(rules.SUFFIXES):
            self.host.leave_out(source.path, "only .rules and .toml files pass from a folder of rules")
            return None
        text = self.host.text(source, rules.MAX_BYTES)
        if text is None:
            self.broken.add(path)
            return None
        try:
            public = rules.screened_file(path, text)
        except ValueError as error:
            self.host.complain(source.path, str(error))
            self.broken.add(path)
            return None
        if not public.is_whole:
            reason = "it may hold a credential. One that denies or asks is only cut off, and so covers more"
            self.host.leave_out(f"A rule in {source.path}", reason)
        # To leave the file out for a secret, as others are, would lose its deny rules.
        content = self.known.replaced(public.content.decode("latin-1")).encode("latin-1")
        return Entry.of(FILE, self.without_secrets(content))

    def without_secrets(self, content: bytes) -> bytes:
        for secret in self.secrets:
            content = content.replace(secret, WITHHELD.encode())
        return content

    def for_empty_home(self, notify: Callable[[str], None]) -> dict[str, Entry]:
        entries = {path: entry for path in self.copies if (entry := self.read_copy(path))}
        entries |= {path: Entry.of(FILE, text) for path, text in self.texts.items()}
        entries |= {path: Entry.of(FILE, picked.merged(path, b"", ())) for path, picked in self.settings.items()}
        self.tell(notify, already_told=())
        return entries

    def tell(self, notify: Callable[[str], None], already_told: Collection[str]) -> None:
        remarks = (remark for remark in self.host.remarks if remark not in already_told)
        notices = list(dict.fromkeys([*self.host.problems, *remarks]))
        for notice in notices[:_MAX_NOTICES]:
            notify(notice)
        if len(notices) > _MAX_NOTICES:
            notify(f"{len(notices) - _MAX_NOTICES} more parts of your set-up stay outside the sandbox.")


def gather(
    plan: Plan, home: str, secrets: Iterable[str], git_settings: Iterable[Setting], taken: Collection[str]
) -> Gathered:
    """`home` is its path inside. `taken` are the paths there that the policy fills in another way, which wins."""
    setup = plan.policy.filesystem.setup
    host = Host(plan)
    found = Gathered(plan, host, [os.fsencode(secret) for secret in secrets if secret])
    for top in setup.copied:
        found.copies |= host.files(top)
    for path, source in shown_caches(host, plan).items():
        if stat.S_ISREG(source.status.st_mode):
            found.copies[path] = source
            found.cache_files.add(path)
        else:
            found.links[path] = Entry.of(stat.S_IFLNK, os.fsencode(source.path))
    pickers = {}
    for pattern, listed in setup.settings.items():
        for path in host.matches(pattern):
            if path.endswith(settings.SUFFIXES):
                pickers[path] = _Picker(found, home, path, listed)
    # A token in one file may stand bare in another, so all are read before anything is taken.
    found.known = known_credentials(host, plan.policy, [picker.table for picker in pickers.values()])
    for path, picker in pickers.items():
        found.settings[path] = picker.pick()
    for path, instructions in setup.instructions.items():
        own = own_instructions(host, path, instructions)
        public = found.known.replaced(credentials.replaced(own))
        if public != own:
            found.tell_of_credential(f"your instructions for ~/{path}")
        text = public.rstrip() + "\n\n" + briefing(plan)
        found.texts[path] = found.without_secrets(os.fsencode(text.lstrip()))
    if setup.git_keys:
        found.texts[_GIT_SETTINGS] = found.without_secrets(config.render(list(_listed_for_git(found, git_settings))))

    # A file that passes by its keys must not also pass whole, in a copied folder.
    for path in (*found.settings, *found.texts):
        found.copies.pop(path, None)
    folders = tuple(f"{path}/" for path in taken)
    for table in (found.texts, found.settings, found.copies, found.links):
        for path in [path for path in table if path in taken or path.startswith(folders)]:
            del table[path]
    for folder in {folder for path in taken for folder in ancestors(path)}:
        found.links.pop(folder, None)
    return found


def _listed_for_git(found: Gathered, git_settings: Iterable[Setting]) -> Iterator[Setting]:
    setup = found.plan.policy.filesystem.setup
    if not setup.from_host:
        return
    for setting in git_settings:
        if not any(fnmatchcase(setting.kind, key.lower()) for key in setup.git_keys):
            continue
        # With a word missing, an alias would do something else than the person meant.
        if found.known.replaced_within(screened(setting.value)) == setting.value:
            yield setting
        else:
            found.host.leave_out(f"git's setting {setting.key}", "it may hold a credential")


class _Picker:
    """Takes the listed keys from one file of the host."""

    def __init__(self, found: Gathered, home: str, path: str, rules: SettingsFile) -> None:
        self._found = found
        self._host = found.host
        self._home = home
        self._path = path
        self._rules = rules
        self._picked = Picked(rules, {}, [])
        self._withheld: list[str] = []
        self.table = self._read()  # All of the host's file, or None if that is broken.

    def _read(self) -> settings.Table | None:
        source = self._host.find(self._path)
        if source is None:
            return {}
        text = self._host.text(source, settings.MAX_BYTES)
        if text is None:
            return None
        try:
            return settings.parse(self._path, text)
        except ValueError as error:
            self._host.complain(self._host.locate(self._path), str(error))
            return None

    def pick(self) -> Picked:
        broken = Picked(self._rules, {}, [], is_broken=True)
        if self.table is None:
            return broken
        try:
            self._take_keys(self.table)
        except ValueError as error:
            self._host.complain(self._host.locate(self._path), str(error))
            return broken
        except (TypeError, RecursionError):
            self._host.complain(self._host.locate(self._path), "it has a date or a nesting that no setting has")
            return broken
        if self._withheld:
            names = ", ".join(self._withheld[:_MAX_NOTICES])
            reason = "it may be a credential. To pass it, refer to a variable there, and declare that in the policy"
            self._host.leave_out(f"Some of {names} in {self._host.locate(self._path)}", reason)
        return self._picked

    def _take_keys(self, table: settings.Table) -> None:
        for key, unit, value in self._listed(table, self._rules.screened_keys):
            public = screened(value)
            if public != value:
                self._withheld.append(".".join(key))
            self._take(key, unit, self._with_paths_inside(public))
        treatments: list[tuple[Iterable[str], Callable[[Any], object]]] = [
            (self._rules.rule_keys, rules.screened_table),
            (self._rules.deny_keys, rules.widened_list),
            (self._rules.plain_keys, credentials.replaced_within),
        ]
        for patterns, make_public in treatments:
            for key, unit, value in self._listed(table, patterns):
                public = make_public(value)
                if public != value:
                    self._withheld.append(".".join(key))
                self._take(key, unit, public)
        for key, unit, value in self._listed(table, self._rules.file_keys):
            names = value if isinstance(value, list) else [value]
            self._take(key, unit, [self._with_file(name) for name in names if isinstance(name, str)])
        for key, unit, value in self._listed(table, self._rules.reference_keys):
            if is_reference(value):
                self._take(key, unit, value)
            elif not any(settings.matching(self._picked.table, key)):
                self._withheld.append(".".join(key))

    def _listed(self, table: settings.Table, patterns: Iterable[str]) -> Iterator[tuple[Key, Key, Any]]:
        """Each match's key inside, the unit that it belongs to, and its value."""
        plan = self._found.plan
        for pattern in patterns:
            names = pattern.split(".")
            on_host = [(plan.origin or plan.workspace) if name == _WORKSPACE else name for name in names]
            unit_length = names.index("*") + 1 if "*" in names else len(names)
            for matched, value in settings.matching(table, on_host):
                key = list(matched)
                if _WORKSPACE in names:
                    key[names.index(_WORKSPACE)] = plan.inside(plan.workspace)
                yield tuple(key), tuple(key[:unit_length]), value

    def _take(self, key: Key, unit: Key, value: object) -> None:
        public = self._found.known.replaced_within(value)
        if public != value and ".".join(key) not in self._withheld:
            self._withheld.append(".".join(key))
        content = self._found.without_secrets(json.dumps(public).encode())
        settings.put(self._picked.table, key, json.loads(content))
        if unit not in self._picked.units:
            self._picked.units.append(unit)

    def _with_paths_inside(self, value: object) -> object:
        """A command may name a copied script by its whole path on the host."""
        text = json.dumps(value)
        for path in self._found.plan.policy.filesystem.setup.copied:
            text = text.replace(json.dumps(self._host.locate(path))[1:-1], json.dumps(f"{self._home}/{path}")[1:-1])
        return json.loads(text)

    def _with_file(self, name: str) -> object:
        """Has the file copied, and returns its name inside. A relative name means a file of the project."""
        given = os.path.normpath(re.sub("^~(?=/)", lambda _: self._host.home, name))
        if not is_within(given, self._host.home):
            return screened(name)
        source = self._host.find_markdown(given)
        if source is None or source.status.st_size > settings.MAX_BYTES:
            return name
        path = os.path.relpath(given, self._host.home)
        self._found.copies[path] = source
        self._found.named.setdefault(self._path, []).append(path)
        return f"{self._home}/{path}"
