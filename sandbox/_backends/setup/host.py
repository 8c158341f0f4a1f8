"""Reads the person's home: which paths and links may be followed there, and how much is taken."""

import glob
import os
import stat
import string
from collections.abc import Iterator
from typing import NamedTuple

from ..._base.places import is_within, state_root
from ..._base.text import printable, unix_lines, utf8_text
from ..._git.disk import Disk
from ..._workspace.patterns import Patterns
from ..plan import Plan

# Every start asks for the status of each file on both sides, so these bound a delay as well as the room taken.
_MAX_ENTRIES = 20_000
_MAX_BYTES = 256 << 20
# One skill with its `node_modules` must not use up the room of all the others.
_MAX_ENTRIES_OF_ONE = 5_000
_MAX_BYTES_OF_ONE = 64 << 20
_MAX_DEPTH = 24
# Anyone on the machine can read these, and Home Manager's and Guix's links end there under other names.
_PACKAGE_STORES = ("/nix/store", "/gnu/store")
_SKILL_FILE = "SKILL.md"  # By the Agent Skills format, this makes a folder a skill.


class Source(NamedTuple):
    path: str  # on the host, with no link in it
    status: os.stat_result


class _TooLargeError(Exception):
    pass


class Host:
    def __init__(self, plan: Plan) -> None:
        filesystem = plan.policy.filesystem
        self._plan = plan
        self._setup = filesystem.setup
        self._omitted = Patterns([*filesystem.hidden_if_untracked, *self._setup.omitted], fold=True)
        self._changeable = [*plan.changeable, str(state_root())]
        self._entries_left = _MAX_ENTRIES
        self._bytes_left = _MAX_BYTES
        self.home = os.path.expanduser("~")
        self.problems: list[str] = []  # The person is told at every start.
        self.remarks: list[str] = []  # These need no mending, so the person is told once.

    def locate(self, path: str) -> str:
        """Where the host has what the sandbox has at this path from the home."""
        for moved in sorted(self._setup.locations, key=len, reverse=True):
            if is_within(path, moved):
                place = _with_variables(self._setup.locations[moved])
                if os.path.isabs(place):
                    return os.path.normpath(place + path.removeprefix(moved))
        return os.path.join(self.home, path)

    def matches(self, pattern: str) -> list[str]:
        """The paths from the home that a glob matches on the host."""
        folder, _, rest = pattern.partition("*")
        if folder == pattern:
            return [pattern]
        folder, _, start = folder.rpartition("/")
        found = glob.glob(f"{start}*{rest}", root_dir=self.locate(folder))
        return sorted(os.path.join(folder, each) for each in found)

    def find(self, path: str) -> Source | None:
        """A path that the policy names. If it is a link, the person made that, so it may lead anywhere of theirs."""
        if self._is_omitted(path):
            return None
        return self._follow(self.locate(path))

    def find_markdown(self, given: str) -> Source | None:
        """A host path that one of the person's files names. Only Markdown passes: nobody keeps a key in that form."""
        if "\0" in given or not self._setup.from_host or not os.path.isfile(given):
            return None
        real = os.path.realpath(given)
        if not real.lower().endswith((".md", ".markdown")) or self._is_omitted(self._from_home(real)):
            self.leave_out(given, "only Markdown files outside private folders come with your instructions")
            return None
        return self._follow(given)

    def text(self, source: Source, limit: int) -> str | None:
        content = Disk().read(source.path, limit)
        if content is None:
            self.complain(source.path, f"it is not a readable file of at most {limit >> 20} MiB")
            return None
        try:
            return unix_lines(utf8_text(content))
        except ValueError as error:
            self.complain(source.path, str(error))
            return None

    def login(self, path: str, limit: int) -> str:
        """The text of a file of credentials, or else nothing. It is read only so that those can be kept out."""
        given = self.locate(path)
        # A command that could write it would choose what is cut out of the person's rules.
        if not os.path.isfile(given) or self._is_changeable(given, os.path.realpath(given)):
            return ""
        return (Disk().read(os.path.realpath(given), limit) or b"").decode(errors="replace")

    def complain(self, path: str, reason: str) -> None:
        self.problems.append(printable(f"{path} does not reach the agent: {reason}. Mend it."))

    def leave_out(self, path: str, reason: str) -> None:
        self.remarks.append(printable(f"{path} stays outside the sandbox: {reason}."))

    def files(self, top: str) -> dict[str, Source]:
        """The regular files at or below a path of `copied`, by their paths from the home."""
        source = self.find(top)
        if source is None:
            return {}
        if is_within(os.path.realpath(self.home), source.path):
            self.leave_out(self.locate(top), "it leads to all of your home")
            return {}
        is_folder = stat.S_ISDIR(source.status.st_mode)
        parts = self._children(top, source, top, [source.path]) if is_folder else [(top, source)]
        found: dict[str, Source] = {}
        for path, part in parts:
            try:
                found |= self._within_bounds(self._walk(path, part, top, [source.path]))
            except _TooLargeError:
                self.leave_out(self.locate(path), "it is too large to copy. Pass it to --readable to show it")
        return found

    def _within_bounds(self, entries: Iterator[tuple[str, Source]]) -> dict[str, Source]:
        files = {}
        size = 0
        for count, (path, source) in enumerate(entries):
            self._entries_left -= 1
            if stat.S_ISREG(source.status.st_mode):
                files[path] = source
                size += source.status.st_size
            if count >= _MAX_ENTRIES_OF_ONE or self._entries_left < 0:
                raise _TooLargeError
            if size > min(_MAX_BYTES_OF_ONE, self._bytes_left):
                raise _TooLargeError
        self._bytes_left -= size
        return files

    def _walk(self, path: str, source: Source, top: str, above: list[str]) -> Iterator[tuple[str, Source]]:
        """`above` are the real folders that led here. This walk follows links, which the usual walker never does."""
        yield path, source
        if not stat.S_ISDIR(source.status.st_mode) or source.path in above:
            return
        if len(above) > _MAX_DEPTH:
            raise _TooLargeError
        above = [*above, source.path]
        for child_path, child in self._children(path, source, top, above):
            yield from self._walk(child_path, child, top, above)

    def _children(self, path: str, folder: Source, top: str, above: list[str]) -> Iterator[tuple[str, Source]]:
        for name in Disk().names(folder.path)[:_MAX_ENTRIES]:
            child_path = f"{path}/{name}"
            child = _source(f"{folder.path}/{name}")
            if child and stat.S_ISLNK(child.status.st_mode):
                child = self._follow_inner_link(child.path, child_path, top, above)
            if child is None or child.path in self._changeable:
                continue
            if not self._omitted.verdict(child_path, stat.S_ISDIR(child.status.st_mode)):
                yield child_path, child

    def _follow_inner_link(self, link: str, path: str, top: str, above: list[str]) -> Source | None:
        """A stranger's skill may bring a link to any file of the person's, so only these kinds are followed."""
        target = self._follow(link)
        if target is None:
            return None
        copied = (os.path.realpath(self.locate(each)) for each in self._setup.copied)
        is_copied_anyway = any(is_within(target.path, folder) for folder in (*above, *copied, *_PACKAGE_STORES))
        # A dotfile manager keeps `skills/x/run.sh` at a path that ends in the same way.
        is_mirrored = target.path.endswith("/" + os.path.basename(top) + path.removeprefix(top))
        is_skill = os.path.isfile(f"{target.path}/{_SKILL_FILE}") and not is_within(self.home, target.path)
        if (is_copied_anyway or is_mirrored or is_skill) and not self._is_omitted(self._from_home(target.path)):
            return target
        if path not in self._setup.copied:
            self.leave_out(link, f"it is a link to {target.path}. If you mean that, add it to filesystem.setup.copied")
        return None

    def _follow(self, given: str) -> Source | None:
        if not self._setup.from_host:
            return None
        source = _source(os.path.realpath(given))
        if source is None:
            return None
        # There a command could choose the content, or swap the file for a link to a key while it is being read.
        if self._is_changeable(given, source.path):
            self.leave_out(given, "it leads through a place that commands can write")
            return None
        return source

    def _is_changeable(self, given: str, real: str) -> bool:
        return any(is_within(real, place) for place in self._changeable) or not self._plan.is_trusted_path(given)

    def _is_omitted(self, path: str) -> bool:
        return self._omitted.covers(path, os.path.isdir(self.locate(path)))

    def _from_home(self, real: str) -> str:
        return real.removeprefix(os.path.realpath(self.home) + "/").lstrip("/")


def _source(path: str) -> Source | None:
    try:
        return Source(path, os.lstat(path))
    except OSError:
        return None


def _with_variables(template: str) -> str:
    """Empty unless all the variables that it names are set."""
    parsed = string.Template(template)
    if parsed.is_valid() and all(os.environ.get(name) for name in parsed.get_identifiers()):
        return parsed.substitute(os.environ)
    return ""
