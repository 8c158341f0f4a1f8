"""What the exchange needs from the rest of protection."""

from collections.abc import Callable, Iterable
from typing import Protocol

from ..._git.config import Setting
from ..check import Check
from .changes import Blob
from .directory import GitDirectory
from .gate import Gate
from .host import HostRepository
from .index import SkippedFiles


class Surroundings(Protocol):
    """Work trees and git directories are given as absolute paths on the host."""

    @property
    def sends(self) -> bool:
        """False for a private view, whose commits come out only when they are applied."""

    def gate_for(self, host: HostRepository, git_directory: str, work_trees: Callable[[], Iterable[str]]) -> Gate: ...

    def shares(self, work_tree: str) -> bool:
        """Whether commands work in this directory of the host."""

    def seen_at(self, path: str) -> str:
        """Where commands see this path of the host."""

    def work_tree_of(self, git_directory: str) -> str | None: ...

    def is_safe_place(self, git_directory: str, setting: Setting, value: str) -> bool: ...

    def return_borrowed(self, repository: GitDirectory) -> None:
        """Give a clone its own copy of the objects that the repository it came from had only borrowed."""

    def mounted_files(self, work_tree: str) -> SkippedFiles:
        """The files there that git inside could not replace, whether or not it tracks them."""

    def follow(
        self, work_tree: str, path: str, before: Blob | None, after: Blob | None, gate: Gate, check: Check
    ) -> None:
        """Write a skipped file as the index now names it."""
