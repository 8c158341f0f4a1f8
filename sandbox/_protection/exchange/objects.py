"""Moves objects. Those of the sandbox reach the host only as a pack that git checks, or by their hashes."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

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
_MAX_SINGLE_TRIES = 50
_TIDY_EVERY = 50
# Old releases of git made these mistakes, so they are in the history of many projects. None of them is a danger.
_TOLERATED = "zeroPaddedFilemode badTimezone missingEmail missingSpaceBeforeDate missingTaggerEntry badEmail badDate"
_STRICT = "--strict=" + ",".join(f"{mistake}=ignore" for mistake in _TOLERATED.split())


def object_files(store: GitDirectory) -> Iterator[str]:
    for folder in _stamps(store):
        yield from files_in(store, folder)


def _stamps(store: GitDirectory) -> dict[str, Stamp | None]:
    """Of each folder of objects. The loose ones come first, since git packs an object before it removes the file."""
    found = {}
    with unless_absent(), store.opened("") as fd:
        for name in [*sorted(filter(_LOOSE_FOLDER.fullmatch, os.listdir(fd))), "pack"]:
            with suppress(FileNotFoundError):
                found[name] = settled_stamp(os.stat(name, dir_fd=fd, follow_symlinks=False))
    return found


def files_in(store: GitDirectory, folder: str) -> list[str]:
    """A pack comes before its index."""
    names = filter((_PACK if folder == "pack" else _LOOSE).fullmatch, store.entries(folder))
    return [f"{folder}/{name}" for name in sorted(names, key=lambda name: name.endswith(".idx"))]


def lfs_files(store: GitDirectory) -> Iterator[str]:
    for first in store.folders(""):
        for second in store.folders(first):
            names = store.entries(f"{first}/{second}")
            yield from (f"{first}/{second}/{name}" for name in names if _LFS.fullmatch(name))


def store_of(directory: GitDirectory, name: str = "objects") -> GitDirectory:
    """It is not watched, since only a reference or the index makes an object matter."""
    return GitDirectory(directory.root, directory.at(name))


def copy_files(source: GitDirectory, target: GitDirectory, names: Iterable[str]) -> None:
    """Never by a hard link, through which a command could overwrite the original."""
    for name in names:
        if (original := source.open(name)) is None:
            continue
        with original:
            status = os.fstat(original.fileno())
            if status.st_size > _MAX_FILE_BYTES:
                continue
            with target.writing(name, 0o444) as file:
                _copy_bytes(original.fileno(), file.fileno(), status.st_size)


def _copy_bytes(source: int, target: int, size: int) -> None:
    while size > 0 and (sent := os.sendfile(target, source, None, min(size, 1 << 30))):
        size -= sent


def copy_missing(source: GitDirectory, target: GitDirectory) -> None:
    """Give `target` all of a repository's objects, where it cannot borrow them."""
    objects, their_objects = store_of(source), store_of(target)
    present = set(object_files(their_objects))
    copy_files(objects, their_objects, (name for name in object_files(objects) if name not in present))


def copy_missing_lfs(source: GitDirectory, target: GitDirectory) -> None:
    contents, their_contents = store_of(source, "lfs/objects"), store_of(target, "lfs/objects")
    present = set(lfs_files(their_contents))
    copy_files(contents, their_contents, (name for name in lfs_files(contents) if name not in present))


class Receiver:
    """Takes objects from a repository that commands can write.

    Its object files are first copied into a quarantine, so that git reads nothing that can change under it, no link,
    and no list of further places to look.
    """

    def __init__(self, host: HostRepository, inner: GitDirectory, quarantine: Path) -> None:
        self._host, self._inner, self._quarantine = host, inner, quarantine
        self.refusal = ""  # what git said of the last object that did not arrive
        self._folders: dict[str, Stamp | None] = {}  # of the inner store, as they were when they were last copied
        self._receipts = 0
        # As in a fetch, a new pack has a `.keep` file until references lead to it. Ours hold this text.
        self._mark = f"sandbox {hashlib.sha256(os.fsencode(quarantine)).hexdigest()[:16]}"
        self._strays = quarantine / "strays"  # It exists while the host may have objects of ours with no reference.

    @property
    def variables(self) -> dict[str, str]:
        """With these, git on the host also sees what is in quarantine."""
        (self._quarantine / "pack").mkdir(parents=True, exist_ok=True)
        quoted = '"' + f"{self._host.files.path}/objects".replace("\\", "\\\\").replace('"', '\\"') + '"'
        return {"GIT_OBJECT_DIRECTORY": str(self._quarantine), "GIT_ALTERNATE_OBJECT_DIRECTORIES": quoted}

    def gather(self, *, again: bool = False) -> None:
        """Bring the quarantine up to date. `again` also replaces the copies that it has."""
        (self._quarantine / "pack").mkdir(parents=True, exist_ok=True)
        theirs, hosts = store_of(self._inner), store_of(self._host.files)
        if again:
            self._folders.clear()
        with closing(Root(self._quarantine)) as root:
            ours = GitDirectory(root)
            for folder, now in _stamps(theirs).items():
                if now is None or self._folders.get(folder) != now:
                    names = files_in(theirs, folder)
                    present = set() if again else {*files_in(ours, folder), *files_in(hosts, folder)}
                    copy_files(theirs, ours, (name for name in names if name not in present))
                    self._folders[folder] = now

    def tidy(self) -> None:
        """Once all that arrived has a reference. Until then a copy may be the only one.

        git inside drops an object that the host has, and a repacking on the host drops one that has no reference yet.
        """
        if not self._strays.exists():
            return
        hosts = store_of(self._host.files)
        for name in hosts.entries("pack"):
            if name.endswith(".keep") and hosts.read(f"pack/{name}") == f"{self._mark}\n".encode():
                hosts.remove(f"pack/{name}")
        self._strays.unlink()
        self._receipts += 1
        if self._receipts % _TIDY_EVERY == 1:
            with closing(Root(self._quarantine)) as root:
                ours = GitDirectory(root)
                for name in set(object_files(ours)).difference(object_files(store_of(self._inner))):
                    ours.remove(name)

    def receive(self, wanted: Collection[str], known: Collection[str]) -> set[str]:
        """Returns those of `wanted` that the host now has, with all that they lead to. It has all of `known`."""
        if not wanted:
            return set()
        self.gather()
        self._receive_shallow()
        self._receive_lfs()
        has_strays = self._strays.exists()
        self._strays.touch()
        if self._try(wanted, known, whole=has_strays):
            return set(wanted)
        # A pack may have been written while it was copied. And one bad object must not keep the others out.
        self.gather(again=True)
        if self._try(wanted, known, whole=True):
            return set(wanted)
        return {name for name in list(wanted)[:_MAX_SINGLE_TRIES] if self._try([name], known, whole=True)}

    def _try(self, wanted: Collection[str], known: Collection[str], *, whole: bool) -> bool:
        """`whole` sends a new pack, also of what the host has. A repacking there may be about to drop its copies."""
        git, keep = self._host.git, f"--keep={self._mark}"
        revisions = lines([*wanted, *(f"^{name}" for name in known)])
        missing = ["--missing=allow-any"] if self._host.is_partial else []
        try:
            with tempfile.TemporaryFile(dir=self._quarantine) as pack:
                options = ["--revs", "--stdout", "--quiet", "--window=0", "--delta-base-offset", *missing]
                options += [] if whole else ["--local"]
                git.read("pack-objects", *options, stdin=revisions, output=pack, env=self.variables)
                count = int.from_bytes(os.pread(pack.fileno(), 4, 8))
                if count and self._host.is_partial:
                    git.write("index-pack", "--stdin", "--fsck-objects", "--promisor", keep, stdin=pack)
                elif count >= _UNPACK_LIMIT or (count and whole):
                    git.write("index-pack", "--stdin", _STRICT, keep, stdin=pack)
                elif count:
                    git.write("unpack-objects", "-q", _STRICT, stdin=pack)
            # A file in quarantine can claim any name. This shows that the host really has what was asked for.
            missing = ["--missing=allow-promisor"] if self._host.is_partial else []
            with open(os.devnull, "wb") as nowhere:  # Unlike `rev-list`, this does not read the unchanged trees.
                options = ["--revs", "--stdout", "--quiet", "--window=0", "--compression=0", *missing]
                git.read("pack-objects", *options, stdin=revisions, output=nowhere)
        except GitError as error:
            self.refusal = str(error)
            return False
        return True

    def _receive_shallow(self) -> None:
        """Only for commits that are new to the host. To cut off one that it has would let git prune its parents."""
        theirs = os.fsdecode(self._inner.read("shallow") or b"").split()
        before = self._host.files.read("shallow") or b""
        pattern = "[0-9a-f]" * len(self._host.no_object)
        added = {name for name in theirs if re.fullmatch(pattern, name)} - set(os.fsdecode(before).split())
        if added := added - self._host.resolve(added).keys():
            with self._host.files.locked("shallow") as file:
                file.write((self._host.files.read("shallow") or b"") + lines(sorted(added)))

    def _receive_lfs(self) -> None:
        theirs, hosts = store_of(self._inner, "lfs/objects"), store_of(self._host.files, "lfs/objects")
        for name in missing_lfs(self._inner, self._host):
            if (original := theirs.open(name)) is None:
                continue
            with original, tempfile.TemporaryFile(dir=self._quarantine) as copy:
                size = min(os.fstat(original.fileno()).st_size, _MAX_FILE_BYTES)
                _copy_bytes(original.fileno(), copy.fileno(), size)
                copy.seek(0)
                digest = hashlib.file_digest(copy, "sha256").hexdigest()
                if name != f"{digest[:2]}/{digest[2:4]}/{digest}":
                    continue
                copy.seek(0)
                with hosts.root.reached(hosts.at(name)) as place, operations.replacing(hosts.root, place) as file:
                    shutil.copyfileobj(copy, file)


def missing_lfs(inner: GitDirectory, host: HostRepository) -> list[str]:
    hosts = store_of(host.files, "lfs/objects")
    return [name for name in lfs_files(store_of(inner, "lfs/objects")) if not hosts.status(name)]
