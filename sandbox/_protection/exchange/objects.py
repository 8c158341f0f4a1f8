"""Moves objects between repositories.

A command can give an object file any name and any content. So its git objects reach the host only as a pack, whose
objects git hashes and checks again, and its LFS files only if we find that their hash is their name.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from ..._git.program import GitError, lines
from ..._trees.read import unless_absent
from ..._trees.watch import Stamp, settled_stamp
from ..._workspace import operations
from ..._workspace.resolver import Root
from .directory import GitDirectory
from .host import HostRepository

_LOOSE_FOLDER = re.compile(r"[0-9a-f]{2}")
_LOOSE = re.compile(r"[0-9a-f]{38}|[0-9a-f]{62}")
_PACK = re.compile(r"\w[\w-]*\.(pack|idx|promisor)")  # `git maintenance` names its own `loose-…`.
_LFS = re.compile(r"[0-9a-f]{64}")
_MAX_FILE_BYTES = 64 << 30  # A sparse file of any size costs a command nothing, and would fill the disk here.
_UNPACK_LIMIT = 100  # As in git, a smaller pack is stored as loose objects.
_MAX_SINGLE_TRIES = 50  # Each takes three gits.
_PRUNE_EVERY = 50  # To prune the quarantine lists every object, which is too slow for each commit.
_MAX_SENDFILE_BYTES = 1 << 30  # The kernel sends under 2 GiB in one call.
# The pack lives only for a moment, so no time is spent on looking for deltas.
_PACK_OPTIONS = ("--revs", "--stdout", "--quiet", "--window=0")
# Old releases of git made these mistakes, so they are in the history of many projects. None of them is a danger.
_TOLERATED = "zeroPaddedFilemode badTimezone missingEmail missingSpaceBeforeDate missingTaggerEntry badEmail badDate"
_STRICT = "--strict=" + ",".join(f"{mistake}=ignore" for mistake in _TOLERATED.split())


def object_files(store: GitDirectory) -> Iterator[str]:
    """The loose objects and packs in an `objects` folder."""
    for folder in _folder_stamps(store):
        yield from _files_in(store, folder)


def _folder_stamps(store: GitDirectory) -> dict[str, Stamp | None]:
    """The stamp of each folder of objects, or None if it changed too recently to have one.

    The loose ones come first, since git packs an object before it removes the file.
    """
    stamps = {}
    with unless_absent(), store.opened("") as fd:
        loose_folders = sorted(name for name in os.listdir(fd) if _LOOSE_FOLDER.fullmatch(name))
        for name in [*loose_folders, "pack"]:
            with suppress(FileNotFoundError):
                stamps[name] = settled_stamp(os.stat(name, dir_fd=fd, follow_symlinks=False))
    return stamps


def _files_in(store: GitDirectory, folder: str) -> list[str]:
    pattern = _PACK if folder == "pack" else _LOOSE
    return indexes_last(f"{folder}/{name}" for name in store.entries(folder) if pattern.fullmatch(name))


def indexes_last(names: Iterable[str]) -> list[str]:
    """The order in which to copy object files. git uses a pack as soon as it sees the index."""
    return sorted(names, key=lambda name: name.endswith(".idx"))


def lfs_files(store: GitDirectory) -> Iterator[str]:
    for first in store.folders(""):
        for second in store.folders(first):
            names = store.entries(f"{first}/{second}")
            yield from (f"{first}/{second}/{name}" for name in names if _LFS.fullmatch(name))


def store_of(directory: GitDirectory, name: str = "objects") -> GitDirectory:
    """A repository's folder of objects. It is not watched, since only a reference or the index makes one matter."""
    return GitDirectory(directory.root, directory.at(name))


def copy_files(source: GitDirectory, target: GitDirectory, names: Iterable[str]) -> None:
    """Copy the bytes. Through a hard link, a command could overwrite the original."""
    for name in names:
        original = source.open(name)
        if original is None:
            continue
        with original:
            size = os.fstat(original.fileno()).st_size
            if size > _MAX_FILE_BYTES:
                continue
            with target.writing(name, 0o444) as file:
                _copy_bytes(original.fileno(), file.fileno(), size)


def _copy_bytes(source: int, target: int, size: int) -> None:
    """Copy at most `size` bytes, even if a command keeps appending to the source."""
    while size > 0:
        sent = os.sendfile(target, source, None, min(size, _MAX_SENDFILE_BYTES))
        if not sent:
            return
        size -= sent


def copy_missing(source: GitDirectory, target: GitDirectory) -> None:
    """Give `target` all of a repository's objects, where it cannot borrow them."""
    _copy_missing(store_of(source), store_of(target), object_files)


def copy_missing_lfs(source: GitDirectory, target: GitDirectory) -> None:
    _copy_missing(store_of(source, "lfs/objects"), store_of(target, "lfs/objects"), lfs_files)


def _copy_missing(
    source: GitDirectory, target: GitDirectory, list_files: Callable[[GitDirectory], Iterable[str]]
) -> None:
    present = set(list_files(target))
    copy_files(source, target, (name for name in list_files(source) if name not in present))


class Receiver:
    """Takes objects from a repository that commands can write.

    Its object files are first copied into a quarantine, so that git reads nothing that can change under it, no link,
    and no list of further places to look.
    """

    def __init__(self, host: HostRepository, inner: GitDirectory, quarantine: Path) -> None:
        self._host = host
        self._inner = inner
        self._quarantine = quarantine
        self.refusal = ""  # what git said of the last object that did not arrive
        self._copied_folders: dict[str, Stamp | None] = {}  # the stamp of each inner folder when it was last copied
        self._cleanups = 0
        # As in a fetch, a new pack has a `.keep` file until references lead to it. Ours hold this text.
        self._keep_text = f"sandbox {hashlib.sha256(os.fsencode(quarantine)).hexdigest()[:16]}"
        # This file exists while the host may have objects of ours that no reference leads to.
        self._unreferenced_marker = quarantine / "strays"

    @property
    def variables(self) -> dict[str, str]:
        """With these, git on the host also sees what is in quarantine."""
        (self._quarantine / "pack").mkdir(parents=True, exist_ok=True)
        # Without quotes, git would split the path at each colon.
        escaped = f"{self._host.files.path}/objects".replace("\\", "\\\\").replace('"', '\\"')
        return {"GIT_OBJECT_DIRECTORY": str(self._quarantine), "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{escaped}"'}

    def fill_quarantine(self, *, replace: bool = False) -> None:
        """Copy the inner object files that neither the quarantine nor the host has, or with `replace` all of them."""
        (self._quarantine / "pack").mkdir(parents=True, exist_ok=True)
        inner_store = store_of(self._inner)
        host_store = store_of(self._host.files)
        if replace:
            self._copied_folders.clear()
        with closing(Root(self._quarantine)) as root:
            quarantine = GitDirectory(root)
            for folder, stamp in _folder_stamps(inner_store).items():
                if stamp is not None and self._copied_folders.get(folder) == stamp:
                    continue
                names = _files_in(inner_store, folder)
                if not replace:
                    present = {*_files_in(quarantine, folder), *_files_in(host_store, folder)}
                    names = [name for name in names if name not in present]
                copy_files(inner_store, quarantine, names)
                self._copied_folders[folder] = stamp

    def clean_up(self) -> None:
        """Call this once all that arrived has a reference. Until then, the copy in quarantine may be the only one.

        That is because git inside drops an object that the host has, and a repacking on the host drops one that has
        no reference yet.
        """
        if not self._unreferenced_marker.exists():
            return
        host_store = store_of(self._host.files)
        for name in host_store.entries("pack"):
            if name.endswith(".keep") and host_store.read(f"pack/{name}") == f"{self._keep_text}\n".encode():
                host_store.remove(f"pack/{name}")
        self._unreferenced_marker.unlink()
        if self._cleanups % _PRUNE_EVERY == 0:
            self._prune_quarantine()
        self._cleanups += 1

    def _prune_quarantine(self) -> None:
        with closing(Root(self._quarantine)) as root:
            quarantine = GitDirectory(root)
            for name in set(object_files(quarantine)).difference(object_files(store_of(self._inner))):
                quarantine.remove(name)

    def receive(self, wanted: Collection[str], known: Collection[str]) -> set[str]:
        """Returns those of `wanted` that the host now has, with all that they lead to. It has all of `known`."""
        if not wanted:
            return set()
        self.fill_quarantine()
        self._receive_shallow()
        self._receive_lfs()
        has_unreferenced = self._unreferenced_marker.exists()
        self._unreferenced_marker.touch()
        if self._transfer(wanted, known, resend=has_unreferenced):
            return set(wanted)
        # A pack may have been written while it was copied.
        self.fill_quarantine(replace=True)
        if self._transfer(wanted, known, resend=True):
            return set(wanted)
        # One bad object must not keep the others out.
        tried = list(wanted)[:_MAX_SINGLE_TRIES]
        return {name for name in tried if self._transfer([name], known, resend=True)}

    def _transfer(self, wanted: Collection[str], known: Collection[str], *, resend: bool) -> bool:
        """Returns whether all has arrived.

        `resend` also packs the new objects that the host has already. They have no reference yet, so a repacking
        there may be about to drop them.
        """
        revisions = lines([*wanted, *(f"^{name}" for name in known)])
        try:
            with tempfile.TemporaryFile(dir=self._quarantine) as pack:
                self._write_pack(revisions, pack, resend=resend)
                self._store_pack(pack, resend=resend)
            self._require_connected(revisions)
        except GitError as error:
            self.refusal = str(error)
            return False
        return True

    def _write_pack(self, revisions: bytes, pack: IO[bytes], *, resend: bool) -> None:
        options = [*_PACK_OPTIONS, "--delta-base-offset"]
        if self._host.is_partial:
            options.append("--missing=allow-any")
        if not resend:
            options.append("--local")
        self._host.git.read("pack-objects", *options, stdin=revisions, output=pack, env=self.variables)

    def _store_pack(self, pack: IO[bytes], *, resend: bool) -> None:
        """git computes each object's name from its content, and refuses malformed ones, such as a tree with `.git`."""
        count = int.from_bytes(os.pread(pack.fileno(), 4, 8))  # It follows the signature and the version.
        if count == 0:
            return
        keep = f"--keep={self._keep_text}"
        if self._host.is_partial:
            self._host.git.write("index-pack", "--stdin", "--fsck-objects", "--promisor", keep, stdin=pack)
        elif resend or count >= _UNPACK_LIMIT:
            self._host.git.write("index-pack", "--stdin", _STRICT, keep, stdin=pack)
        else:
            self._host.git.write("unpack-objects", "-q", _STRICT, stdin=pack)

    def _require_connected(self, revisions: bytes) -> None:
        """A file in quarantine can claim any name. This shows that the host really has what was asked for."""
        options = [*_PACK_OPTIONS, "--compression=0"]
        if self._host.is_partial:
            options.append("--missing=allow-promisor")
        # Unlike `rev-list`, `pack-objects` does not read the unchanged trees.
        with open(os.devnull, "wb") as nowhere:
            self._host.git.read("pack-objects", *options, stdin=revisions, output=nowhere)

    def _receive_shallow(self) -> None:
        """Take over where a command's shallow fetch ended."""
        object_id = re.compile(f"[0-9a-f]{{{len(self._host.no_object)}}}")
        inside = os.fsdecode(self._inner.read("shallow") or b"").split()
        on_host = os.fsdecode(self._host.files.read("shallow") or b"").split()
        added = {name for name in inside if object_id.fullmatch(name)}.difference(on_host)
        # If a command could mark a commit that the host has as shallow, git would prune that commit's parents.
        added.difference_update(self._host.resolve(added))
        if added:
            with self._host.files.locked("shallow") as file:
                file.write(self._host.files.read("shallow") or b"")
                file.write(lines(sorted(added)))

    def _receive_lfs(self) -> None:
        inner_store = store_of(self._inner, "lfs/objects")
        host_store = store_of(self._host.files, "lfs/objects")
        for name in missing_lfs(self._inner, self._host):
            original = inner_store.open(name)
            if original is None:
                continue
            # The hash is taken of our own copy, since a command could change the original after the check.
            with original, tempfile.TemporaryFile(dir=self._quarantine) as checked:
                size = min(os.fstat(original.fileno()).st_size, _MAX_FILE_BYTES)
                _copy_bytes(original.fileno(), checked.fileno(), size)
                checked.seek(0)
                digest = hashlib.file_digest(checked, "sha256").hexdigest()
                if name != f"{digest[:2]}/{digest[2:4]}/{digest}":
                    continue
                checked.seek(0)
                root = host_store.root
                with root.locate_listed(host_store.at(name)) as place, operations.replacing(root, place) as file:
                    shutil.copyfileobj(checked, file)


def missing_lfs(inner: GitDirectory, host: HostRepository) -> list[str]:
    """The LFS files that only the inner repository has."""
    inner_store = store_of(inner, "lfs/objects")
    host_store = store_of(host.files, "lfs/objects")
    return [name for name in lfs_files(inner_store) if not host_store.status(name)]
