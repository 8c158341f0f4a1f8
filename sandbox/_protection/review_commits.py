"""The person's side of held commits: showing them, and accepting or dropping them."""

import os
from contextlib import closing, suppress

from .._git.layout import Layout
from .._git.program import GitError
from .._trees.read import load, status_at
from .._trees.write import write_path
from .._workspace.operations import is_placeholder
from .._workspace.paths import join
from .._workspace.resolver import Root
from .exchange.changes import SUBMODULE, Change, changes_between
from .exchange.directory import SYMBOLIC, Stashed
from .exchange.gate import as_a_file, blobs_of
from .exchange.holding import keeper, short
from .exchange.host import OURS, STASH, HostRepository, Move
from .exchange.index import entries_of, index_info
from .exchange.once import checkouts_of, opened_host
from .exchange.references import is_head, is_id, side_name
from .review import approve
from .set_aside import Held, drop

_SHOWN_COMMITS = 20
_MAX_SHOWN_BYTES = 1 << 20


def _new_commits(held: Held) -> list[str]:
    """git's words for what the person's own references do not lead to."""
    return [str(held.commit), "--not", f"--exclude={OURS}*", "--all"]


def is_in_history(held: Held) -> bool:
    """The person has it by now, on the same reference."""
    with opened_host(str(held.root), str(held.workspace)) as host:
        present = host.references(checkouts_of(host)).get(held.path)
        return bool(present and is_id(present) and host.is_ancestor(str(held.commit), present))


def describe(held: Held) -> str:
    """The commits, and their changes to the paths for which they are held."""
    with opened_host(str(held.root), str(held.workspace)) as host:
        log = host.git.read("log", f"--max-count={_SHOWN_COMMITS}", "--format=%h %s", *_new_commits(held), "--")
        options = ("--patch", "--cc", "--no-ext-diff", "--no-textconv", "--text", "--full-history", "--format=%h %s")
        patch = host.git.read("log", *options, *_new_commits(held), "--", *held.paths)
    if len(patch) > _MAX_SHOWN_BYTES:
        patch = f"Too large to show; run: git log -p {keeper(held)}\n".encode()
    return (b"Commits:\n" + log + b"Their changes to protected paths:\n" + patch).decode(errors="backslashreplace")


def accept(held: Held) -> str:
    """Returns what was done."""
    commit = str(held.commit)
    with opened_host(str(held.root), str(held.workspace)) as host:
        references = host.references(checkouts_of(host))
        name, present = held.path, references.get(held.path)
        if name == STASH:
            subject = host.git.read("log", "-1", "--format=%s", commit, "--").decode(errors="replace").strip()
            host.push_stash(Stashed(commit, "", subject))
        else:
            is_unmoved = present == (held.base and held.base.decode())
            if not (is_unmoved or present is None or (is_id(present) and host.is_ancestor(present, commit))):
                name, present = side_name(name, commit), None
            for checkout in checkouts_of(host):
                head = join(checkout, "HEAD")
                if name == head or references.get(head) == SYMBOLIC + name:
                    _check_out(host, checkout, held)
            if is_head(name):
                host.set(name, commit, "accepted")
            else:
                host.move([Move(name, present, commit)], "accepted")
        _release(host, held)
    return f"{short(name)} is at {commit[:7]}"


def _check_out(host: HostRepository, checkout: str, held: Held) -> None:
    """The commits' other files are in the work tree and the index already. Those of the person's own stay."""
    layout = Layout()
    members = layout.family([layout.of(host.files.path), *filter(None, [layout.around(str(held.workspace))])])
    work_trees = (each.work_tree for each in members if each.git_directory == host.files.below(checkout).path)
    if (work_tree := next(filter(None, work_trees), None)) is None:
        return
    git = host.git_in(checkout, work_tree)
    old = host.resolve([join(checkout, "HEAD")]).get(join(checkout, "HEAD"))
    changes = [each for each in changes_between(host, old, str(held.commit)) if each.path in held.paths]
    staged = entries_of(git.read("ls-files", "--stage", "-z").split(b"\0"), [each.path for each in changes])
    entries = {
        each.path: {0: each.after} if each.after else {} for each in changes if staged[each.path].get(0) == each.before
    }
    git.write("update-index", "-z", "--index-info", stdin=index_info(entries, host.no_object))
    with closing(Root(work_tree)) as root:
        for change in changes:
            _write_file(host, root, change)


def _write_file(host: HostRepository, root: Root, change: Change) -> None:
    status = status_at(root, change.path)
    present = None if status and is_placeholder(status) else load(root, change.path)
    blobs = blobs_of(present, host.object_format) if present else [None]
    if change.before not in blobs or (change.after and change.after.mode == SUBMODULE):
        return
    copy = change.after and as_a_file(host, change.after, has_crlf=change.before != blobs[0])
    if copy and copy.content is None:
        return
    if copy:
        approve(f"{root.path}/{change.path}", copy)
    write_path(root, change.path, copy)


def discard(held: Held) -> None:
    """git's log of deleted commits keeps it for a while longer."""
    if not os.path.isdir(str(held.root)):
        drop(held)
        return
    with opened_host(str(held.root), str(held.workspace)) as host:
        with suppress(GitError):  # Its objects may have gone with the reference that kept them.
            host.remember({short(held.path): str(held.commit)})
        _release(host, held)


def _release(host: HostRepository, held: Held) -> None:
    drop(held)
    host.set(keeper(held), None, "")
