"""The services of a Compose file, on Docker and Podman.

What it promises. The file is untrusted. Only the keys of `model` pass. It reads no file of the host outside its own
folder and no variable, unless the policy grants them. Its networks lead only from service to service, and all that
is made for it is removed once its owner has gone.

How it works.

1. `documents` reads the YAML, and `variables` puts values in. `model` says what a file may hold.
2. `project` follows includes, resolves paths and checks each against the policy.
3. `policies` gives each service a policy of its own, under which it is an ordinary machine.
4. `resources` makes the networks and the volumes, and `membership` has each container join them. `bridges`
   closes the networks to the host.
5. `_engine/services.py` opens one sandbox for each service, in the order of `depends_on`.

Why so. A service that is a sandbox has deadlines, file tools and the proxy with no further code, and it ends with its
owner since its supervisor does. The `docker compose` program would give none of that, and would obey every key.
"""
