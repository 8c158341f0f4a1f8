"""The way from another terminal to a running sandbox.

What it promises
    Every sandbox that this user runs can be found, and a program of this user's that is in no sandbox can reach
    it. No confined command can, even one that sees the socket. Nor can such a command pose as a sandbox's owner.

How it works
    A process that owns sandboxes has one folder in the state directory, which it keeps locked (`listing`). The
    folder holds a record of each sandbox, and one socket for them all (`listener`). `folders` has the names.

    Each connection carries one request, in the supervisor's frames (`wire`). Before anything is read, each end
    asks the kernel who the other is (`peers`). `client` is the end for blocking code, and `connection` is either
    end on an event loop. What a request does is in `_engine/steering.py`.

Why
    Records are files, so that an owner which is suspended is still listed. The socket is the process's, so that a
    thousand sandboxes cost one thread and two descriptors. Its folder is out of a command's sight, but a policy
    can grant any folder, so the check of the peer is what the promise rests on.

    `folders`, `wire`, `peers` and `client` import little, since joining must cost less than starting asyncio.
"""
