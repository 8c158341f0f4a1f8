"""`Sandbox.files` on this machine: the policy's checks, and then a system call inside the boundary.

Nothing here opens a file for the caller. The process inside does, so the mounts, Landlock and protection that bind a
command bind it too. The checks before a call add what the workspace's own methods refuse, with their messages. A
command that swaps a link after a check gains only what it could have done itself.
"""

import builtins
import copy
import errno
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

import anyio.from_thread
import anyio.lowlevel

from .._base.concurrency import is_on_the_loop
from .._base.errors import BackendError, DeniedError, FileError, RequestError, SandboxError, file_error
from .._base.places import is_within
from .._base.tree_pieces import MAX_TREE_ENTRIES, TreePiece, bounded, well_formed
from .._guardrails.redaction import Redactor
from .._policy.model import SandboxPolicy, runs_commands
from .._policy.users import require_user_allowed
from .._workspace.anywhere import MAX_TRANSFER_BYTES, FileStatus, FileWatch, SandboxFiles, require_file_object
from .._workspace.distant import as_plain
from .._workspace.files import AnyPath, Kind, Recorder, Workspace
from . import tree_calls
from .file_process import MAX_ANSWER_BYTES, FileProcess
from .file_watch import CommandWatch

_PIECE = 1 << 20
_IDENTITY_BYTES = 8
_MAX_PATH = 4096
_MAX_DEPTH = 1000
_NO_SUCH_USER = -1
_CANNOT_CHANGE_USER = -2
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


class CommandFiles(SandboxFiles):
    def __init__(
        self,
        process: FileProcess,
        loop: anyio.lowlevel.EventLoopToken,
        workdir: str,
        workspace: Workspace,
        policy: SandboxPolicy,
        redactor: Redactor,
        recorded: Recorder,
        *,
        has_patterns: bool,
    ) -> None:
        """`has_patterns` is whether the workspace's rules name a path, which the policy may not show."""
        self._process = process
        self._workdir = workdir
        self._workspace = workspace
        self._policy = policy
        self._redactor = redactor
        self._recorded = recorded
        self._user: str | None = None
        self._hides = bool(policy.filesystem.hidden or policy.filesystem.hidden_if_untracked)
        filesystem = policy.filesystem
        protects = bool(filesystem.protected) or filesystem.unprotect != ("*",)
        self._has_rules = has_patterns or protects or self._hides  # Without any, a call is one round trip.
        self._has_patterns = has_patterns
        self._loop = loop

    @property
    def root(self) -> Path:
        return Path(self._workdir)

    def as_user(self, user: str) -> SandboxFiles:
        if not (isinstance(user, str) and user and user.isprintable()):
            raise RequestError("A user is a name or a number, as text.")
        require_user_allowed(self._policy.container, user)
        other = copy.copy(self)
        other._user = user
        other._process = self._process.for_other_users
        return other

    def resolve(self, path: AnyPath) -> str:
        self._check_read(path)
        return self._text(self._ask("resolve", path, True))

    def read_into(self, path: AnyPath, output: IO[bytes], *, limit: int = MAX_TRANSFER_BYTES) -> None:
        require_file_object(output, "write")
        with self._operation("read", path=path):
            self._check_read(path)
            redacting = self._redactor.stream() if self._redactor else None
            for piece in self._pieces(path, limit):
                output.write(redacting.feed(piece) if redacting else piece)
            if redacting:
                output.write(redacting.flush())

    def _pieces(self, path: AnyPath, limit: int) -> Iterator[bytes]:
        identity = b""
        offset = 0
        while True:
            answer = self._ask("read", path, identity, offset, _PIECE, limit)
            identity, piece = answer[:_IDENTITY_BYTES], answer[_IDENTITY_BYTES:]
            offset += len(piece)
            if offset > limit:  # The file may be growing, or may not tell its size.
                raise self._error(path, errno.EFBIG)
            yield piece
            if len(piece) < _PIECE:
                return

    def write_from(
        self, path: AnyPath, content: IO[bytes], *, mode: int | None = None, modified: float | None = None
    ) -> None:
        require_file_object(content, "read")
        with self._operation("write", path=path):
            self._check_change(path, "file")
            identity = b""
            offset = 0
            piece = content.read(_PIECE)
            while following := content.read(_PIECE):
                identity = self._ask("write", path, identity, offset, piece, None, None, is_change=True)
                offset += len(piece)
                piece = following
            # The mode comes last, since it may forbid writing.
            self._ask("write", path, identity, offset, piece, mode, modified, is_change=True)

    def read_tree(
        self, path: AnyPath, *, max_bytes: int = MAX_TRANSFER_BYTES, max_entries: int = MAX_TREE_ENTRIES
    ) -> Generator[TreePiece]:
        with self._operation("read_tree", path=path):
            self._check_read(path)
            untrusted = tree_calls.read(partial(self._ask, "read_tree", path), partial(self._error_below, path))
            pieces = bounded(well_formed(untrusted), max_bytes, max_entries)
            if self._hides:
                pieces = tree_calls.without(pieces, partial(self._is_hidden, self._real(path)))
            yield from tree_calls.redacted(pieces, self._redactor) if self._redactor else pieces

    def write_tree(self, path: AnyPath, pieces: Iterable[TreePiece]) -> None:
        with self._operation("write_tree", path=path):
            ask = partial(self._ask, "write_tree", path, is_change=True)
            tree_calls.write(self._allowed(path, well_formed(pieces)), ask, partial(self._error_below, path))

    def _allowed(self, top: AnyPath, pieces: Iterable[TreePiece]) -> Iterator[TreePiece]:
        """Only the top is resolved inside, since a round trip for each entry would be slow."""
        real = self._real(top) if self._has_patterns or self._hides else None
        for piece in pieces:
            if piece.kind in ("directory", "file", "link"):
                if not piece.path:
                    self._check_change(top, piece.kind)
                elif real and is_within(path := os.path.join(real, piece.path), self._workdir):
                    with _unless_outside():
                        self._workspace.check_write(path, piece.kind)
            yield piece

    def _is_hidden(self, top: str, below: str) -> bool:
        if not is_within(path := os.path.join(top, below), self._workdir):
            return False
        try:
            with suppress(FileError):
                self._workspace.stat(path, follow_links=False)
        except DeniedError as error:
            return error.code == "hidden"
        return False

    def _real(self, path: AnyPath) -> str:
        return os.fsdecode(self._ask("resolve", path, True))

    def _error_below(self, top: AnyPath, below: str, number: int) -> SandboxError:
        return self._error(os.path.join(top, self._redactor.text(below)) if below else top, number)

    def stat(self, path: AnyPath, *, follow_links: bool = True) -> FileStatus:
        self._check_read(path, follow=follow_links)
        found = self._entries(self._ask("describe", path, bool(follow_links)))
        if len(found) != 1:
            raise _nonsense()
        return found[0]

    def read_link(self, path: AnyPath) -> str:
        self._check_read(path, follow=False)
        return self._text(self._ask("read_link", path))

    def list(self, path: AnyPath = ".", *, depth: int = 1) -> builtins.list[FileStatus]:  # type: ignore[override]
        if not (isinstance(depth, int) and 1 <= depth <= _MAX_DEPTH):
            raise RequestError(f"A depth is from 1 to {_MAX_DEPTH:,}.")
        self._check_read(path)
        found = self._entries(self._ask("list_below", path, depth, MAX_ANSWER_BYTES))
        if self._hides:
            found = self._without_hidden(found, path)
        return sorted(found, key=lambda entry: entry.path)

    def change_attributes(self, path: AnyPath, changes: Mapping[str, str | None]) -> None:
        if not all(name.startswith("user.") and min(name + (value or "")) > "\1" for name, value in changes.items()):
            raise RequestError("The name of an attribute starts with 'user.', and it and its value are text.")
        encoded = {os.fsencode(name): None if value is None else os.fsencode(value) for name, value in changes.items()}
        with self._operation("change_attributes", path=path):
            self._check_change(path, "file")
            self._ask("change_attributes", path, encoded, is_change=True)

    def watch(self, path: AnyPath = ".", *, recursive: bool = False) -> FileWatch:
        self._require_usable()
        with self._operation("watch", path=path):
            self._check_read(path)
            process = self._process.for_a_watch(None if self._user is None else os.fsencode(self._user))
            return CommandWatch(process, self._loop, self._redactor, self._absolute(path), bool(recursive))

    def check_write(self, path: AnyPath, kind: Kind = "file") -> int:
        self._check_change(path, kind)
        answer = self._ask("count_missing", path)
        if not (answer.isdigit() and len(answer) < 10):
            raise _nonsense()
        return int(answer) if kind == "directory" else max(int(answer) - 1, 0)

    def mkdir(self, path: AnyPath) -> None:
        with self._operation("mkdir", path=path):
            self._check_change(path, "directory")
            self._ask("make_directory", path, is_change=True)

    def symlink(self, path: AnyPath, target: str, *, anywhere: bool = False) -> None:
        with self._operation("symlink", path=path, target=target):
            self._check_change(path, "link")
            self._ask("make_link", path, _encoded(target), is_change=True)

    def remove(self, path: AnyPath, *, recursive: bool = False) -> None:
        with self._operation("remove", path=path, recursive=bool(recursive)):
            self._check_names(path)
            if self._ask("remove", path, bool(recursive), os.fsencode(self._workdir), is_change=True):
                raise RequestError("The workspace and what holds it cannot be removed. Name something inside it.")

    def move(self, source: AnyPath, destination: AnyPath) -> None:
        with self._operation("move", source=source, destination=destination):
            self._check_names(source, destination)
            self._ask("move", source, self._absolute(destination), is_change=True)

    def _check_names(self, existing: AnyPath, *new_names: AnyPath) -> None:
        """For what is removed or moved. As a "link", the last part of a path is not followed."""
        kind: Kind = "link"
        if self._has_rules and self.stat(existing, follow_links=False).kind == "directory":
            kind = "directory"
        for path in (existing, *new_names):
            self._check_change(path, kind)

    def _operation(self, name: str, **arguments: AnyPath | bool) -> AbstractContextManager[None]:
        shown = as_plain(arguments)
        if self._user is not None:
            shown["user"] = self._user
        return self._recorded(f"files.{name}", shown)

    def _check_read(self, path: AnyPath, *, follow: bool = True) -> None:
        if self._hides:
            self._check(path, lambda each: self._workspace.stat(each, follow_links=follow), follow)

    def _check_change(self, path: AnyPath, kind: Kind) -> None:
        if self._policy.read_only:
            raise DeniedError("The policy has read_only = true, so nothing can be changed.", code="read_only")
        if self._has_rules:
            self._check(path, lambda each: self._workspace.check_write(each, kind), kind != "link")

    def _check(self, path: AnyPath, apply_rules: Callable[[AnyPath], object], follow: bool) -> None:
        """Apply the workspace's rules to the path, and also if it leaves the workspace and a link leads back."""
        self._require_usable()
        with _unless_outside():
            apply_rules(path)
            return
        real = os.fsdecode(self._ask("resolve", path, follow))
        with _unless_outside():
            apply_rules(real)

    def _without_hidden(self, entries: builtins.list[FileStatus], top: AnyPath) -> builtins.list[FileStatus]:
        @cache
        def shown_in(directory: str) -> set[str]:
            with suppress(DeniedError, FileError):
                return {each.name for each in self._workspace.list(directory)}
            return set()

        given = os.path.normpath(os.fsdecode(self._absolute(top)))
        real = self._real(top)
        shown = []
        for entry in entries:
            directory = Path(real, os.path.relpath(entry.path, given)).parent
            if not directory.is_relative_to(self.root) or entry.name in shown_in(str(directory)):
                shown.append(entry)
        return shown

    def _require_usable(self) -> None:
        if not runs_commands(self._policy):
            raise DeniedError(
                "The policy runs no commands, and `files` has only their rights. Use `workspace`.",
                code="commands_disabled",
            )
        if is_on_the_loop():
            raise RequestError("The methods of `files` wait for the sandbox. Call them in a thread.")

    def _absolute(self, path: AnyPath) -> bytes:
        encoded = _encoded(path)
        # No shell expands it here, so a write would make a folder named "~" in the workspace.
        if encoded == b"~" or encoded.startswith(b"~/"):
            raise RequestError(
                "`files` does not expand '~'. Write the whole path, which `echo $HOME` in the sandbox gives, "
                "or './~' for a file of that name."
            )
        return os.path.join(os.fsencode(self._workdir), encoded)

    def _ask(self, method: str, path: AnyPath, *arguments: object, is_change: bool = False) -> bytes:
        self._require_usable()
        self._process.require_open()
        user = None if self._user is None else os.fsencode(self._user)
        request = (self._absolute(path), *arguments)
        number, answer = anyio.from_thread.run(self._process.ask, method, user, request, is_change, token=self._loop)
        if number:
            raise self._error(path, number)
        return answer

    def _error(self, path: AnyPath, number: int) -> SandboxError:
        name = os.fspath(path)[:300]
        if number == _NO_SUCH_USER:
            message = f"The sandbox's /etc/passwd or /etc/group lacks {self._user!r}. Add it first."
            return RequestError(message, code="no_such_user")
        if number == _CANNOT_CHANGE_USER:
            return DeniedError(
                f'Acting as {self._user!r} needs container.user = "root", and SETUID and SETGID in '
                "container.capabilities.",
                code="cannot_change_user",
            )
        if number == errno.EFBIG:
            return FileError(f"{name!r} is too large for one call. Work on it in parts.", number)
        if number == errno.ENXIO:
            return FileError(f"{name!r} is a FIFO, socket or device. Name a regular file.", number)
        if number == errno.ESTALE:
            return FileError(f"{name!r} was replaced during the call. Try again.", number)
        if number == errno.ENOSPC:  # The usual remedy says that nothing was changed.
            return FileError(f"{name!r}: {os.strerror(number)}. Free some space and try again.", number)
        return file_error(name, number)

    def _text(self, untrusted: bytes) -> str:
        return self._redactor.text(os.fsdecode(untrusted))

    def _entries(self, untrusted: bytes) -> builtins.list[FileStatus]:
        fields = self._text(untrusted).split("\0")[:-1]
        try:
            return [_status(*fields[start : start + 6]) for start in range(0, len(fields), 6)]
        except (ValueError, TypeError, OverflowError):
            raise _nonsense() from None


def _status(path: str, target: str, owner: str, group: str, numbers: str, attributes: str) -> FileStatus:
    mode, size, nanoseconds, inode, leads_to_directory = map(int, numbers.split())
    texts = attributes.split("\x01")[:-1]
    return FileStatus(
        path="/" + os.path.normpath(path).lstrip("/"),
        kind=_KINDS.get(stat.S_IFMT(mode), "other"),
        size=size,
        mode=stat.S_IMODE(mode),
        modified=nanoseconds / 1e9,
        owner=owner,
        group=group,
        inode=inode,
        target=target or None,
        leads_to_directory=bool(leads_to_directory),
        attributes=dict(zip(texts[::2], texts[1::2], strict=True)),
    )


def _encoded(path: AnyPath) -> bytes:
    try:
        encoded = os.fsencode(path)
    except UnicodeError:
        raise RequestError(f"{path!a} is not a possible file name. Use valid Unicode.") from None
    if not encoded or b"\0" in encoded or len(encoded) > _MAX_PATH:
        raise RequestError(f"A path must have 1 to {_MAX_PATH} bytes and no NUL. The workspace root is '.'.")
    return encoded


@contextmanager
def _unless_outside() -> Iterator[None]:
    """Only a refusal by the rules counts here. Whether the file is there and may be used is found out inside."""
    try:
        yield
    except FileError:
        pass
    except DeniedError as error:
        if error.code != "outside_workspace":
            raise


def _nonsense() -> BackendError:
    return BackendError("The sandbox gave an answer about a file that makes no sense.")
