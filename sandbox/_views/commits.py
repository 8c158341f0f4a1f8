"""Bringing a view's commits to the host as objects and a branch. Each object is checked against its name."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import closing

from .._base.errors import RequestError
from .._git.disk import Disk
from .._git.layout import Layout, Repository
from .._git.objects import MAX_OBJECT_BYTES, Objects
from .._policy.sections import Filesystem
from .._protection.authorship import Authorship
from .._protection.ledger import Ledger
from .._workspace import operations
from .._workspace.checkout import WorkspaceDisk
from .._workspace.files import Access
from .._workspace.resolver import Root
from .._workspace.rules import PathRules
from .applying import require_checkout
from .view import View

_NOT_A_BRANCH = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|(^|/)[./]|\.lock(/|\Z)|[./]\Z|^-|^(@|HEAD)?\Z")
_SUBMODULE = 0o160000
_MAX_OBJECTS, _MAX_BYTES = 1_000_000, 4 << 30


def apply_commits(view: View, branch: str) -> str:
    """Returns the commit that the new branch names: the view's HEAD."""
    require_checkout(view)
    if _NOT_A_BRANCH.search(branch) or len(branch) > 200:
        raise RequestError(f"{branch[:100]!r} cannot name a branch. Use a name such as 'agent/fix-parser'.")
    layout, reference = Layout(), f"refs/heads/{branch}"
    repository = layout.at(view.source.path)
    if repository is None or repository.common_directory != f"{view.source.path}/.git":
        raise RequestError(f"{view.source.path} has no .git directory of its own, so there are no commits to bring.")
    if repository.configuration.last("extensions.refstorage") == "reftable":
        raise RequestError("This repository keeps its branches in a reftable, which is not supported. Apply the files.")
    if _resolved(layout.disk, repository.common_directory, reference):
        raise RequestError(f"The branch {branch!r} exists, and is never moved. Name a new one.")
    disk = WorkspaceDisk(Access(view.root, PathRules(Filesystem()), read_only=True))
    if (tip := _resolved(disk, f"{view.root.path}/.git", "HEAD")) is None:
        raise RequestError("The view's HEAD names no commit. Commit there first.")
    theirs = Objects(disk, f"{view.root.path}/.git/objects", repository.hash_size)
    with closing(Root(repository.common_directory)) as root:
        for name, content in _missing(theirs, Objects(layout.disk, f"{root.path}/objects", theirs.hash_size), tip):
            with (
                root.locate(f"objects/{name[:1].hex()}/{name[1:].hex()}", links=False) as location,
                operations.replacing(root, location, 0o444) as file,
            ):
                file.write(zlib.compress(content))
        _record_as_the_sandboxs(layout, repository, reference, tip)
        with root.locate(reference, links=False) as location, operations.replacing(root, location) as file:
            if location.status():
                raise RequestError(f"The branch {branch!r} is in the way of another. Name a new one.")
            file.write(f"{tip.hex()}\n".encode())
    return tip.hex()


def _resolved(disk: Disk, directory: str, reference: str) -> bytes | None:
    text = os.fsdecode(disk.read(f"{directory}/{reference}") or b"").strip()
    if reference == "HEAD" and text.startswith("ref: refs/"):
        return _resolved(disk, directory, text.removeprefix("ref: "))
    for line in () if text else os.fsdecode(disk.read(f"{directory}/packed-refs", 256 << 20) or b"").splitlines():
        if line.partition(" ")[2] == reference:
            text = line.partition(" ")[0]
    return bytes.fromhex(text) if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", text) else None


def _missing(theirs: Objects, ours: Objects, tip: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each after all that it names, so that the host's repository is whole wherever this stops."""
    pending, size = [(tip, b"commit", False)], 0
    seen: set[bytes] = set()
    while pending:
        name, kind, is_ready = pending.pop()
        if name in seen or (not is_ready and ours.has(name)):
            continue
        found = theirs.read(name)
        if found is None or found[0] != kind:
            raise RequestError(
                f"The view's {kind.decode()} {name.hex()} is missing, damaged or over {MAX_OBJECT_BYTES >> 20} MiB, so "
                "no branch was made. Apply the files instead."
            )
        if len(seen) + len(pending) > _MAX_OBJECTS or (size := size + len(found[1])) > _MAX_BYTES:
            raise RequestError(f"The commits hold over {_MAX_OBJECTS:,} objects or 4 GiB. Apply the files instead.")
        if is_ready or kind == b"blob":
            seen.add(name)
            yield name, b"%s %d\0%s" % (kind, len(found[1]), found[1])
        else:
            pending += [(name, kind, True), *((*each, False) for each in _named_by(theirs, name, kind))]


def _named_by(objects: Objects, name: bytes, kind: bytes) -> list[tuple[bytes, bytes]]:
    if kind == b"commit" and (commit := objects.commit(name)):
        return [(commit.tree, b"tree"), *((parent, b"commit") for parent in commit.parents)]
    listing = objects.tree(name)
    if listing is None or any("/" in each or each.lower() in (".", "..", ".git") for each in listing):
        raise RequestError(f"The view's {kind.decode()} {name.hex()} is malformed, so no branch was made.")
    return [(id, b"tree" if mode >> 12 == 4 else b"blob") for mode, id in listing.values() if mode != _SUBMODULE]


def _record_as_the_sandboxs(layout: Layout, repository: Repository, reference: str, tip: bytes) -> None:
    """Or a later sandbox could check a protected file out of them, and have it taken for the person's."""
    with closing(Ledger()) as ledger:
        authorship = Authorship(layout, repository, ledger, PathRules(Filesystem()), lambda path: iter(()))
        authorship.start_over([], 0)
        for path in authorship.references():
            authorship.saw(path, layout.disk.read(f"{authorship.directory}/{path}") or b"", by_sandbox=False)
        authorship.saw(reference, tip.hex().encode(), by_sandbox=True)
        ledger.write()
