"""`sandbox audit`: check and read an audit log."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ... import RequestError, manage
from ..._base.text import printable

app = typer.Typer(help="Check and read an audit log.", no_args_is_help=True)

_File = Annotated[str, typer.Argument(metavar="FILE", help="The file that a policy's audit_log names")]
_HEADING = ("version", "number", "time", "sandbox", "event", "hash")
_WIDTH = 200


@app.command()
def verify(
    file: _File,
    expect: Annotated[str | None, typer.Option(metavar="HASH", help="A final hash that was printed earlier")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON")] = False,
) -> None:
    """Find a changed, removed or reordered record (exit 1), or print the final hash."""
    try:
        found = manage.verify_audit_log(file, expect)
    except RequestError as error:
        if error.details.get("argument") == "expected_hash":
            raise RequestError(
                "--expect takes the 64 hexadecimal digits that `sandbox audit verify` printed."
            ) from None
        raise
    if as_json:
        print(json.dumps({"intact": found.fault is None, **asdict(found)}))
    elif found.fault:
        print(f"Not intact: {found.fault}. Sound records before that: {found.records}.")
    else:
        if found.torn_line:
            print(f"Line {found.torn_line}, the last, is torn: a write was cut short, as by a crash.")
        if found.records:
            print(f"Records intact: {found.records}.\nFinal hash: {found.final_hash}")
        else:
            print("The log holds no records.")
    raise typer.Exit(1 if found.fault else 0)


@app.command()
def show(file: _File, full: Annotated[bool, typer.Option("--full", help="Do not shorten long values")] = False) -> None:
    """Print one line for each record. This does not check the hashes."""
    for line in manage.read_audit_log(file):
        if line.record is not None:
            print(printable(_described(line.record, full)).replace("\n", "\\n"))
        elif line.torn:
            print(f"(line {line.number} is torn)")
        else:
            raise RequestError(
                f"Line {line.number} of {file!r} is not an audit record. Run `sandbox audit verify` on it."
            )


def _described(record: Mapping[str, Any], full: bool) -> str:
    time = str(record.get("time"))[:19].replace("T", " ")
    details = [
        f"{name}={_shown(value, full)}" for name, value in record.items() if name not in _HEADING and value is not None
    ]
    return f"{time}Z  {record.get('sandbox')}  {record.get('event')!s:<10}  {' '.join(details)}".rstrip()


def _shown(value: Any, full: bool) -> str:
    text = json.dumps(round(value, 3) if isinstance(value, float) else value, ensure_ascii=False)
    return text if full or len(text) <= _WIDTH else f"{text[:_WIDTH]}…"
