"""How anything is kept in the state directory: one kind of record, one lock, and one way to clean up.

What users have stored must open in every later release. So each record carries the version of its format, and
`formats.py` lists all of them. An older record is upgraded as it is read. A newer one is refused, never guessed at.

Several processes share the directory, and any of them may be killed. Ownership is therefore a kernel lock
(`locks.py`), which ends with its process. Whatever is unlocked and unfinished was left by a dead owner, and a sweep
(`sweeps.py`) may remove it.
"""
