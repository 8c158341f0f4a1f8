"""A pod, whose workspace is on a volume that the owner mounts too."""

from ..capabilities import Capabilities

KUBERNETES = Capabilities(
    "kubernetes",
    "kubernetes",
    "kubernetes.backend",
    is_automatic=False,
    confines=True,
    mounts=True,
    host_paths=False,
    container=True,
)
