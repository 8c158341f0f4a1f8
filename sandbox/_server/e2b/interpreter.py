"""The program of the interpreter's image that serves `run_code`. It is started when it is first needed."""

from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from ... import RequestError, Sandbox
from ..hosted import Hosted
from .defaults import lock_of
from .wire import unsupported

INTERPRETER_PORT = 49999
_PROGRAM, _START_SECONDS = "sandbox-interpreter", 30


async def connect_to_interpreter(hosted: Hosted, box: Sandbox) -> ByteStream:
    async with hosted.call(writes=True), lock_of(hosted, _PROGRAM):
        with suppress(RequestError):
            return await box.connect(INTERPRETER_PORT)
        running = (each for each in box.jobs if each.running and each.command == [_PROGRAM])
        job = next(running, None) or await box.start([_PROGRAM])
        with anyio.move_on_after(_START_SECONDS):
            while await job.wait(0.05) is None:
                with suppress(RequestError):
                    return await box.connect(INTERPRETER_PORT)
        said = (await job.read()).text.strip()[-300:]
        raise unsupported(f"run_code in this template ({said or 'no answer'})", "Use one with the interpreter's image.")
