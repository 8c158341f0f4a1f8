"""Private views and snapshots: a sandbox's own version of a directory, and the way back from it.

Nothing that a command does in a view reaches the host until the person applies it. A view is an overlay of the
directory where the kernel allows one, and otherwise a copy (`view.py`). A snapshot is a frozen copy, of which each
fork is a view (`snapshots.py`).

The person may go on working on the host meanwhile. So a view remembers how each path stood on both sides when it was
opened (`baseline.py`). A path that differs from that in the view is a change, and one that differs on the host too is
a conflict (`differences.py`).

An apply (`applying.py`) holds back what is protected, exactly as a shared workspace would. It saves both versions of
every other path in the view's store, and only then writes. That is why a killed apply can be finished, and a finished
one undone. Commits take another way, through git (`commits.py`).
"""
