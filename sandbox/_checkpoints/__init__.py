"""Checkpoints: saved states of a workspace, to compare with and to go back to.

A checkpoint is a named root in the workspace's store (`_trees/store.py`): the result of a scan, with the scope under
which it was made. To compare or to roll back, the workspace is scanned again under that same scope.

A rollback has four steps, in `History.rollback`. It scans, compares, saves what it is about to replace as a
checkpoint of its own, and only then writes the differences backwards. So a rollback can be undone, and one that was
killed is finished by running it again.
"""
