"""An image with no daemon: its layers lie in the state directory, and it runs in namespaces of the user's own.

What it promises
    Commands see the image and the plan's mounts, and nothing else of the host. Root inside is never the
    host's root. An image is untrusted: its digests are checked, and nothing in a layer can lead out of it.
    Whatever a killed program leaves is removed by a sweep.

How it works
    1. `ids` makes one user namespace for this process. It has the user's subordinate ids if there are any,
       and otherwise only the user's own. All work on an image's files is done in it, by `_programs.image`.
    2. `pulling` has skopeo fetch the image, and unpacks each layer that `store` lacks.
    3. `layout` turns the plan into a list of mounts, a user and capabilities, and `filters` adds the rules
       for system calls. Neither does any I/O.
    4. `backend` starts the program `start`, which mounts the layers as an overlay and becomes the supervisor.
       `bundles` supplies our programs for inside, and `network` connects an open network.
    5. A snapshot copies the overlay's upper directory into the store, as one more layer. A fork mounts it.

Why
    These are the namespaces that bubblewrap would make. But it always forbids new privileges, so sudo could
    not work, and it maps one user only. Fetching is left to skopeo, since registries differ in how they
    sign in, redirect and compress.
"""

from ..capabilities import Capabilities

IMAGE = Capabilities(
    "image",
    "local",
    "image.backend",
    is_automatic=False,
    confines=True,
    mounts=True,
    shadows=True,
    container=True,
    container_keys=(
        *("image", "user", "workdir", "bashrc", "writable_root"),
        *("machine", "set_id", "entrypoint", "entrypoint_timeout", "command"),
    ),
    scopes=True,
    limits_disk=True,
    adds_capabilities=True,
    carries_ssh=True,
    filters=True,
)
