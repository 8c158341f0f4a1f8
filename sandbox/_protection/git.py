"""What protection needs to know of git's own files. git itself is never run on the host."""

import posixpath
import re
import struct
from collections.abc import Iterator

from .._workspace.rules import is_git_control

# Keys that `git init`, `clone` and everyday use write, and that make git run nothing.
_INERT_KEY = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf"
    r"|eol|safecrlf|quotepath|sparsecheckout|sparsecheckoutcone)"
    r"|user\.(name|email)|init\.defaultbranch|extensions\.(objectformat|refstorage)|(commit|tag)\.gpgsign"
    r"|remote\.(url|pushurl|fetch|tagopt|promisor|partialclonefilter|mirror)|branch\.(remote|merge|rebase)"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote)|gc\.auto|advice\.\w+|color\.\w+|submodule\.active"
)
_SECTION = re.compile(r'\[([A-Za-z]+)(?: "[^"\\\x00-\x1f]*")?\]')
_SETTING = re.compile(r"([A-Za-z][A-Za-z0-9]*)(?:[ \t]*=[ \t]*([^\\\x00-\x1f]*))?")
# Anything else could name a transport helper, which is a program.
_PLAIN_REMOTE = re.compile(r"(?!.*::)((https?|ssh|git|file)://[^-].*|\w[\w.@-]*(:[^/].*)?|[./].*)")
_REFERENCE = re.compile(rb'(?im)^[ \t]*(?:\[[^\]\n]*\][ \t]*)?(hookspath|path)[ \t]*=[ \t]*"?([^"#;\r\n]+)')


def is_inert_config(content: bytes) -> bool:
    """Whether every line is plainly harmless. What this simple grammar cannot read counts as harmful."""
    section = ""
    for raw in content.decode("latin-1").split("\n"):
        line = raw.strip(" \t\r")
        if not line or line[0] in "#;":
            continue
        if header := _SECTION.fullmatch(line):
            section = header[1]
            continue
        setting = _SETTING.fullmatch(line)
        if not setting or not _INERT_KEY.fullmatch(key := f"{section}.{setting[1]}".lower()):
            return False
        if key.endswith(("url", ".remote")) and not _PLAIN_REMOTE.fullmatch((setting[2] or "").replace('"', "")):
            return False
    return True


def is_inert_file(path: str, content: bytes, workspace: str) -> bool:
    """Whether a file that a command has created in a protected place is one that git makes and that runs nothing."""
    directory, _, name = path.rpartition("/")
    if name == ".git":
        found = re.fullmatch(rb"gitdir: ((?:\.\./)*|/)((?:(?!\.\./)[^\n/]+/)*[^\n/]+)\n?", content)
        target = posixpath.normpath(posixpath.join(workspace, directory, _text(found[1] + found[2]))) if found else ""
        # The directory that it names must be one whose own configuration is watched.
        return not content or (
            target.startswith(workspace + "/") and is_git_control(target[len(workspace) :] + "/config")
        )
    if not is_git_control(path):
        return False
    if name == "commondir":
        return content == b"../..\n" and posixpath.dirname(directory).endswith(".git/worktrees")
    return name in ("config", "config.worktree") and is_inert_config(content)


def referenced_paths(config_path: str, content: bytes) -> Iterator[str]:
    """The hook directories and included files that a configuration names."""
    git_directory = posixpath.dirname(config_path)
    for key, value in _REFERENCE.findall(content):
        base = git_directory if key.lower() == b"path" else posixpath.dirname(git_directory)
        if not value.startswith(b"~"):
            yield posixpath.join(base, _text(value.strip()))


def tracked_paths(index: bytes, hash_size: int) -> Iterator[str]:
    """The paths in an index file of version 2, 3 or 4. Raises ValueError if it is something else."""
    try:
        signature, version, count = struct.unpack_from("!4sII", index)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("not an index")
        position, name = 12, b""
        for _ in range(count):
            start = position
            position += 40 + hash_size
            position += 4 if index[position] & 0x40 else 2
            kept = b""
            if version == 4:  # each name starts with a count of bytes to drop from the one before
                dropped = index[position] & 0x7F
                while index[position] & 0x80 and dropped < 1 << 20:
                    position += 1
                    dropped = (dropped + 1) << 7 | index[position] & 0x7F
                kept, position = name[: len(name) - dropped], position + 1
            end = index.index(b"\0", position)
            if len(name := kept + index[position:end]) > 4096:
                raise ValueError("a name is too long")
            position = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
            yield _text(name)
    except (struct.error, IndexError):
        raise ValueError("cut short") from None


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
