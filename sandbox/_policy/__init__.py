"""The policy: what must be true of a sandbox, as data that has been checked.

A `SandboxPolicy` that exists is valid and frozen, and each mistake is reported with its file, key and remedy.

`files.py` reads a file with those that it extends, and merges them. `model.py` checks the result, with the tables of
`sections.py`, `network.py` and `kubernetes.py`. `gitignore.py` and `git_pattern.py` translate path patterns, and
`destinations.py` parses hosts.

Nothing here asks what this machine can enforce. That is `_backends/choice.py`, so a policy means the same everywhere.
"""
