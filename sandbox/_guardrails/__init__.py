"""The guardrails: a network allow-list, secrets, redaction, command rules and the audit log.

What it promises
----------------

- Under an allow-list, the proxy connects only to a listed host and port, and only to an address
  that is public or is listed too. It looks up no name that is not listed.
- A secret with `hosts` is never given to a command. It goes only to those hosts, over verified TLS
  or to a gateway on the host's loopback, and only in the places that the policy names.
- With an audit log, a call or a connection that cannot be recorded does not happen. A change to
  the middle of the log shows.

Two parts promise less. Redaction catches accidents, since a command or a host can always invent
another encoding. Command rules steer an agent, since an allowed program can run anything.

How it works
------------

A confined sandbox has no route. The supervisor carries each connection to its proxy port to the
host process, where `_commands/egress.py` hands it to `proxy.Proxy`. Then:

1. `proxy.py` reads the request, and `targets.py` reduces its host and port to one spelling.
2. `dialer.py` has `network_rules.py` judge the name, resolves it, has `network_rules.py` judge the addresses, has
   `reporting.py` record the decision, and dials a checked address.
3. `relay.py` moves the bytes. In a tunnel, `host_check.py` first makes sure that the client's
   first message names the same host.
4. If the host has an `https` secret, the proxy verifies the server (`trust.py`) and ends the
   client's TLS (`authority.py`). `interception.py` then checks each request, from `relay.py` or
   `http2.py`, and `credentials.py` puts the value in its placeholder's place.
5. `responses.py` takes the value out of whatever comes back, with `body_filters.py` and
   `websocket.py`.

Any step may raise `targets.Refusal`, which becomes a notice, a record and an HTTP error. When the
allow-list is replaced, each open connection is judged again by its `dialer.Permit`.

`secrets.py` reads the values from the host's environment. `renewal.py` follows those that come from
a file or a command, which the plan opens with `_backends/secret_sources.py`. `redaction.py` finds
each value, old or new, in output.

`rules.py` judges each simple command that `shell_syntax.py` finds in shell text, and each that
`wrappers.py` finds behind the likes of `env` and `sh -c`. Where the parser and bash may disagree,
`parser_gaps.py` says so, and a policy with `allow` rules refuses the command. `exec_rules.py`
judges a program that a running command is about to start.

`ssh` is the agent that lends keys, and has its own account.

`audit.py` appends records, which `audit_chain.py` links by their hashes and verifies.

Why
---

All of this runs in the host process, because a command could read or change whatever ran inside.
Every byte from the sandbox is untrusted, and so is every byte from a server, which may be the
agent's accomplice. Each buffer and each wait therefore has a bound. The order of step 2 matters:
a lookup would itself carry data out, the owner of a name can change its address at any time, and a
record must exist before there is anything to record. The decisions are functions without I/O, so
that they can be tested without a network.

This file imports nothing, so that a sandbox loads only the guardrails that its policy uses.
"""
