"""Sets up one tree's mounts before a sandbox starts, and removes them afterwards. `Checker.arm` has the order."""

import stat
from functools import partial

from .._base.errors import PolicyError
from .._base.places import is_within
from .._trees.read import MAX_LOADED_BYTES
from .._workspace.mounts import Mount, pinned
from .._workspace.paths import is_below, join
from .check import Check
from .placement import TOO_MUCH, Placement
from .protected_tree import MAX_ORIGINALS, ProtectedTree

# All originals of a tree are kept in memory.
_MAX_TOTAL_ORIGINALS = 10 * MAX_ORIGINALS
_MAX_TOTAL_BYTES = 4 * MAX_LOADED_BYTES


def make_placeholders(tree: ProtectedTree, *, shadows: bool) -> None:
    """`shadows` is False once the engine has turned out not to see the state directory."""
    if not shadows:
        tree.options = tree.options._replace(shadows=False)
    if tree.options.shadows and not tree.options.read_only:
        tree.shadows.make_placeholders()


def add_shadows(tree: ProtectedTree) -> Placement:
    """Choose the mounts, and fill the shadows. No command may have run since the last check."""
    _require_room_for_originals(tree)
    _require_enforceable(tree)
    placement = Placement(tree.root, tree.rules, tree.index, tree.options)
    if tree.options.mounts:
        git_directories = tree.git_directories()
        clones = [path for path in git_directories if _is_disposable_clone(tree, path)]
        must_stay_removable = partial(tree.must_stay_removable, clones=clones)
        placement.choose(git_directories, tree.too_large, must_stay_removable, partial(_may_shadow_file, tree))
        placement.require_few()
    for mount in placement.mounts.values():
        tree.mounts.add(mount)
    tree.shadows.add_all(placement)
    return placement


def add_repositories(tree: ProtectedTree, placement: Placement, check: Check) -> list[Mount]:
    """The last step. Returns all of the tree's mounts, with absolute paths."""
    object_stores = []
    for path in placement.repositories:
        inner, *borrowed = tree.repositories.mount(path, check)
        tree.mounts.add(inner)
        object_stores += borrowed
    mounts = _with_pins(tree)
    for mount in mounts:
        if mount.path not in tree.mounts.by_path:
            tree.mounts.add(mount)
    tree.saves.follow_mounts()
    tree.is_armed = True
    tree.watch_repositories(Check())
    tree.needs_new_mounts = False
    tree.exposed = None
    tree.needs_saving = True

    absolute = [mount._replace(path=tree.absolute(mount.path)) for mount in (*mounts, *object_stores)]
    inside = [mount for mount in absolute if is_within(mount.path, tree.top)]
    # The top has a mount already, as a grant. Only a shadow takes the place of that.
    return [mount for mount in inside if mount.shadow or mount.path != tree.top]


def _with_pins(tree: ProtectedTree) -> list[Mount]:
    """The tree's mounts, and one for each folder above them, so that no command can rename a mount away."""
    if tree.options.read_only:  # Nothing can be renamed there.
        return sorted(tree.mounts.by_path.values())
    return pinned(tree.mounts.by_path)


def remove_mounts(tree: ProtectedTree, check: Check) -> None:
    tree.is_armed = False
    tree.originals.replanted = None
    tree.shadows.remove_all(check)
    tree.repositories.drop()
    tree.mounts.clear()
    tree.saves.follow_mounts()


def _require_room_for_originals(tree: ProtectedTree) -> None:
    originals = tree.originals.entries
    if not tree.options.mounts:
        # Without a mount, a path is protected only if it can be put back.
        unknown = [path for path, entry in originals.items() if entry.content is None and entry.mode & stat.S_IRUSR]
        without_copy = [*(tree.too_large - tree.own_code), *unknown]
        if without_copy:
            raise PolicyError(
                f"{without_copy[0]!r} is too large to keep a copy of, or unreadable. Install bubblewrap. {TOO_MUCH}"
            )
    total_bytes = sum(len(entry.content or b"") for entry in originals.values())
    if len(originals) > _MAX_TOTAL_ORIGINALS or total_bytes > _MAX_TOTAL_BYTES:
        raise PolicyError(f"The protected paths are too large to keep copies of. {TOO_MUCH}")


def _require_enforceable(tree: ProtectedTree) -> None:
    if tree.ignores_case and (tree.rules.hides or tree.options.prevent):
        rule = "filesystem.hidden" if tree.rules.hides else 'filesystem.protection = "prevent"'
        raise PolicyError(
            f"{tree.top} ignores letter case, so another spelling of a name gets past a mount, and {rule} "
            "cannot be enforced. Move the workspace to a file system that minds case, or relax that rule.",
            code="unenforceable_policy",
        )


def _may_shadow_file(tree: ProtectedTree, path: str) -> bool:
    return tree.has_original_file(path) and tree.shadows.may_shadow(path, False)


def _is_disposable_clone(tree: ProtectedTree, git_directory: str) -> bool:
    """Whether a sandbox made this repository, and it holds nothing that a command could not put there again."""
    if tree.options.prevent or git_directory == join(tree.index.top, ".git"):
        return False
    if not tree.registry.ledger.was_made(tree.absolute(git_directory)):
        return False
    return all(
        tree.filter.is_harmless(tree.absolute(path), entry)
        for path, entry in tree.originals.entries.items()
        if is_below(path, git_directory)
    )
