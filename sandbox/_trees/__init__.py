"""Whole trees of files: reading, comparing, storing and writing them.

Checkpoints, private views and protection all ask the same questions of a tree that commands can change. This package
has one answer to each, and its callers only decide what to do with it.

    read.py     what is at a path, as an `Entry` (entry.py): its mode, and the digest of its content
    walk.py     which paths there are; scan.py records all of them, and watch.py hears which have changed
    compare.py  a `Difference`: one path, with its old entry and its new one
    store.py    content by its digest, kept for as long as a named root needs it
    write.py    makes a path hold an entry, and so carries out differences in either direction
    report.py   differences as a person reads them, with patch.py and flags.py

A command may swap any directory for a link at any moment. So every path is opened through the resolver of
`_workspace`, by directory descriptors, and no link is followed here. Nothing in this package knows the policy's
verdict on a write: its callers have decided that.
"""
