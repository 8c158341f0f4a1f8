"""The HTTP server: sandboxes for many tenants, on one replica or several.

A tenant reaches only its own sandboxes, within its limits. Files and processes outlast a restart.

A request passes `gate.py`, which checks its token and counts it. `fleet.py` finds the sandbox, and `relay.py` passes
the request on if another replica holds it. `hosted.py` opens the `Sandbox` when a call needs it, and a route in
`routes` or `e2b` makes that call. The records are in `store`. A replica holds sandboxes under a lease (`lease.py`),
and `chores.py` expires, measures and takes over.

`storage.py` knows where a sandbox's files lie, and `machines.py` which sandboxes are whole machines and have root.
`shaping.py` lays a sandbox's own settings over its policy. `orphans.py` finds what no record names.

The server uses the public `Sandbox`, so it adds tenants and limits to a policy and cannot weaken one.
"""
