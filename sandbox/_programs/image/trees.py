"""Removes, measures or flushes a tree in which nothing runs, however deep it is and whoever owns its files."""

import os

from .. import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_BLOCK_BYTES = 512  # The unit of st_blocks.


def main(namespace: str, action: str, top: str) -> None:
    kernel.join(namespace)
    if action == "remove":
        remove(top)
    elif action == "flush":
        kernel.call("syncfs", os.open(top, _DIRECTORY))
    else:
        os.write(1, b"%d" % _bytes_on_disk(top))


def remove(top: str) -> None:
    for parent, name, is_directory in _inside_out(top):
        if is_directory:
            os.rmdir(name, dir_fd=parent)
        else:
            os.unlink(name, dir_fd=parent)
    os.rmdir(top)


def _bytes_on_disk(top: str) -> int:
    blocks = 0
    for parent, name, _ in _inside_out(top):
        status = os.lstat(name, dir_fd=parent)
        blocks += status.st_blocks // (status.st_nlink if not _is_directory(status) else 1)
    return blocks * _BLOCK_BYTES


def _is_directory(status: os.stat_result) -> bool:
    return status.st_mode & 0o170000 == 0o040000


def _inside_out(top: str) -> "Iterator[tuple[int, str, bool]]":
    """Each entry's parent, its name, and whether it is a directory. A directory comes after its content.

    One directory is open at a time, and `..` leads back, so no depth is too great. That is safe only because
    no command is alive that could move a directory meanwhile.
    """
    current = os.open(top, _DIRECTORY)
    levels = [("", _listing(current))]
    while True:
        own_name, remaining = levels[-1]
        if remaining:
            name, is_directory = remaining.pop()
            if is_directory:
                current = _step(current, name)
                levels.append((name, _listing(current)))
            else:
                yield current, name, False
            continue
        levels.pop()
        if not levels:
            os.close(current)
            return
        current = _step(current, "..")
        yield current, own_name, True


def _step(directory: int, name: str) -> int:
    entered = os.open(name, _DIRECTORY, dir_fd=directory)
    os.close(directory)
    return entered


def _listing(directory: int) -> list[tuple[str, bool]]:
    with os.scandir(directory) as entries:
        return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
