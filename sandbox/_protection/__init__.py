"""Keeps a command from changing what programs on the host run or obey: git's hooks, an editor's tasks, and the like.

The promise. A command's change to a protected path stays on the host only if it is harmless or the person has accepted
it. The person's own saves stand. Whatever is refused is set aside, and never just deleted.

A change goes through four stages.

1. It is seen. The kernel reports changes, and `Checker.check` (checker.py) reads them before and after each command
   and while one runs. The side on which a file changed says who changed it:
   - Most protected paths have a shadow, a private copy that is mounted over the host's (shadows.py). A change in the
     shadow is a command's, and one on the host is the person's.
   - Where there is no mount, as for a new name or under Landlock, both write the same file. originals.py keeps the
     person's version, and a change is a command's if any command may have run (authorship.py).
   - Commands have a repository of their own, mounted over `.git`. The package `exchange` compares the two.
2. It is judged. `ChangeFilter.allowed_version` (change_filter.py) lists what a command may bring to the host: a
   version that the person's history has, harmless settings of git, and little else.
3. The rest is held. It is copied to the state directory, where nothing runs it (set_aside.py). In a shadow, commands
   go on seeing it (pending.py). A change on the host is moved into a new shadow if it can be, and is otherwise undone.
   Either way the person and the model are told, by a `Finding` (check.py).
4. The person accepts or drops it, with `sandbox set-aside` (review.py, review_commits.py). Accepting writes the host's
   file and notes the approval in the ledger (ledger.py). A running sandbox then sees an ordinary save of the person's.

Before all that, discovery.py finds the paths that are protected because something else names them, and placement.py
and mounting.py choose their mounts. If the owner is killed, the next sandbox finishes its check (open_sandbox.py,
recovery.py).

Why not make these paths read-only? git could then not switch between branches that differ in one, and an agent could
not try out a hook that it was asked to write. Why not only watch them? A planted file would be on the host until the
next check, and the person's save could not be told from a command's. So watching is used only where no mount can lie.
"""
