"""`sandbox audit`: check and read an audit log."""

import json
from typing import Annotated, Any

import typer

from ... import RequestError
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
    from ..._guardrails import audit_chain

    expected = None if expect is None else expect.strip().lower()
    if expected is not None and (len(expected) != 64 or expected.strip("0123456789abcdef")):
        raise RequestError("--expect takes the 64 hexadecimal digits that `sandbox audit verify` printed.")
    (records, final_hash), fault, torn_line = audit_chain.verify(file, expected)
    if as_json:
        report = {"intact": fault is None, "records": records, "fault": fault, "torn_line": torn_line}
        print(json.dumps(report | {"final_hash": None if fault or not records else final_hash}))
    elif fault:
        print(f"Not intact: {fault}. Sound records before that: {records}.")
    else:
        if torn_line:
            print(f"Line {torn_line}, the last, is torn: a write was cut short, as by a crash.")
        print(f"Records intact: {records}.\nFinal hash: {final_hash}" if records else "The log holds no records.")
    raise typer.Exit(1 if fault else 0)


@app.command()
def show(file: _File, full: Annotated[bool, typer.Option("--full", help="Do not shorten long values")] = False) -> None:
    """Print one line for each record. This does not check the hashes."""
    from ..._guardrails import audit_chain

    for line, record, torn in audit_chain.read(file):
        if record is not None:
            print(printable(_described(record.fields, full)).replace("\n", "\\n"))
        elif torn:
            print(f"(line {line} is torn)")
        else:
            raise RequestError(f"Line {line} of {file!r} is not an audit record. Run `sandbox audit verify` on it.")


def _described(record: dict[str, Any], full: bool) -> str:
    time = str(record.get("time"))[:19].replace("T", " ")
    details = [
        f"{name}={_shown(value, full)}" for name, value in record.items() if name not in _HEADING and value is not None
    ]
    return f"{time}Z  {record.get('sandbox')}  {record.get('event')!s:<10}  {' '.join(details)}".rstrip()


def _shown(value: Any, full: bool) -> str:
    text = json.dumps(round(value, 3) if isinstance(value, float) else value, ensure_ascii=False)
    return text if full or len(text) <= _WIDTH else f"{text[:_WIDTH]}…"
