"""What the host needs to know about git, and the one way in which it runs git.

**What it promises.** Looking at a repository runs nothing that the repository names. Whatever its files hold, reading
them takes bounded time and memory.

**How it works.** A git directory that commands can write is only ever read as data, by parsers that do no I/O:

    config.py      the grammar of configuration files     index.py      the entries of an index
    shareable.py   the settings that a sandbox may see    merge.py      the result of a clean merge
    layout.py      where a repository's parts lie, and what is configured in every scope
    obeyed.py      the files that git would run or obey there, which protection must cover

`layout.py` and `obeyed.py` read through `disk.py`, which opens only regular files. `program.py` runs git itself, and
only in a git directory that no command can write. It gives git a fixed environment, and switches off hooks, filters
and transports.

**Why.** Nearly any git command can start a program that the configuration names, so to run git in a command's
repository would run that command's code on the host. But only git knows its own locks, packs and reftables, so
changes to the person's repository are left to git. The tests compare the parsers with git.
"""
