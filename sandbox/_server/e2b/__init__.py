"""The protocol of E2B's SDKs, as a front on the same sandboxes. What it cannot do, it refuses by name.

E2B has two services, and so has this package:

- Its API makes and ends sandboxes (`control`), and builds templates (`templates`, `builds`, `steps`). These routes take
  a tenant's token.
- Its daemon in each sandbox runs commands (`processes`) and handles files (`filesystem`, `transfers`, `watching`). Here
  the server plays that part through `Sandbox`, so no daemon runs inside. These routes take the sandbox's own token, and
  act as the user that `users` has checked.

The gate has found the caller and the sandbox before any route runs. A request that has no token but a signed address
is given its caller by `signatures`. `run_code` is an ordinary server inside the sandbox, which `interpreter` starts.

Nothing that must outlast a replica is kept only in memory. A command's details are its job's note, a sandbox's
`defaults` are in its record, and templates are in the database.
"""
