"""`sandbox ps`, `logs`, `allow`, `publish`, `stop` and `approve`: what another terminal does to a running sandbox."""

import json
import os
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import BackendError, RequestError, manage
from .._base.text import printable, shorten
from .endings import complain
from .options import JsonOption, WorkspaceOption, print_table
from .ports import parse_ports

_MAX_COMMAND = 60  # characters in the table
_MAX_VALUE = 200  # characters of an argument in a line of the log
_KEPT_AT_EACH_END = 100  # characters of a long program that a command starts
_Id = Annotated[
    str | None,
    typer.Option(
        "--id",
        envvar="SANDBOX_ID",
        metavar="NAME",
        help="Its name, or the start of its id. By default, the one that runs in this workspace.",
    ),
]
_Name = Annotated[str | None, typer.Argument(metavar="[NAME]", help="The same as --id.", show_default=False)]


def _named(name: str | None, id: str | None) -> str | None:
    """The argument overrides SANDBOX_ID, but must not contradict the flag."""
    if name is None:
        return id
    if id not in (None, name, os.environ.get("SANDBOX_ID")):
        raise RequestError("Name the sandbox once: as the argument, or with --id.")
    return name


def ps(as_json: JsonOption = False) -> None:
    """List your running sandboxes, and then the containers of sandboxes, if an engine answers."""
    running = manage.list_running()
    containers = []
    with suppress(BackendError):
        containers = manage.list_containers()
    if as_json:
        rows = [{"kind": "container", **asdict(each)} for each in containers]
        # A sandbox has each key that a container has, with the same type.
        for each in running:
            shared = {"state": "running", "owner": "alive", "owner_pid": str(each.owner_pid)}
            rows.append({"kind": "sandbox", **asdict(each), **shared, "workspace": each.workspace or ""})
        print(json.dumps(rows))
        return
    print_table(("ID", "NAME", "BACKEND", "WORKSPACE", "COMMAND", "AGE", "OWNER"), [_row(each) for each in running])
    for each in running:
        for command in each.waiting:
            print(_one_line(f"Waiting for `sandbox approve --id {each.name or each.id}`: {command}"))
    if containers:
        print()
        print_table(
            ("CONTAINER", "STATE", "OWNER", "WORKSPACE"),
            [(each.id, each.state, f"{each.owner_pid} ({each.owner})", each.workspace) for each in containers],
        )


def _row(each: "manage.RunningSandbox") -> tuple[str, ...]:
    command = each.command
    if len(command) > _MAX_COMMAND:
        command = f"{command[: _MAX_COMMAND - 3]}..."
    age = _age(time.time() - each.started)
    return each.id, each.name or "-", each.backend, each.workspace or "-", command, age, str(each.owner_pid)


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit}"
    return f"{max(int(seconds), 0)}s"


def logs(
    name: _Name = None,
    id: _Id = None,
    workspace: WorkspaceOption = Path(),
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the sandbox ends.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a running sandbox's latest commands, denials and held changes."""
    sandbox = manage.find_running(_named(name, id), workspace)
    for record in manage.read_logs(sandbox, follow=follow):
        if as_json:
            print(json.dumps(record), flush=True)  # ASCII, so no control sequences
        elif text := _described(record, sandbox.name or sandbox.id):
            clock = time.strftime("%H:%M:%S", time.localtime(record["time"]))
            print(_one_line(f"{clock}  {text}"), flush=True)


def _one_line(untrusted: str) -> str:
    """With a line break of its own, a command could make up a whole record."""
    return printable(untrusted).replace("\n", "\\n")


def _described(record: Mapping[str, Any], handle: str) -> str | None:
    """None for a record that only repeats another."""
    event = record["event"]
    fields = {name: value for name, value in record.items() if name not in ("time", "event")}
    if event in ("start", "disconnected") or (event == "connection" and record["notice"]):
        return None
    if event == "notice" and record["code"] in ("host_denied", "command_denied", "not_approved"):
        return f"{'denied':<10}  {record['text']}"
    if event == "notice":
        return f"{record['code'] or event:<10}  {record['text']}"
    if event == "connection":
        return f"{event:<10}  {record['host']}:{record['port']}"
    if event == "question":
        return f"{event:<10}  Run `sandbox approve --id {handle}` to answer: {record['command']}"
    if event == "skipped":
        return f"{event:<10}  {record['count']:,} records, which are no longer kept"
    if event == "exec" and record["action"] == "allow":
        return f"{event:<10}  {_without_middle(_arguments({'command': record['command']}))}"
    if event == "call":
        return f"{record['tool']!s:<10}  {record['call_id']}  {_arguments(record['arguments'])}"
    if event == "result":
        return f"{event:<10}  {fields.pop('call_id')}  {_pairs(fields)}"
    return f"{event:<10}  {_pairs(fields)}"


def _without_middle(command: str) -> str:
    """Agents start git with pages of options, among which a denial would be lost. `--json` has them all."""
    if len(command) <= 3 * _KEPT_AT_EACH_END:
        return command
    left_out = len(command) - 2 * _KEPT_AT_EACH_END
    return f"{command[:_KEPT_AT_EACH_END]} [{left_out:,} more characters] {command[-_KEPT_AT_EACH_END:]}"


def _arguments(arguments: object) -> str:
    """A command is shown as it would be typed, and whole."""
    if not isinstance(arguments, dict):
        return str(arguments or "")
    others = dict(arguments)
    command = others.pop("command", None) or ""
    if isinstance(command, list):
        command = shlex.join(command)
    return f"{command}  {_pairs(others)}".strip()


def _pairs(fields: Mapping[str, Any]) -> str:
    pairs = []
    for name, value in fields.items():
        if value is None:
            continue
        shown = json.dumps(round(value, 3) if isinstance(value, float) else value, ensure_ascii=False)
        pairs.append(f"{name}={shown if name == 'command' else shorten(shown, _MAX_VALUE)}")
    return " ".join(pairs)


def allow(
    hosts: Annotated[list[str], typer.Argument(metavar="HOST[:PORT]...", help="As in the policy's `network`.")],
    id: _Id = None,
    workspace: WorkspaceOption = Path(),
    save: Annotated[
        bool, typer.Option("--save", help="Also add them to the policy file that it started with.")
    ] = False,
) -> None:
    """Add hosts to a running sandbox's allow-list, at once."""
    saved_in = manage.allow_hosts(manage.find_running(id, workspace), hosts, save=save)
    lasting = f"now, and in {saved_in}" if saved_in else "until the sandbox ends"
    print(_one_line(f"Allowed {lasting}: {', '.join(hosts)}"))


def publish(
    ports: Annotated[str, typer.Argument(metavar="[HOST_PORT:]PORT", help="A host port of 0 is any free one.")],
    id: _Id = None,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Reach a server in a running sandbox from this machine's loopback, until the sandbox ends."""
    host_port, port = parse_ports(ports, "publish")
    try:
        url = manage.publish_port(manage.find_running(id, workspace), port, host_port=host_port)
    except RequestError as error:
        if "host_port" not in error.details:
            raise
        raise RequestError(
            f"Cannot listen on port {host_port}: {error.details['reason']}. Publish 0:{port} for any free one."
        ) from None
    print(f"Port {port} is at {url}")


def stop(name: _Name = None, id: _Id = None, workspace: WorkspaceOption = Path()) -> None:
    """End a running sandbox and every process in it. A private view's changes are kept."""
    sandbox = manage.find_running(_named(name, id), workspace)
    manage.stop_running(sandbox)
    print(f"Stopped {sandbox.name or sandbox.id}.")


def approve(id: _Id = None, workspace: WorkspaceOption = Path()) -> None:
    """Show each command that waits for approval in a running sandbox, and ask whether to run it."""
    sandbox = manage.find_running(id, workspace)
    questions = manage.list_questions(sandbox)
    if not questions:
        print("No command waits for approval.")
    for question in questions:
        print(_one_line(question.command), _one_line(question.reason), sep="\n\n")
        manage.answer_question(sandbox, question, approved=_confirmed())


def _confirmed() -> bool:
    if not os.isatty(0):
        complain("Approving needs a terminal, so that a person sees the command. It goes on waiting.")
        raise typer.Exit(1)
    import termios

    termios.tcflush(0, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
    print("Run this command? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
