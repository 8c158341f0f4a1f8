"""Which workspace paths are protected or hidden. No I/O.

Names are compared without regard to case, since the host's file system may do the same.
"""

import re
from collections.abc import Iterable

from .._policy.sections import Filesystem
from .operations import ancestors
from .patterns import Patterns

# What the host's agents, editors, shells and hook managers run or obey, from the workspace root.
BUILT_IN = (
    *(f".claude/{name}" for name in ("tools", "hooks", "commands", "agents", "skills")),
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".codex/tools",
    ".codex/config.toml",
    ".codex/hooks.json",
    ".xcsh",
    ".cursor/mcp.json",
    ".cursor/hooks.json",
    ".gemini/settings.json",
    ".mcp.json",
    *(f".vscode/{name}.json" for name in ("settings", "tasks", "launch", "mcp")),
    ".zed/settings.json",
    ".zed/tasks.json",
    ".idea/runconfigurations",
    ".idea/startup.xml",
    ".devcontainer",
    ".envrc",
    ".husky",
    ".pre-commit-config.yaml",
    "lefthook.yml",
)
_GIT_CONTROL = re.compile(
    r"(?:^|/)\.git/(?:modules/(?:(?!refs/|logs/)[^/]+/)+|worktrees/[^/]+/)?"
    r"(?:config|config\.worktree|commondir|hooks)(?:/|\Z)"
)
_INSIDE_GIT = re.compile(r"(?:^|/)\.git(?:/|\Z)")


def is_git_control(path: str) -> bool:
    """A repository's hooks or configuration, or a file that redirects them."""
    return bool(_GIT_CONTROL.search(path.lower()))


def is_inside_git(path: str) -> bool:
    return bool(_INSIDE_GIT.search(path.lower()))


def _folded(patterns: Iterable[str]) -> Patterns:
    return Patterns(pattern.lower() for pattern in patterns)


class PathRules:
    def __init__(self, filesystem: Filesystem) -> None:
        self._protected = _folded(filesystem.protected)
        self.protected_patterns = filesystem.protected
        self._unprotected = _folded(filesystem.unprotect)
        self._hidden = _folded(filesystem.hidden)
        self._hidden_if_untracked = _folded(filesystem.hidden_if_untracked)
        self.hides = bool(self._hidden or self._hidden_if_untracked)
        self.has_patterns = self.hides or bool(self._protected)
        self.tracked: set[str] = set()  # exempt from hidden_if_untracked
        self.hidden_aliases: set[str] = set()  # other names, by link, of what is hidden
        self.exact: set[str] = set()
        self.on_the_way: set[str] = set()  # the directories above the exact paths
        for path in BUILT_IN:
            self.protect(path)

    def protect(self, path: str) -> bool:
        """Protect one more exact path, as a built-in. Returns whether it is new."""
        folded = path.lower()
        if not folded or folded in self.exact or self._unprotected.covers(folded, True):
            return False
        self.exact.add(folded)
        self.on_the_way.update(ancestors(folded))
        return True

    def is_protected(self, path: str, is_directory: bool, *, is_link: bool = False) -> bool:
        folded = path.lower()
        if self._protected.covers(folded, is_directory):
            return True
        built_in = (
            folded in self.exact
            or not self.exact.isdisjoint(ancestors(folded))
            or is_git_control(folded)
            # With a HEAD of its own the root would pass for a bare repository, whose configuration is ./config.
            or path == "HEAD"
            # A file or link in the place of such a directory could lead the host anywhere.
            or (not is_directory and (folded in self.on_the_way or folded.rpartition("/")[2] == ".git"))
            or (is_link and is_inside_git(folded))
        )
        return built_in and not self._unprotected.covers(folded, is_directory)

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        if not self.hides:
            return False
        return (
            self.must_hide(path, is_directory)
            or (path not in self.tracked and self._hidden_if_untracked.covers(path.lower(), is_directory))
            or not self.hidden_aliases.isdisjoint([path, *ancestors(path)])
        )

    def patterns_may_match(self, lines: str) -> bool:
        """Whether the operator's patterns could match any of these paths; see `Patterns.may_match`."""
        folded = lines.lower()
        return any(each.may_match(folded) for each in (self._protected, self._hidden, self._hidden_if_untracked))

    def must_hide(self, path: str, is_directory: bool) -> bool:
        return self._hidden.covers(path.lower(), is_directory)
