"""Lends some keys of the person's ssh agent to a sandbox, for two uses only.

What it promises
----------------

- No private key is read, and so none can enter. The person's agent makes every signature.
- Commands see only the keys that the policy names.
- A key signs either in git's namespace, or for a login to a host that the allow-list allows at
  that moment and that the person's known_hosts vouches for. It signs nothing else.
- A use that cannot be recorded does not happen.

How it works
------------

The supervisor listens on the socket that `SSH_AUTH_SOCK` names inside. `_commands/ssh_agent.py`
hands each connection to `agent.FilteringAgent`, which speaks the agent protocol (`wire.py`).

1. At the start, `keys.py` turns the policy's names into public keys. The set never grows.
2. Before a login, ssh sends the `session-bind` extension: the server's key, the session's
   identifier, and the server's signature over that. `requests.py` verifies the signature.
3. `requests.py` reads what is to be signed. It must be all of a git signature's digest, or all of
   a login to the bound session.
4. For a login, `known_hosts.py` says which allowed hosts have the bound key.
5. The use is recorded, and `upstream.py` puts a request of our own making to the person's agent.

Why
---

The proxy cannot tell us where a login goes, since a command can ask for a signature with no
connection at all, and hand it to an accomplice. But a signature is good for one session only, and
a session's identifier is a hash that covers the server's key. So once an allowed server has signed
that identifier, the login is of no use at any other. The binding is passed on to the person's agent
too, so that limits set by `ssh-add -h` still hold.

This file imports nothing, so that a sandbox which lends no key loads none of it.
"""
