"""What several adapters do alike with a model's command."""

from collections.abc import Iterable

from .. import DeniedError, RequestError, SandboxError, SandboxPolicy

REFUSED = 126  # A shell's exit code for a command that may not run.
_MAX_BYTES = 64 << 20


class Output:
    """Gathers a command's output whole, since frameworks parse it and cut it to size themselves."""

    def __init__(self) -> None:
        self._pieces: list[tuple[str, bytes]] = []
        self._room = _MAX_BYTES
        self.is_cut = False

    async def add(self, stream: str, data: bytes) -> None:
        self.is_cut = self.is_cut or len(data) > self._room
        if kept := data[: self._room]:
            self._pieces.append((stream, kept))
            self._room -= len(kept)

    def of(self, *streams: str) -> bytes:
        """In the order of its arrival."""
        return b"".join(data for stream, data in self._pieces if stream in streams)

    @property
    def remarks(self) -> list[str]:
        return [f"The output was cut after {_MAX_BYTES >> 20} MiB. Send it to a file."] if self.is_cut else []


def deadline(policy: SandboxPolicy, asked: float | None) -> float:
    """A model chooses the timeout, so the policy's maximum applies. To frameworks, 0 means as long as possible."""
    if asked is None:
        return policy.bash_timeout
    return min(asked, policy.max_timeout) if asked > 0 else policy.max_timeout


def is_for_the_model(error: SandboxError) -> bool:
    """The model can try another command. A sandbox that is broken or closed must fail the run instead."""
    return isinstance(error, DeniedError | RequestError) and error.code != "closed"


def with_remarks(output: str, remarks: Iterable[str]) -> str:
    lines = "".join(f"[{remark}]\n" for remark in remarks)
    if lines and output and not output.endswith("\n"):
        output += "\n"
    return output + lines
