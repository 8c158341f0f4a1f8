"""The mechanisms that need no daemon."""

from ..capabilities import Capabilities

PROCESS = Capabilities("process", "local", "local.process")
BUBBLEWRAP = Capabilities(
    "bubblewrap", "local", "local.bubblewrap", confines=True, mounts=True, shadows=True, overlays=True, scopes=True
)
LANDLOCK = Capabilities("landlock", "local", "local.landlock", confines=True)
