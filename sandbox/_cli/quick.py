"""`sandbox run --id NAME -- COMMAND`, before typer, pydantic or anyio has been imported.

An editor or a script may run it for each of many small commands, so it must cost less than starting asyncio. Anything
unusual is left to the full command line, which also explains every mistake. That is safe until the request is sent.
"""

import os
import select
import signal
from contextlib import closing
from typing import NoReturn

from .._base.errors import SandboxError
from .._control import folders, wire
from .._control.client import Client, receive_frame
from .endings import SANDBOX_FAILED, TIMED_OUT, complain, denial_summary, timeout_message, unwritable
from .output import command_output
from .pipeline import is_in_background

# With these, `--id` names a server's sandbox, or the output needs a guard.
_UNUSUAL = ("SANDBOX_URL", "GITHUB_ACTIONS")


def run(arguments: list[str]) -> int | None:
    """The exit code, or None if nothing was done. `arguments` are those after `run --id`."""
    if len(arguments) < 3 or arguments[1] != "--" or any(map(os.environ.get, _UNUSUAL)):
        return None
    wanted, _, *words = arguments
    try:
        client = _connect(wanted)
    except SandboxError as error:
        if error.code != "no_answer":
            return None
        complain(str(error))  # The full command line would only wait as long again.
        return SANDBOX_FAILED
    except OSError:
        return None
    if client is None:
        return None
    with closing(client):
        if client.greeting["asks"]:  # The person may have to be asked on this terminal.
            return None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, _exit_on_signal)
        try:
            return _run(client, wanted, words[0] if len(words) == 1 else words)
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
        except (SandboxError, OSError) as error:
            complain(str(error))
            return SANDBOX_FAILED


def _connect(wanted: str) -> Client | None:
    for fd in (0, 1, 2):
        os.fstat(fd)  # If one is closed, the socket would take its number.
    listed = [address for folder in folders.owners_folders() for address in folders.addresses_in(folder)]
    matches = folders.matching(wanted, listed)
    return Client(matches[0]) if len(matches) == 1 else None


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    """The owner sees the connection close, and kills the command."""
    raise SystemExit(128 + number)


def _run(client: Client, wanted: str, command: str | list[str]) -> int:
    client.request("run", command=command, has_input=True)
    answer = _carry_streams(client)
    notices = answer["notices"]
    for note in dict.fromkeys([*(notice["text"] for notice in notices), *answer["hints"]]):
        complain(note)
    denied = [notice["details"]["destination"] for notice in notices if notice["code"] == "host_denied"]
    if denied:
        complain(denial_summary(denied, joined=wanted))
    if answer["done"]["timed_out"]:
        complain(timeout_message(client.greeting["bash_timeout"]))
        return TIMED_OUT
    return int(answer["done"]["exit_code"])


def _carry_streams(client: Client) -> wire.Message:
    """Until the result comes. Each CREDIT lets one more piece of input go."""
    outputs = {wire.DATA: command_output(1), wire.STDERR: command_output(2)}
    has_credit = False
    has_input = True
    try:
        while True:
            watched = [client.socket.fileno()]
            if has_credit and has_input:
                watched.append(0)
            readable, _, _ = select.select(watched, [], [])
            if 0 in readable:
                data = _read_input()
                client.send(wire.encode(wire.DATA if data else wire.END, data))
                has_input = bool(data)
                has_credit = False
                continue
            kind, payload = receive_frame(client.socket)
            if kind == wire.RESULT:
                break
            if kind == wire.CREDIT:
                has_credit = True
            elif kind in outputs:
                try:
                    outputs[kind].write_blocking(payload)
                except OSError as error:
                    raise unwritable("stdout" if kind == wire.DATA else "stderr", error) from None
        for notice in {output.finish_blocking() for output in outputs.values()}:
            if notice:
                complain(notice)
    finally:
        for output in outputs.values():
            output.reset()
    answer: wire.Message = wire.result_of(payload)
    return answer


def _read_input() -> bytes:
    """Nothing means the end."""
    if os.isatty(0) and is_in_background(0):
        return b""
    try:
        return os.read(0, wire.INPUT_CHUNK)
    except OSError:
        return b""
