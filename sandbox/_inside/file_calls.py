"""Makes the system calls of `Sandbox.files`, inside the boundary, where it was started as any command is.

The host sends this code to the supervisor's interpreter. So it may import only what the supervisor imports, and nothing
of this package. It applies no policy, and keeps nothing from one request to the next.

A request is a length, and a marshalled method, user and arguments. An answer is an error number, a length and bytes.
Paths are absolute, and bytes.
"""

import errno
import marshal
import os
import stat
import struct
import sys

_REQUEST = struct.Struct("!I")
_ANSWER = struct.Struct("!iI")
_PIECE = struct.Struct("!BHqHI")  # As in `_base/tree_pieces.py`, which has these kinds in this order.
_DIRECTORY, _FILE, _MORE, _LINK, _OTHER, _FAILURE = range(6)
_PIECE_BYTES = 1 << 20
_MAX_NANOSECONDS = (1 << 63) - 1
_NO_SUCH_USER = -1
_CANNOT_CHANGE_USER = -2
_MAX_ACCOUNTS_BYTES = 4 << 20
# Opening a FIFO would otherwise wait for its other end.
_OPEN = os.O_NONBLOCK | os.O_NOCTTY


def _open_regular(path: bytes, flags: int) -> int:
    """The kind is checked before as well as after, since merely opening a device can act on it."""
    if os.path.exists(path):
        _require_regular(os.stat(path))
    fd = os.open(path, flags | _OPEN, 0o666)
    try:
        _require_regular(os.fstat(fd))
    except OSError:
        os.close(fd)
        raise
    return fd


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.ENXIO, "")


def _identity(fd: int, expected: bytes) -> bytes:
    """A file is opened again for each piece, and its pieces must not go to or come from different files."""
    found = struct.pack("!Q", os.fstat(fd).st_ino)
    if expected and found != expected:
        raise OSError(errno.ESTALE, "")
    return found


def read(path: bytes, identity: bytes, offset: int, count: int, limit: int) -> bytes:
    with open(_open_regular(path, os.O_RDONLY), "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise OSError(errno.EFBIG, "")
        if offset:
            file.seek(offset)
        return _identity(file.fileno(), identity) + (file.read(count) or b"")


def write(path: bytes, identity: bytes, offset: int, data: bytes, mode: int | None, modified: float | None) -> bytes:
    flags = os.O_WRONLY
    if not identity:
        _make_parents(path)
        flags |= os.O_CREAT | os.O_TRUNC
    with open(_open_regular(path, flags), "wb") as file:
        identity = _identity(file.fileno(), identity)
        if offset:
            file.seek(offset)
        file.write(data)
        file.flush()
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        if modified is not None:
            os.utime(file.fileno(), (modified, modified))
    return identity


def _make_parents(path: bytes) -> None:
    parent = os.path.dirname(path.rstrip(b"/"))
    if parent and not os.path.lexists(parent):
        os.makedirs(parent, exist_ok=True)


def _accounts(path: str) -> list[list[bytes]]:
    """The rows of /etc/passwd or /etc/group. The C library cannot be asked, since it is the host's."""
    try:
        with open(_open_regular(os.fsencode(path), os.O_RDONLY), "rb") as file:
            rows = [line.split(b":") for line in file.read(_MAX_ACCOUNTS_BYTES).splitlines()]
    except OSError:
        return []
    return [row for row in rows if len(row) >= 4 and row[2].isdigit()]


class _Describer:
    def __init__(self) -> None:
        self._users = {row[2]: row[0] for row in reversed(_accounts("/etc/passwd"))}
        self._groups = {row[2]: row[0] for row in reversed(_accounts("/etc/group"))}

    def entry(self, path: bytes, status: os.stat_result) -> bytes:
        """Six fields, each ended by NUL."""
        target = b""
        leads_to_directory = stat.S_ISDIR(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(path)
            leads_to_directory = os.path.isdir(path)
        uid = b"%d" % status.st_uid
        gid = b"%d" % status.st_gid
        facts = (status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino, leads_to_directory)
        fields = (path, target, self._users.get(uid, uid), self._groups.get(gid, gid), b"%d %d %d %d %d" % facts)
        return b"\0".join((*fields, _attributes(path, status))) + b"\0"


def _attributes(path: bytes, status: os.stat_result) -> bytes:
    """The names and values of the user's extended attributes that are text, each ended by the byte 1."""
    if sys.platform != "linux" or stat.S_ISLNK(status.st_mode):
        return b""
    try:
        pairs = [(os.fsencode(name), os.getxattr(path, name)) for name in os.listxattr(path) if name[:5] == "user."]
    except OSError:  # The file system has none, or the file may not be read.
        return b""
    return b"".join(b"%b\1%b\1" % pair for pair in pairs if min(b"".join(pair)) > 1)


def change_attributes(path: bytes, changes: dict[bytes, bytes | None]) -> None:
    if sys.platform != "linux":
        raise OSError(errno.ENOTSUP, "")
    for name, value in changes.items():
        if value is not None:
            os.setxattr(path, name, value)
        elif os.fsdecode(name) in os.listxattr(path):
            os.removexattr(path, name)


def describe(path: bytes, follow: bool) -> bytes:
    return _Describer().entry(path, os.stat(path, follow_symlinks=follow))


def list_below(top: bytes, depth: int, limit: int) -> bytes:
    """Below the first level, what cannot be read or goes meanwhile is left out. No link below `top` is followed."""
    describer = _Describer()
    listing = bytearray()
    pending = [(top, 1)]
    while pending:
        directory, level = pending.pop()
        try:
            entries = os.scandir(directory)
        except OSError:
            if level == 1:
                raise
            continue
        with entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                    listing += describer.entry(entry.path, status)
                except OSError:
                    continue
                if len(listing) > limit:
                    raise OSError(errno.EFBIG, "")
                if stat.S_ISDIR(status.st_mode) and level < depth:
                    pending.append((entry.path, level + 1))
    return bytes(listing)


def resolve(path: bytes, follow: bool) -> bytes:
    if follow:
        return os.path.realpath(path)
    parent, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def count_missing(path: bytes) -> bytes:
    """How many names at the end of the path do not exist."""
    count = 0
    path = os.path.realpath(path)
    while not os.path.lexists(path) and path != b"/":
        path = os.path.dirname(path)
        count += 1
    return b"%d" % count


def make_directory(path: bytes) -> None:
    os.makedirs(path, exist_ok=True)


def make_link(path: bytes, target: bytes) -> None:
    _make_parents(path)
    os.symlink(target, path)


def remove(path: bytes, recursive: bool) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    if recursive:
        # Each name is taken from its directory's descriptor, so a link that is swapped in leads nowhere.
        for _, directories, files, fd in os.fwalk(path, topdown=False):
            for name in (*files, *directories):
                is_directory = stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode)
                (os.rmdir if is_directory else os.unlink)(name, dir_fd=fd)
    os.rmdir(path)


def remove_unless_above(path: bytes, recursive: bool, workspace: bytes) -> bytes:
    """Answers with b"kept" if the path is the workspace or holds it, which is surely a mistake."""
    folder = resolve(path, follow=False).rstrip(b"/") + b"/"
    if (workspace + b"/").startswith(folder):
        return b"kept"
    remove(path, recursive)
    return b""


def move(source: bytes, destination: bytes) -> None:
    os.lstat(source)  # No parents are made for what does not exist.
    _make_parents(destination)
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_across_mounts(source, destination)


def _move_across_mounts(source: bytes, destination: bytes) -> None:
    """The copy takes the name only when it is whole, and the source goes only after that."""
    copy = os.path.join(os.path.dirname(destination), b".sandbox-move-" + os.urandom(8).hex().encode())
    try:
        _copy(source, copy)
        os.rename(copy, destination)
    finally:
        if os.path.lexists(copy):
            remove(copy, recursive=True)
    remove(source, recursive=True)


def _copy(source: bytes, copy: bytes) -> None:
    status = os.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), copy)
        return
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(copy, 0o700)
        for name in os.listdir(source):
            _copy(os.path.join(source, name), os.path.join(copy, name))
    else:
        with open(_open_regular(source, os.O_RDONLY), "rb") as old, open(copy, "xb") as new:
            while data := old.read(1 << 20):
                new.write(data)
    os.chmod(copy, status.st_mode & 0o777)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _piece(kind: int, path: bytes, mode: int = 0, modified: int = 0, data: bytes = b"") -> bytes:
    modified = max(-_MAX_NANOSECONDS, min(modified, _MAX_NANOSECONDS))
    return _PIECE.pack(kind, mode, modified, len(path), len(data)) + path + data


def read_tree(top: bytes, last: bytes | None, offset: int, size: int) -> bytes:
    """About `size` bytes of pieces, in the order of their names. None at all means the end.

    The answer before this one ended with the entry `last`, of whose content `offset` bytes have been given.
    """
    answer = bytearray()
    top = os.path.realpath(top)
    path = last or b""
    try:
        pending = _names_after(top, last)
        if offset:
            answer += _content(top, path, offset, size)
        while pending and len(answer) < size:
            path = pending.pop()
            try:
                answer += _first_pieces(top, path, pending, size - len(answer))
            except FileNotFoundError:
                if not path:  # Anything else may go while the folder is read.
                    raise
    except OSError as error:
        answer += _piece(_FAILURE, path, error.errno or errno.EIO)
    return bytes(answer)


def _below(top: bytes, path: bytes) -> bytes:
    return os.path.join(top, path) if path else top


def _children(top: bytes, path: bytes, after: bytes = b"") -> list[bytes]:
    """With the first one last."""
    names = sorted((name for name in os.listdir(_below(top, path)) if name > after), reverse=True)
    return [os.path.join(path, name) for name in names]


def _names_after(top: bytes, last: bytes | None) -> list[bytes]:
    """What a walk still had to visit when it had reached `last`."""
    if last is None:
        return [b""]
    pending = []
    directory = b""
    for name in last.split(b"/") if last else ():
        pending += _children(top, directory, after=name)
        directory = os.path.join(directory, name)
    if os.path.isdir(_below(top, last)) and not os.path.islink(_below(top, last)):
        pending += _children(top, last)
    return pending


def _first_pieces(top: bytes, path: bytes, pending: list[bytes], size: int) -> bytes:
    status = os.lstat(_below(top, path))
    facts = (path, stat.S_IMODE(status.st_mode), status.st_mtime_ns)
    if stat.S_ISDIR(status.st_mode):
        pending += _children(top, path)
        return _piece(_DIRECTORY, *facts)
    if stat.S_ISLNK(status.st_mode):
        return _piece(_LINK, *facts, os.readlink(_below(top, path)))
    if stat.S_ISREG(status.st_mode):
        return _content(top, path, 0, size)
    return _piece(_OTHER, *facts)


def _content(top: bytes, path: bytes, offset: int, size: int) -> bytes:
    """The pieces of a file from `offset` on, until it ends or they have `size` bytes."""
    pieces = bytearray()
    with open(_open_regular(_below(top, path), os.O_RDONLY), "rb") as file:
        status = os.fstat(file.fileno())
        if offset:
            file.seek(offset)
        else:
            first = file.read(_PIECE_BYTES) or b""
            pieces += _piece(_FILE, path, stat.S_IMODE(status.st_mode), status.st_mtime_ns, first)
        while len(pieces) < size and (data := file.read(_PIECE_BYTES)):
            pieces += _piece(_MORE, path, data=data)
    return bytes(pieces)


def write_tree(top: bytes, pieces: list[tuple[str, bytes, int, int, bytes]]) -> bytes:
    """Answers with the folders that it made, and with what failed. A piece of the kind "last" ends a file or folder."""
    answer = bytearray()
    for kind, path, mode, modified, data in pieces:
        target = _below(top, path)
        try:
            if not path:
                _make_parents(target)
            if kind == "directory" and not os.path.isdir(target):
                os.mkdir(target, 0o700)
                answer += _piece(_DIRECTORY, path, mode, modified)
            elif kind == "link":
                if os.path.lexists(target):
                    os.unlink(target)
                os.symlink(data, target)
                os.utime(target, ns=(modified, modified), follow_symlinks=False)
            elif kind in ("file", "more"):
                with open(_open_anew(target) if kind == "file" else _open_regular(target, os.O_WRONLY), "ab") as file:
                    file.write(data)
            elif kind == "last" and os.stat(target).st_uid == os.geteuid():
                os.utime(target, ns=(modified, modified))
                os.chmod(target, mode)
        except OSError as error:
            return bytes(answer) + _piece(_FAILURE, path, error.errno or errno.EIO)
    return bytes(answer)


def _open_anew(path: bytes) -> int:
    """What is there is replaced, be it a link or a running program. Only a file that cannot go is written in place."""
    try:
        if os.path.islink(path) or os.path.isfile(path):
            os.unlink(path)
        elif os.path.exists(path):
            _require_regular(os.stat(path))
    except OSError:  # It is a mount, as /etc/hosts is, or its folder is not ours.
        return _open_regular(path, os.O_WRONLY | os.O_TRUNC)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


_METHODS = {
    "read_tree": read_tree,
    "write_tree": write_tree,
    "read": read,
    "write": write,
    "describe": describe,
    "change_attributes": change_attributes,
    "list_below": list_below,
    "resolve": resolve,
    "read_link": os.readlink,
    "count_missing": count_missing,
    "make_directory": make_directory,
    "make_link": make_link,
    "remove": remove_unless_above,
    "move": move,
}


def _answer(method: str, arguments: tuple[object, ...]) -> tuple[int, bytes]:
    try:
        return 0, _METHODS[method](*arguments) or b""  # type: ignore[operator]
    except OSError as error:
        return error.errno or errno.EIO, b""
    except RecursionError:
        return errno.ENAMETOOLONG, b""


def _ids_of(name: bytes) -> tuple[int, list[int]] | None:
    """The user and its groups, with its own first. `name` is USER or USER:GROUP, as for a command."""
    user, _, group = name.partition(b":")
    account = _row_of("/etc/passwd", user)
    uid, gid = account[2:4] if account else (user, b"0")
    further_groups = []
    if group:
        row = _row_of("/etc/group", group)
        gid = row[2] if row else group
    elif account:
        further_groups = [int(row[2]) for row in _accounts("/etc/group") if account[0] in row[3].split(b",")]
    if not (uid.isdigit() and gid.isdigit()):
        return None
    return int(uid), [int(gid), *further_groups]


def _row_of(path: str, name_or_number: bytes) -> list[bytes] | None:
    """A number is never taken for a name, or a user called "1000" could stand for root."""
    column = 2 if name_or_number.isdigit() else 0
    return next((row for row in _accounts(path) if row[column] == name_or_number), None)


def _answer_as(user: bytes, method: str, arguments: tuple[object, ...]) -> tuple[int, bytes]:
    """The kernel sets root's capabilities aside while the effective user is another, and allows the way back."""
    own_user, own_group, own_groups = os.geteuid(), os.getegid(), os.getgroups()
    ids = _ids_of(user)
    if ids and ids[0] == own_user and b":" not in user:
        return _answer(method, arguments)
    try:
        os.setgroups(own_groups)  # This changes nothing, and needs the capability.
    except PermissionError:
        return _CANNOT_CHANGE_USER, b""
    if ids is None:
        return _NO_SUCH_USER, b""
    uid, groups = ids
    try:
        os.setgroups(groups)
        os.setegid(groups[0])
        os.seteuid(uid)
        return _answer(method, arguments)
    except (OSError, OverflowError):
        return _CANNOT_CHANGE_USER, b""
    finally:
        os.seteuid(own_user)
        os.setegid(own_group)
        os.setgroups(own_groups)


def main() -> None:
    requests = sys.stdin.buffer
    with open(sys.stdout.fileno(), "wb", closefd=False) as answers:
        while header := requests.read(_REQUEST.size):
            method, user, arguments = marshal.loads(requests.read(_REQUEST.unpack(header)[0]))
            if user is None:
                number, data = _answer(method, arguments)
            else:
                number, data = _answer_as(user, method, arguments)
            answers.write(_ANSWER.pack(number, len(data)) + data)
            answers.flush()


if __name__ == "__main__":
    main()
