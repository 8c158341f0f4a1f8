"""The methods of `Sandbox` that pause it, and that leave a kept one to its next owner."""

import math
import re

from .._backends.plan import Found, Keep
from .._base.errors import RequestError
from .._engine.interface import Engine
from .._engine.local import LocalEngine

_ID = re.compile(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?")  # It is part of the name of a container or a pod.
_MAX_LINGER_SECONDS = 30 * 24 * 3600


def require_kept_id(id: str) -> None:
    if not (isinstance(id, str) and _ID.fullmatch(id)):
        raise RequestError("A kept sandbox's id has 1 to 40 small letters, digits and inner hyphens.")


def checked_keep(id: str | None, linger: float) -> Keep | None:
    if id is None:
        return None
    require_kept_id(id)
    if type(linger) not in (int, float) or math.isnan(linger) or not 0 <= linger <= _MAX_LINGER_SECONDS:
        raise RequestError("`linger` is a number of seconds, from 0 to 30 days' worth.")
    return Keep(id, float(linger))


class KeepingMethods:
    @property
    def _engine(self) -> Engine:
        raise NotImplementedError

    async def aclose(self) -> None:
        raise NotImplementedError

    @property
    def _own_engine(self) -> LocalEngine:
        engine = self._engine
        if not isinstance(engine, LocalEngine):
            raise RequestError("Only the program that runs a sandbox can do this.", code="unsupported")
        return engine

    @property
    def found(self) -> Found:
        """How opening found a kept sandbox: "running", with its processes; "stopped", with its disk; or "new"."""
        engine = self._engine
        return engine.lifecycle.found if isinstance(engine, LocalEngine) else "new"

    @property
    def is_connected(self) -> bool:
        """False once the stream to a running sandbox has been cut. The next call, or `warm_up`, makes a new one."""
        link = self._own_engine.lifecycle.current_link
        return link is not None and link.failure is None

    @property
    def is_paused(self) -> bool:
        """Whether `pause` has stopped its commands."""
        engine = self._engine
        return isinstance(engine, LocalEngine) and engine.lifecycle.is_paused

    async def pause(self) -> None:
        """Stop every process until `resume`. Deadlines wait, files can be used, and new commands are refused."""
        await self._own_engine.set_paused(True)

    async def resume(self) -> None:
        """Let the processes of a paused sandbox go on."""
        await self._own_engine.set_paused(False)

    async def detach(self) -> None:
        """Close a kept sandbox, but leave its jobs and background processes running for the next owner.

        Raises:
            RequestError: It was not opened with `keep_as`.
        """
        self._own_engine.lifecycle.leave_running()
        await self.aclose()
