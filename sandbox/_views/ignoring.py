"""What git ignores in a view."""

from functools import cache

from .._trees.read import load
from .._workspace.checkout import Checkout
from .._workspace.files import Access
from .._workspace.ignore import Ignores
from .._workspace.paths import join, parent_of
from .._workspace.resolver import Root
from .._workspace.rules import PathRules


class HostIgnores:
    """What git ignores, by the host's own files, so that a command cannot keep a change out of sight."""

    def __init__(self, source: Root, rules: PathRules) -> None:
        self._source = source
        self.checkout = Checkout.at(Access(source, rules, read_only=True), "")
        self._rules_in = cache(self._read_rules)
        self._ignores_directory = cache(self._judge_directory)

    def ignores(self, path: str, is_directory: bool) -> bool:
        parent = parent_of(path)
        return self._ignores_directory(parent) or self._rules_in(parent).ignores(path, is_directory)

    def leaves_out(self, path: str, is_directory: bool) -> bool:
        """Whether `git status` would: it is ignored, and not tracked."""
        return self.ignores(path, is_directory) and not (self.checkout and self.checkout.tracks(path))

    def _judge_directory(self, path: str) -> bool:
        return path != "" and self.ignores(path, True)

    def _read_rules(self, directory: str) -> Ignores:
        if directory:
            outer = self._rules_in(parent_of(directory))
        elif self.checkout:
            outer = self.checkout.ignores()
        else:
            outer = Ignores()
        own = load(self._source, join(directory, ".gitignore"))
        if own is None or own.text is None:
            return outer
        return outer.below(directory, own.text)
