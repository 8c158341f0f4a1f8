"""The person's side of held commits: showing them, and accepting or dropping them."""

import os
from contextlib import AbstractContextManager, closing, suppress

from .._git.layout import Layout
from .._git.program import GitError
from .._trees.write import write_path
from .._workspace.paths import join
from .._workspace.resolver import Root
from .exchange.changes import SUBMODULE, FileDiff, changes_between
from .exchange.directory import SYMBOLIC, Stashed
from .exchange.fetch import opened_host
from .exchange.gate import as_a_file, blobs_of
from .exchange.held import held_reference, short_name
from .exchange.host import OURS, STASH, HostRepository, Move, checkouts_of
from .exchange.listings import entries_of, index_info
from .exchange.references import is_head, is_id, side_name
from .review import approve, load_unless_placeholder
from .set_aside import Held, drop

_MAX_SHOWN_COMMITS = 20
_MAX_SHOWN_BYTES = 1 << 20
# A command could use attributes to make a change look binary or to run a program, or hide one in a merge.
_PATCH_OPTIONS = ("--patch", "--cc", "--no-ext-diff", "--no-textconv", "--text", "--full-history")


def _opened_repository(held: Held) -> AbstractContextManager[HostRepository]:
    return opened_host(str(held.root), str(held.workspace))


def is_in_history(held: Held) -> bool:
    """Whether the person has the commit by now, on the same reference."""
    with _opened_repository(held) as host:
        present = host.references(checkouts_of(host)).get(held.path)
        return bool(present and is_id(present) and host.is_ancestor(str(held.commit), present))


def describe(held: Held) -> str:
    """The commits, and their changes to the paths for which they are held."""
    # These are the commits that none of the person's own references leads to.
    new_commits = (str(held.commit), "--not", f"--exclude={OURS}*", "--all")
    with _opened_repository(held) as host:
        log = host.git.read("log", f"--max-count={_MAX_SHOWN_COMMITS}", "--format=%h %s", *new_commits, "--")
        patch = host.git.read("log", *_PATCH_OPTIONS, "--format=%h %s", *new_commits, "--", *held.paths)
    if len(patch) > _MAX_SHOWN_BYTES:
        patch = f"Too large to show; run: git log -p {held_reference(held)}\n".encode()
    return (b"Commits:\n" + log + b"Their changes to protected paths:\n" + patch).decode(errors="backslashreplace")


def accept(held: Held) -> str:
    """Returns what was done."""
    commit = str(held.commit)
    with _opened_repository(held) as host:
        if held.path == STASH:
            subject = host.git.read("log", "-1", "--format=%s", commit, "--").decode(errors="replace").strip()
            host.push_stash(Stashed(commit, "", subject))
            reference = STASH
        else:
            reference = _move_reference(host, held)
        _release(host, held)
    return f"{short_name(reference)} is at {commit[:7]}"


def _move_reference(host: HostRepository, held: Held) -> str:
    """Returns the reference that now names the commit. That is a new branch if the person has moved theirs."""
    commit = str(held.commit)
    references = host.references(checkouts_of(host))
    reference = held.path
    present = references.get(reference)
    if present is not None and _would_lose_commits(host, held, present):
        reference = side_name(reference, commit)
        present = None
    for checkout in checkouts_of(host):
        head = join(checkout, "HEAD")
        if reference == head or references.get(head) == SYMBOLIC + reference:
            _check_out(host, checkout, held)
    if is_head(reference):
        host.set(reference, commit, "accepted")
    else:
        host.move([Move(reference, present, commit)], "accepted")
    return reference


def _would_lose_commits(host: HostRepository, held: Held, present: str) -> bool:
    is_unmoved = held.base is not None and present == held.base.decode()
    return not is_unmoved and not (is_id(present) and host.is_ancestor(present, str(held.commit)))


def _check_out(host: HostRepository, checkout: str, held: Held) -> None:
    """Only the protected files are left to write, since the others are in the work tree and the index already."""
    work_tree = _work_tree_of(host, checkout, held)
    if work_tree is None:
        return
    git = host.git_in(checkout, work_tree)
    head = join(checkout, "HEAD")
    old_commit = host.resolve([head]).get(head)
    changes = [change for change in changes_between(host, old_commit, str(held.commit)) if change.path in held.paths]
    index_lines = git.read("ls-files", "--stage", "-z").split(b"\0")
    staged = entries_of(index_lines, [change.path for change in changes])
    new_stages = {}
    for change in changes:
        if staged[change.path].get(0) == change.before:  # Otherwise the person has staged a version, which stays.
            new_stages[change.path] = {0: change.after} if change.after else {}
    git.write("update-index", "-z", "--index-info", stdin=index_info(new_stages, host.no_object))
    with closing(Root(work_tree)) as root:
        for change in changes:
            _write_file(host, root, change)


def _work_tree_of(host: HostRepository, checkout: str, held: Held) -> str | None:
    layout = Layout()
    known = [layout.of(host.files.path)]
    if around_workspace := layout.around(str(held.workspace)):
        known.append(around_workspace)
    git_directory = host.files.below(checkout).path
    for repository in layout.family(known):
        if repository.git_directory == git_directory and repository.work_tree:
            return repository.work_tree
    return None


def _write_file(host: HostRepository, root: Root, change: FileDiff) -> None:
    present = load_unless_placeholder(root, change.path)
    blobs = blobs_of(present, host.object_format) if present else [None]
    if change.before not in blobs:
        return  # The person has changed the file, and their version stays.
    if change.after is None:
        write_path(root, change.path, None)
    elif change.after.mode != SUBMODULE:
        entry = as_a_file(host, change.after, has_crlf=change.before != blobs[0])
        if entry.content is not None:
            approve(f"{root.path}/{change.path}", entry)
            write_path(root, change.path, entry)


def discard(held: Held) -> None:
    """git's log of deleted commits keeps it for a while longer."""
    if not os.path.isdir(str(held.root)):
        drop(held)
        return
    with _opened_repository(held) as host:
        with suppress(GitError):  # Its objects may have gone with the reference that kept them.
            host.remember({short_name(held.path): str(held.commit)})
        _release(host, held)


def _release(host: HostRepository, held: Held) -> None:
    """Take it off the list, and remove the reference that kept its objects."""
    drop(held)
    host.set(held_reference(held), None, "")
