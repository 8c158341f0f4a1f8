"""Unpacks the layer on standard input into a directory, in the form that an overlay reads.

The layer is untrusted. That directory becomes this process's root, so no name and no link can lead out of
it. Only directories, files, links and FIFOs are made. The tar's whiteouts become the overlay's own, and the
overlay's attributes in the tar are dropped.
"""

import os
import resource
import shutil
import stat
import tarfile
from contextlib import suppress

from .. import kernel
from ..kernel import RefusalError
from . import trees

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_XATTR = "SCHILY.xattr."
_MAX_MEMORY = 1 << 30  # tarfile reads an extended header whole, whatever size it claims.


def main(namespace: str, directory: str, max_bytes: str, max_entries: str) -> None:
    """Prints how many bytes and entries the layer has."""
    os.chdir(directory)
    kernel.join(namespace)
    keeps_owners = kernel.may_set_groups()
    kernel.become_root()
    kernel.die_with_parent()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    kernel.forbid_imports()
    os.chroot(".")
    os.umask(0o022)
    try:
        size, count = _unpack(int(max_bytes), int(max_entries), keeps_owners)
    except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        raise RefusalError(f"it is not a sound tar archive ({error!r:.200})") from None
    # The host is about to record the layer as whole, and it must still be after a crash.
    kernel.call("syncfs", os.open("/", os.O_RDONLY))
    os.write(1, b"%d %d" % (size, count))


def _unpack(max_bytes: int, max_entries: int, keeps_owners: bool) -> tuple[int, int]:
    size = 0
    count = 0
    directory_times = {}
    with open(0, "rb") as stdin, tarfile.open(fileobj=stdin, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header in memory.
            path = _path_of(member.name)
            parent, name = os.path.split(path)
            size += max(member.size, 0)  # That of a sparse file includes its holes.
            count += 1 if os.path.isdir(parent) else path.count("/")  # One entry can imply many directories.
            if size > max_bytes or count > max_entries:
                raise RefusalError("it unpacks to more bytes or files than an image may have")
            os.makedirs(parent, exist_ok=True)
            if name.startswith(_WHITEOUT):
                _mark_as_deleted(parent, name)
            elif not (member.ischr() or member.isblk()):
                _create(archive, member, path)
                if not member.islnk():
                    _set_metadata(member, path, keeps_owners)
                if member.isdir():
                    directory_times[path] = member.mtime
    # Each new entry has changed the time of its directory.
    for path, time in directory_times.items():
        with suppress(FileNotFoundError, NotADirectoryError):
            os.utime(path, (time, time), follow_symlinks=False)
    return size, count


def _path_of(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise RefusalError(f"the name {name[:200]!r} leads out of the layer")
    return "/" + "/".join(parts)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


def _make_opaque(directory: str) -> None:
    os.setxattr(directory, "user.overlay.opaque", b"y")


def _mark_as_deleted(parent: str, name: str) -> None:
    """A whiteout hides what lower layers have, and never an entry of its own layer."""
    if name == _OPAQUE:
        _make_opaque(parent)
        return
    deleted = name.removeprefix(_WHITEOUT)
    if deleted in ("", ".", ".."):
        raise RefusalError(f"the whiteout {name!r} names no file")
    path = os.path.join(parent, deleted)
    existing = _status(path)
    if existing is None:
        os.mknod(path, stat.S_IFCHR, 0)
    elif stat.S_ISDIR(existing.st_mode):
        _make_opaque(path)


def _create(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    """A later entry replaces an earlier one of the same name, but two directories merge."""
    if path == "/" and not member.isdir():
        raise RefusalError("its root is not a directory")
    existing = _status(path)
    if existing and stat.S_ISDIR(existing.st_mode):
        if member.isdir():
            return
        trees.remove(path)
    elif existing:
        os.unlink(path)

    if member.isdir():
        os.mkdir(path)
        if existing:
            _make_opaque(path)  # It has replaced a whiteout or a file, which hid the lower layers.
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        os.link(_path_of(member.linkname), path, follow_symlinks=False)
    elif member.isfifo():
        os.mkfifo(path)
    elif member.isreg():
        content = archive.extractfile(member)
        assert content is not None
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
    else:
        raise RefusalError(f"{path[:200]!r} is of an unknown kind")


def _set_metadata(member: tarfile.TarInfo, path: str, keeps_owners: bool) -> None:
    """The owner comes first, since changing it clears set-id bits and file capabilities."""
    if keeps_owners:
        try:
            os.chown(path, member.uid, member.gid, follow_symlinks=False)
        except OSError as error:
            raise RefusalError(
                f"{path[:200]!r} cannot be given to {member.uid}:{member.gid} ({error.strerror}); "
                "/etc/subuid and /etc/subgid must give you at least that many ids"
            ) from None
    if member.isdir() or member.isreg():
        for key, value in member.pax_headers.items():
            name = key.removeprefix(_XATTR)
            if key.startswith(_XATTR) and _is_kept_attribute(name):
                os.setxattr(path, name, os.fsencode(value))
    if not member.issym():
        os.chmod(path, stat.S_IMODE(member.mode))
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _is_kept_attribute(name: str) -> bool:
    if name.startswith("user."):
        return not name.startswith("user.overlay.")
    return name == "security.capability"
