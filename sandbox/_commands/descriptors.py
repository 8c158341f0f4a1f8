"""Running out of file descriptors, told as what it is wherever it strikes."""

import errno
import os
import resource
from contextlib import ExitStack

from .._base.errors import BackendError

_SPARE = 32  # a start holds about a dozen at once
_MAX_CAUSES = 16
_LAST_STANDARD = 2


def is_shortage(error: BaseException) -> bool:
    """Whether `error`, or what led to it, is a lack of descriptors."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        if getattr(cause, "errno", None) in (errno.EMFILE, errno.ENFILE):
            return True
        cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__ or cause.__context__
    return False


class ShortageExplained:
    """A block out of which a lack of descriptors comes as a `BackendError`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and is_shortage(error):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            raise BackendError(
                f"The host program has run out of file descriptors (its limit is {limit}). Close some files or "
                "sandboxes, or raise the limit with `ulimit -n`, and try again.",
                code="out_of_resources",
            ) from None


def require_spare() -> None:
    """Before a survey of the machine, in which a file that cannot be opened could pass for one that is not there.

    A standard descriptor that the host program has closed stays filled. Our programs inherit other descriptors under
    the same numbers as they have here, so one that got such a number would take the place of a program's stream.
    """
    with ShortageExplained(), ExitStack() as held:
        for _ in range(_SPARE):
            fd = os.open(os.devnull, os.O_RDWR)
            if fd > _LAST_STANDARD:
                held.callback(os.close, fd)
