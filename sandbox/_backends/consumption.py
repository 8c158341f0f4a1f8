"""What a running sandbox uses, as its engine counts it. Nothing inside the sandbox is asked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Consumption:
    """An engine gives either `cpu_seconds` or `cores`.

    Attributes:
        container: The id of the container or pod.
        memory: Bytes, without the cache that the kernel would drop first.
        cpu_seconds: Processor time since the container started.
        cores: How many it has lately kept busy.
    """

    container: str
    memory: int
    cpu_seconds: float | None = None
    cores: float | None = None
