"""How git's work crosses between the person's repository and the sandbox's own.

The sandbox has a repository of its own, the *inner* one, which is mounted over `.git` and borrows the host's objects
read-only. So no command can write the host's repository, and git can safely be run there. It is never run in the inner
one, whose files are only read, as data.

Each part of a repository is compared three ways: the host's value, the inner value, and the *base*, which is what both
had when they last agreed. What only the host changed goes in. What only a command changed comes out, provided that it
is of a listed kind and that the gate passes it. Where both changed something, the host's value stands, and commits that
would be lost get a branch of their own. Every step can be repeated, so after a crash the next opening simply compares
again.

    repository.py   one repository: the order of the steps, and its worktrees and submodules
    references.py   branches, tags, notes and HEAD        stash.py      the stash
    index.py        the index, entry by entry             unfinished.py a merge or rebase that has stopped
    settings.py     the configuration                     hooks.py      hooks, and other files that only go in
    objects.py      packs and LFS content                 gate.py       what would change a protected path
    directory.py    reading and writing git's files       host.py       changing the host's repository, through git
    in_place.py     what is left where nothing can be mounted over `.git`
"""
