"""Brings a persistent home up to date with what was gathered. All that is in the home is untrusted."""

import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from ..._base.errors import BackendError, FileError
from ..._trees.entry import Entry
from ..._trees.read import load, opened_directory, status_at, unless_absent
from ..._trees.write import remove_entry, write_path
from ..._workspace.operations import remove_tree
from ..._workspace.paths import ancestors, name_of
from ..._workspace.resolver import Root
from .gathering import FILE, Gathered


@dataclass
class Passed:
    """What a start has put in the home, so that the next can tell what has changed and what must go."""

    files: dict[str, list[str]] = field(default_factory=dict)  # the stamps of the source and of the copy
    keys: dict[str, list[list[str]]] = field(default_factory=dict)  # for each file of settings
    remarks: list[str] = field(default_factory=list)
    named: dict[str, list[str]] = field(default_factory=dict)  # for each file of settings, the files that it brought

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        try:
            named = dict(fields.get("named", {}))
            return cls(dict(fields["files"]), dict(fields["keys"]), list(fields["remarks"]), named)
        except (KeyError, TypeError, ValueError):
            return cls()


def follow(root: Root, setup: Gathered, before: Passed, notify: Callable[[str], None]) -> Passed:
    """What commands have added of their own stays. So does another agent's set-up, since presets share the home."""
    files = _follow_copies(root, setup, before, notify)
    for path, text in setup.texts.items():
        entry = Entry.of(FILE, text)
        if path not in before.files:
            _keep_what_was_there(root, path, entry, notify)
        _write(root, path, entry)
        files[path] = []
    keys = _follow_settings(root, setup, before)
    no_longer_wanted = {*before.files, *before.keys} - {*files, *keys}
    named = _named_files(setup, before)
    no_longer_named = {path for paths in before.named.values() for path in paths}
    no_longer_named -= {path for paths in named.values() for path in paths}
    gone = {path for path in no_longer_wanted if setup.governs(path) or path in no_longer_named or path in setup.copies}
    for path in gone:
        _remove(root, path)
    setup.tell(notify, before.remarks)
    return Passed(
        {path: stamps for path, stamps in (before.files | files).items() if path not in gone},
        {path: units for path, units in (before.keys | keys).items() if path not in gone},
        setup.host.remarks,
        named,
    )


def _named_files(setup: Gathered, before: Passed) -> dict[str, list[str]]:
    """Another agent's settings keep their files. So do settings that cannot be parsed, while the host has the files."""
    named = dict(setup.named)
    for owner, paths in before.named.items():
        is_broken = owner in setup.settings and setup.settings[owner].is_broken
        if is_broken or not setup.governs(owner):
            named[owner] = [path for path in paths if os.path.isfile(os.path.join(setup.host.home, path))]
    return named


def _follow_copies(root: Root, setup: Gathered, before: Passed, notify: Callable[[str], None]) -> dict[str, list[str]]:
    present = _stamps(root, setup.copies)
    stamps = {}
    for path, source in setup.copies.items():
        source_stamp = f"{source.status.st_ino} {_stamp(source.status)}"
        if path not in setup.cache_files:
            source_stamp += f" {zlib.crc32(setup.treatment(path).encode())}"
        earlier = before.files.get(path, [])
        is_untouched = earlier == [source_stamp, present.get(path)]
        may_differ = path in setup.cache_files and path in present and earlier[:1] == [source_stamp]
        if is_untouched or may_differ:
            stamps[path] = earlier
        elif entry := setup.read_copy(path):
            if path in present and path not in before.files and path not in setup.cache_files:
                _keep_what_was_there(root, path, entry, notify)
            _write(root, path, entry)
            status = status_at(root, path)
            stamps[path] = [source_stamp, _stamp(status) if status else ""]
        elif earlier and path in setup.broken:
            stamps[path] = earlier
    return stamps


def _keep_what_was_there(root: Root, path: str, coming: Entry, notify: Callable[[str], None]) -> None:
    """A file that no start has put there was written inside, perhaps by the person, and exists nowhere else."""
    present = load(root, path)
    if present is None or not present.is_file or present.digest == coming.digest:
        return
    kept = f"{path}.kept-{os.urandom(3).hex()}"
    with root.locate_listed(path) as location:
        os.rename(location.name, name_of(kept), src_dir_fd=location.parent, dst_dir_fd=location.parent)
    notify(f"The sandbox's home had its own ~/{path}, which now follows yours. That version is in ~/{kept} there.")


def _follow_settings(root: Root, setup: Gathered, before: Passed) -> dict[str, list[list[str]]]:
    keys = {}
    for path, picked in setup.settings.items():
        earlier = [tuple(key) for key in before.keys.get(path, [])]
        present = load(root, path)
        content = (present.text if present else None) or b""
        merged = picked.merged(path, content, earlier)
        if merged != content:
            _write(root, path, Entry.of(stat.S_IFREG | 0o600, merged))
        keys[path] = [list(key) for key in (earlier if picked.is_broken else picked.units)]
    return keys


def _stamp(status: os.stat_result) -> str:
    """No command can put back a change time."""
    return f"{status.st_size} {status.st_ctime_ns}"


def _stamps(root: Root, paths: Iterable[str]) -> dict[str, str]:
    """Of those that exist. Each folder is opened once, which is most of the work."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.rpartition("/")[0]].append(path)
    stamps = {}
    for folder, inside in by_folder.items():
        with unless_absent(), opened_directory(root, folder) as fd:
            for path in inside:
                with suppress(FileNotFoundError):
                    stamps[path] = _stamp(os.stat(path.rpartition("/")[2], dir_fd=fd, follow_symlinks=False))
    return stamps


def _write(root: Root, path: str, entry: Entry) -> None:
    if load(root, path) == entry:
        return
    with suppress(FileError):
        write_path(root, path, entry)
        return
    # A command must not keep a deny rule away by leaving a link or a folder in its place.
    try:
        _clear_way(root, path)
        write_path(root, path, entry)
    except FileError as error:
        remedy = "Make room, or run `sandbox home clear`."
        raise BackendError(f"Your set-up could not be put in the sandbox's home: {error} {remedy}") from None


def _clear_way(root: Root, path: str) -> None:
    for folder in ancestors(path):
        status = status_at(root, folder)
        if status and not stat.S_ISDIR(status.st_mode):
            write_path(root, folder, None)
    if status_at(root, path):
        with root.locate_listed(path) as location:
            remove_tree(location, unlock=True)


def _remove(root: Root, path: str) -> None:
    """The folders above it go too, as far as they are empty."""
    with suppress(FileError):
        write_path(root, path, None)
        for folder in reversed(list(ancestors(path))):
            with root.locate_listed(folder) as location:
                remove_entry(location, is_directory=True)
