"""The mechanisms that need no daemon and no root: a plain process, bubblewrap and Landlock.

What they promise
    With `filesystem.confine`, a command can read only the workspace, the policy's paths and the host's
    installed programs. It can write only the workspace, the policy's writable paths and private scratch
    space. What a mechanism leaves open, it says in its `gaps`. The plain process confines nothing.

How they work
    Each turns a `Plan` into settings for the supervisor, and starts that through `process.launch`,
    as a fork of the warm interpreter (`_programs`). `host_paths` decides what of the host is readable, for both
    confining mechanisms.

    `bubblewrap` starts the supervisor as process 1 of new namespaces, on an empty root that is filled by a
    list of mount steps (`root`). Our launcher takes those steps, or else `bwrap` does. `etc` and `hosts`
    supply /etc, and `scope` adds a cgroup for limits. `gpus` finds the device nodes, for both confining mechanisms.

    `landlock` has no namespaces and no mounts. It lists paths, and the supervisor restricts itself to those.

Why
    Mounts can hide a path, or make one read-only inside a writable directory. Landlock can do neither, so
    bubblewrap is tried first. Landlock remains for machines that forbid user namespaces. Both list what may
    be read rather than what may not, since a list of secrets would miss the next tool's token file.
"""

from ..capabilities import Capabilities

PROCESS = Capabilities("process", "local", "local.process")
BUBBLEWRAP = Capabilities(
    "bubblewrap",
    "local",
    "local.bubblewrap",
    confines=True,
    mounts=True,
    shadows=True,
    overlays=True,
    scopes=True,
    carries_ssh=True,
    filters=True,
)
LANDLOCK = Capabilities("landlock", "local", "local.landlock", confines=True, filters=True)
