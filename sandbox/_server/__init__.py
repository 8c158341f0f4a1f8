"""The HTTP server: sandboxes for many tenants, on one replica or several.

A tenant reaches only its own sandboxes, within its limits. Files outlast a restart, and processes do not.

A request passes `gate.py`, which checks its token and counts it. `fleet.py` finds the sandbox, and `relay.py` passes
the request on if another replica holds it. `hosted.py` opens the `Sandbox` when a call needs it, and a route in
`routes` or `e2b` makes that call. The records are in `store`. A replica holds sandboxes under a lease (`lease.py`),
and `chores.py` expires, measures and takes over.

The server uses the public `Sandbox`, so it adds tenants and limits to a policy and cannot weaken one.
"""
