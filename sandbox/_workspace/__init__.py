"""File access that stays inside the workspace, and obeys the policy's rules for paths.

What it promises

File tools run on the host, with the user's rights, in a directory that untrusted commands change at the same time.
Whatever path the agent gives, and whatever a command renames or links meanwhile, an operation acts only in a directory
that was reached from the workspace root. It reads no hidden path, and changes no protected one. It does not defend
against a mount in the workspace, or a directory that someone with access to both places moves out while it is open.

How it works

    resolver.py    walks a path one name at a time, to a `Location`: an open directory and a name in it
    rules.py       says whether a path is hidden or protected, with patterns.py for gitignore patterns
    files.py       `Access` resolves a path and then asks the rules; `Workspace` is the public class on top of it
    operations.py  reads, replaces, lists and removes at a `Location`, with writing.py for locks and ownership
    walk.py        lists the files of a search, with globs.py, ignore.py and checkout.py
    mounts.py      describes the mounts that hold commands to the same rules
    distant.py     is a `Workspace` whose files only another process can open

Why in that order

The path is resolved first, because a link can give a protected file an innocent name. The rules are then asked about
the resolved path, and about each link on the way. The operation comes last, and uses the descriptor that the resolver
opened. If it used the path again, a command could swap a directory for a link between the check and the use.
"""
