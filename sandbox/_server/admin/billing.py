"""Usage records, as JSON and as CSV."""

import csv
import io
import json
import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from anyio.to_thread import run_sync
from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse

from ..routes.common import fleet_of
from ..store.accounting import Amounts
from .common import Whose, moment

router = APIRouter(tags=["operator"])
_Pages = AsyncIterator[list[dict[str, Any]]]
_END_OF_TIME = 1e12
_PLAIN_START = re.compile(r"[A-Za-z0-9]")


class _Amounts(BaseModel):
    running_seconds: float = Field(description="For which it was open and not paused")
    cpu_seconds: float
    memory_gib_seconds: float
    disk_gib_seconds: float


class UsageRecord(_Amounts):
    hour: datetime = Field(description="Its start")
    tenant: str
    sandbox: str
    policy: str
    metadata: dict[str, str]


class UsageTotal(_Amounts):
    hour: datetime | None = None
    tenant: str | None = None


_COLUMNS = ("hour", "tenant", "sandbox", "policy", *Amounts._fields, "metadata")


async def _period(
    since: Annotated[datetime | None, Query(description="Hours that start then or later. UTC if no zone")] = None,
    until: Annotated[datetime | None, Query(description="Hours that start before then")] = None,
) -> tuple[float, float]:
    return (_seconds(since) if since else 0, _seconds(until) if until else _END_OF_TIME)


def _seconds(given: datetime) -> float:
    return given.replace(tzinfo=given.tzinfo or UTC).timestamp()


Period = Annotated[tuple[float, float], Depends(_period)]


@router.get("/usage", response_model=list[UsageRecord], responses={200: {"content": {"text/csv": {}}}})
async def report_usage(
    request: Request, tenant: Whose, period: Period, format: Literal["json", "csv"] | None = None
) -> StreamingResponse:
    """One record for each sandbox and hour, oldest first. `Accept: text/csv` does as `format=csv`."""
    usage = fleet_of(request).records.usage
    first = await run_sync(usage.page, tenant, *period, (-1, ""))  # so that a failure can still be an answer

    async def pages() -> _Pages:
        page = first
        while page:
            yield [_for_export(row) for row in page]
            page = await run_sync(usage.page, tenant, *period, (page[-1]["hour"], page[-1]["sandbox"]))

    if format == "csv" or (format is None and request.headers.get("accept", "").startswith("text/csv")):
        headers = {"Content-Disposition": 'attachment; filename="usage.csv"'}
        return StreamingResponse(_as_csv(pages()), media_type="text/csv", headers=headers)
    return StreamingResponse(_as_json(pages()), media_type="application/json")


@router.get("/usage/totals", response_model_exclude_none=True)
async def report_usage_totals(
    request: Request, tenant: Whose, period: Period, by: Literal["tenant", "hour"] = "tenant"
) -> list[UsageTotal]:
    """The sums of those records."""
    totals = await run_sync(fleet_of(request).records.usage.totals, by, tenant, *period)
    if by == "hour":
        return [UsageTotal(hour=moment(hour), **amounts._asdict()) for hour, amounts in totals.items()]
    return [UsageTotal(tenant=name, **amounts._asdict()) for name, amounts in totals.items()]


def _for_export(row: dict[str, Any]) -> dict[str, Any]:
    shown = row | {name: round(row[name], 3) for name in Amounts._fields}
    shown["hour"] = f"{moment(row['hour']):%Y-%m-%dT%H:%M:%SZ}"
    return {name: shown[name] for name in _COLUMNS}


async def _as_json(pages: _Pages) -> AsyncIterator[str]:
    yield "["
    separator = ""
    async for page in pages:
        yield separator + ",".join(map(json.dumps, page))
        separator = ","
    yield "]"


async def _as_csv(pages: _Pages) -> AsyncIterator[str]:
    yield ",".join(_COLUMNS) + "\r\n"
    async for page in pages:
        text = io.StringIO()
        csv.writer(text).writerows([_cell(value) for value in row.values()] for row in page)
        yield text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet obeys a cell that starts with one of several signs, so only a letter or a digit may start one."""
    if isinstance(value, dict):
        # A spreadsheet that splits lines at semicolons would start a cell inside the JSON, where a tenant has chosen
        # the text. JSON has its own escape for that, as for tabs and line breaks.
        return json.dumps(value, separators=(",", ":")).replace(";", "\\u003b")
    if isinstance(value, str) and not _PLAIN_START.match(value):
        return f"'{value}"
    return value
