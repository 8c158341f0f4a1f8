"""A server's data in one file, taken while it runs, and put back here or on another machine.

A back-up is a zip archive, whose checksums and closing index show any damage before a restore changes anything.

    backup.json            the format's version, the time, and what there is of each sandbox
    tables/NAME.jsonl      the database's rows, which fit SQLite and PostgreSQL alike (`rows.py`)
    workspaces/ID.tar      a sandbox's files (`files.py`)
    checkpoints/ID.sqlite  its checkpoints
    disks.tar              machines' disks and their snapshots, as `docker load` reads them (`disks.py`)

The rows are read in one transaction, and the files afterwards. So every sandbox that the rows name had its files by
then, and one that has been deleted since is left out. A restore goes the other way, with the rows last, so that no
record ever names files that are not there. The key to the tenants' variables is in no back-up.
"""
