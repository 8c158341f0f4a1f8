"""Changes that the host may later run or obey, or that are easy to overlook in a diff."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from functools import cache

from .._base.errors import DeniedError, FileError
from .._base.host_programs import FLAGGED
from .._base.places import is_within
from .._workspace.files import Access
from .._workspace.paths import ancestors
from .._workspace.rules import BUILT_IN, is_git_control, is_inside_git, is_repository
from .changes import Flag, FlagKind
from .compare import Difference
from .entry import Entry, Tree
from .store import Store

_CI = re.compile(
    r"(?:^|/)(?:\.(?:github|gitea|forgejo)/(?:workflows|actions)|\.circleci|\.buildkite|\.woodpecker|jenkinsfile"
    r"|(?:\.gitlab-ci|\.travis|\.drone|\.woodpecker|\.?appveyor|azure-pipelines|bitbucket-pipelines|cloudbuild)\.ya?ml)"
    r"(?:/|\Z)"
)
# Those that are protected are so only at the root.
_OBEYED = "|".join(re.escape(path).replace(r"\*", "[^/]*") for path in (*BUILT_IN, *FLAGGED))
_AUTO_RUN = re.compile(rf"(?:^|/)(?:{_OBEYED})(?:/|\Z)")
_REASONS: dict[FlagKind, str] = {
    "git_control": "git on the host runs or obeys it",
    "bare_repository": "part of a bare repository, whose configuration git obeys in that directory",
    "protected": "the policy protects it",
    "auto_run": "an agent, editor or shell that is started in that directory runs or obeys it",
    "ci_workflow": "CI runs it, often with secrets",
    "ignore_rules": "it decides what git and later checkpoints leave out",
    "set_id": "it runs with its owner's or group's rights",
    "outward_link": "the link leads outside the workspace",
    "special_file": "a FIFO, socket or device",
    "unsaved": "too large, too deep or unreadable: its content is neither shown nor rolled back",
    "repository_gone": "a repository was moved or deleted, and checkpoints do not hold its history",
}


def names_in_tree(store: Store, now: Tree) -> Callable[[str], set[str]]:
    subdirectories: dict[str, set[str]] = {}
    for path in now:
        parent, _, name = path.rpartition("/")
        subdirectories.setdefault(parent, set()).add(name.lower())

    def names(directory: str) -> set[str]:
        if (entry := now.get(directory)) is None:
            return set()
        found = {name.lower() for name in store.entries(entry.digest)} | subdirectories.get(directory, set())
        # Where files are left out, these may be among them.
        return found | {"objects", "refs"} if entry.partial and "config" in found else found

    return names


class Flagger:
    def __init__(self, access: Access, store: Store, names_in: Callable[[str], set[str]]) -> None:
        """`names_in` gives the entries that a directory has now, in small letters."""
        self._access = access
        self._store = store
        self._names_in = names_in
        self._is_bare = cache(self._looks_bare)

    def flags(self, difference: Difference) -> tuple[Flag, ...]:
        return tuple(Flag(kind=kind, reason=_REASONS[kind]) for kind in self._kinds(difference))

    def _kinds(self, difference: Difference) -> Iterator[FlagKind]:
        path, _, new = difference
        entry = difference.entry
        folded = path.lower()
        name = folded.rpartition("/")[2]
        is_link = entry.is_link
        if is_git_control(path) or name == ".git" or (is_link and is_inside_git(path)):
            yield "git_control"
        elif self._access.rules.is_protected(path, entry.is_directory, is_link=is_link):
            yield "protected"
        elif _AUTO_RUN.search(folded):
            yield "auto_run"
        if new and any(self._is_bare(directory) for directory in ("", *ancestors(path))):
            yield "bare_repository"
        if _CI.search(folded + "/workflows" if is_link else folded):  # a link can stand in for .github itself
            yield "ci_workflow"
        if name == ".gitignore":
            yield "ignore_rules"
        if new and stat.S_ISREG(new.mode) and new.mode & (stat.S_ISUID | stat.S_ISGID):
            yield "set_id"
        if new and is_link and self._leads_outside(path, new):
            yield "outward_link"
        if new and stat.S_IFMT(new.mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            yield "special_file"
        if difference.is_unsaved:
            yield "unsaved"
        if name == ".git" and not new and entry.partial:
            yield "repository_gone"

    def _looks_bare(self, directory: str) -> bool:
        return directory.lower().rpartition("/")[2] != ".git" and is_repository(self._names_in(directory))

    def _leads_outside(self, path: str, link: Entry) -> bool:
        root = self._access.root
        try:
            with root.locate(path):
                return False
        except DeniedError:
            return True
        except FileError:  # it leads nowhere today, which may change
            target = os.fsdecode(b"".join(self._store.content(link))) if link.digest else "/"
            return not is_within(os.path.normpath(os.path.join(root.path, os.path.dirname(path), target)), root.path)
