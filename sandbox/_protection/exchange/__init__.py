"""The exchange: how git's work crosses between the person's repository and the sandbox's own.

**What it promises.** The person's references, index and objects change only through git, under git's locks. Only listed
kinds of things come out. No new content for a protected path comes out until the person accepts it. Neither side's
commits are lost, even if both move one branch at once or the owner is killed.

**How it works.** The sandbox has a repository of its own, the *inner* one. It is mounted over `.git`, and borrows the
host's objects read-only. Each part of the two is compared as in a three-way merge, against the *base*: the value that
both had when they last agreed. What only the host changed goes in. What only a command changed comes out, if the gate
passes it. Where both changed something, the host's value stands, and the command's commits get a branch of their own.

A commit reaches the host in these steps, which are one round of `repository.Exchange`:

1. git inside commits to the inner repository, and the kernel reports that its files have changed.
2. The inner references and index are read as data, and compared with the base (`references.py`, `index.py`).
3. The new object files are copied to a quarantine. git on the host packs them, and checks and stores the pack as it
   would in a fetch (`objects.py`). No reference leads to them yet.
4. The gate asks whether a new commit gives a protected path content that the person never had (`gate.py`).
5. git writes the entries that pass into the host's index (`checkout.py`). It then moves the branch, provided that the
   branch still has the value that was read (`host.py`). A refused commit is held instead: it gets a reference below
   `refs/sandbox/held` and a place on the person's list (`held.py`).
6. The host's own changes go in, and the base is saved (`base.py`).

The other modules:

    directory.py    git's files, read and written as data     changes.py    what commits change
    stash.py        the stash                                 listings.py   index entries as git lists them
    settings.py     the configuration                         renames.py    what a merge could take for a rename
    hooks.py        hooks, and other files that only go in    worktrees.py  linked worktrees and submodules
    unfinished.py   a merge or rebase that has stopped        skeleton.py   what an inner repository always has
    surroundings.py what the exchange needs from the rest of protection
    fetch.py        steps 3 to 5 on request, for a private view, a fork or an image
    in_place.py     checks after the fact, where nothing can be mounted over `.git`, with `mirror.py`

**Why.** git runs programs that its repository names, so it is never run in a repository that a command can write. With
two repositories, the host's is safe to run git in, and the inner one need only be parsed. A round compares states and
replays no events, so every step can be repeated: after a crash, the next opening simply compares again.
"""
