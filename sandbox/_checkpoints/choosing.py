"""Chooses a new checkpoint's scope, and scans under it.

Only a scan tells what is ignored, and only then can one ask which of that to save all the same. So the first scan
guesses that the answer is the last checkpoint's, and a second follows only if it was not.
"""

import stat
from dataclasses import replace

from .._trees.read import status_at
from .._trees.scan import Scan, scan
from .._trees.scope import Scope
from .._trees.store import Store
from .._trees.visits import VisitCache
from .._trees.watch import Stamp, settled_stamp
from .._workspace.checkout import Checkout
from .._workspace.files import Access
from .._workspace.paths import ancestors
from .saved import KIND, Saved
from .small import small_files


class LastCheckout:
    """Reading a repository's settings and index is a sixth of a checkpoint's time when nothing has changed."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._stamp: Stamp | None = None
        self._checkout: Checkout | None = None

    def current(self) -> Checkout | None:
        # git replaces those files by renaming, which changes the directory. A `.git` file says nothing of them.
        status = status_at(self._access.root, ".git")
        stamp = settled_stamp(status) if status and stat.S_ISDIR(status.st_mode) else None
        if stamp is None or stamp != self._stamp:
            self._checkout = Checkout.at(self._access, "")
            self._stamp = stamp
        return self._checkout


def scan_as_git_would(
    access: Access, store: Store, checkout: Checkout | None, include_ignored: bool, cache: VisitCache | None
) -> tuple[Scope, Scan]:
    """Cover what `git status` does: all that is tracked, and all else that no ignore rule names."""
    scope = _new_scope(access, store, checkout, include_ignored)
    newest = store.newest(KIND)
    if checkout and newest:
        scope.tracked_ignored = _scope_if_whole(store, Saved.of(newest)).tracked_ignored
    if cache:
        # After another's checkpoint or a prune, the cached visits may follow other rules or name objects that are gone.
        cache.begin(afresh=newest is None or newest.name != cache.checkpoint)
    found = scan(access.root, store, scope, learn=True, cache=cache)

    tracked = _tracked_among(checkout, _outermost_ignored(scope, found))
    if tracked != scope.tracked_ignored:
        scope = _unlearned(scope, tracked_ignored=tracked, small_ignored=[])
        if cache:
            cache.begin(afresh=True)
        found = scan(access.root, store, scope, learn=True, cache=cache)
    return scope, found


def scan_with_small_files(access: Access, store: Store, latest: Saved | None) -> tuple[Scope, Scan]:
    """Also cover the ignored files that `small.py` chooses. `latest` is the last checkpoint of this sort."""
    checkout = Checkout.at(access, "")
    scope = _new_scope(access, store, checkout, include_ignored=False)
    if latest:
        guess = _scope_if_whole(store, latest)
        scope.tracked_ignored = guess.tracked_ignored
        scope.small_ignored = guess.small_ignored
    found = scan(access.root, store, scope, learn=True)

    ignored = _outermost_ignored(scope, found)
    tracked = _tracked_among(checkout, ignored)
    small = small_files(access.root, ignored)
    if tracked != scope.tracked_ignored or small.files != scope.small_ignored:
        scope = _unlearned(scope, tracked_ignored=tracked, small_ignored=small.files)
        found = scan(access.root, store, scope, learn=True)
    left_out = {path: stamp for path, stamp in found.left_out.items() if path not in small.whole}
    return scope, found._replace(left_out=left_out)


def _new_scope(access: Access, store: Store, checkout: Checkout | None, include_ignored: bool) -> Scope:
    scope = Scope(include_ignored, sorted(access.rules.exact), [*access.rules.protected_patterns])
    if checkout:
        scope.excludes = [store.put(content) for content in checkout.exclude_files() if content]
    return scope


def _scope_if_whole(store: Store, saved: Saved) -> Scope:
    """A damaged checkpoint must not prevent the next one."""
    if store.has(saved.scope):
        return saved.read_scope(store)
    return Scope(False, [], [])


def _unlearned(scope: Scope, *, tracked_ignored: list[str], small_ignored: list[str]) -> Scope:
    """For another scan, which learns the ignore files and repositories anew."""
    return replace(
        scope, ignore_files={}, repositories={}, tracked_ignored=tracked_ignored, small_ignored=small_ignored
    )


def _outermost_ignored(scope: Scope, found: Scan) -> set[str]:
    """A directory's path ends in a slash. The guessed files were saved, and so are not among what was left out."""
    ignored = set(found.left_out)
    for path in (*scope.tracked_ignored, *scope.small_ignored):
        if not any(f"{above}/" in found.left_out for above in ancestors(path)):
            ignored.add(path)
    return ignored


def _tracked_among(checkout: Checkout | None, ignored: set[str]) -> list[str]:
    tops = [path.rstrip("/") for path in ignored if path.rpartition("/")[2] != ".git"]
    if checkout is None:
        return []
    return sorted({path for top in tops for path in checkout.tracked_at(top)})
