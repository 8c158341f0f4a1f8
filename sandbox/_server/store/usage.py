"""What sandboxes use: readings of the last minutes, and records by the hour that outlive the sandbox.

A sandbox's mark says how far its usage has been recorded. The mark moves in the same transaction that adds to the
records, so neither a crash nor a hand-over to another replica counts anything twice.
"""

import time
from collections import defaultdict
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, delete, func, select, tuple_

from .accounting import HOUR, Amounts, Mark, Sample, advance, by_hour
from .database import Database
from .sandboxes import OWN_TENANT, Details, Record
from .tables import meters, readings, sandboxes, usage

HISTORY_SECONDS = 900
_IDLE_SECONDS = 60  # A sandbox that only lies on the disk is recorded this seldom.
_KEPT_SECONDS = 400 * 86400
_MAX_METADATA = 1024  # characters; a tenant chooses it, and each hour's record repeats it
_PAGE = 1000


class Reading(NamedTuple):
    time: float
    cpu: float | None  # in cores
    memory: int | None
    disk: int | None


class Load(NamedTuple):
    """Averages over a period."""

    time: float
    running: float
    cpu: float
    memory: float


def short_metadata(metadata: dict[str, str]) -> dict[str, str]:
    """The entries that fit."""
    kept, room = {}, _MAX_METADATA
    for name, value in metadata.items():
        if (size := len(name) + len(value) + 1) <= room:
            kept[name], room = value, room - size
    return kept


class Usage:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, samples: list[tuple[Record, Sample]]) -> None:
        """Those that no replica holds are recorded too, since their files still take room."""
        now = time.time()
        new_marks, new_readings, new_usage = [], [], []
        with self._database.alone() as connection:
            marks = _marks(connection, select(meters))
            for record, sample in _with_unheld(connection, samples, now):
                before = marks.get(record.id) or Mark(time=record.created)
                if not _is_worth_recording(before, sample):
                    continue
                after, amounts = advance(before, sample)
                key = {"sandbox": record.id, "time": after.time}
                new_marks.append(key | {"details": after.model_dump(exclude={"time"})})
                if sample.is_running:
                    values = after.model_dump(include={"cpu", "memory", "disk"})
                    new_readings.append(key | values | {"tenant": record.tenant, "seconds": amounts.running_seconds})
                for hour, share in by_hour(amounts, before.time, after.time):
                    if any(share):
                        new_usage.append(_usage_row(record, hour, share))
            self._write(connection, new_marks, new_readings, new_usage)
            connection.execute(delete(readings).where(readings.c.time < now - HISTORY_SECONDS))
            connection.execute(delete(usage).where(usage.c.hour < now - _KEPT_SECONDS))
            # A mark outlasts its sandbox for a while, since the last sample may be still to come.
            is_gone = meters.c.sandbox.not_in(select(sandboxes.c.id))
            connection.execute(delete(meters).where(is_gone, meters.c.time < now - 24 * HOUR))

    def _write(self, connection: Connection, marks: list[Any], new_readings: list[Any], new_usage: list[Any]) -> None:
        if marks:
            new = self._database.insert(meters)
            replaced = {name: new.excluded[name] for name in ("time", "details")}
            connection.execute(new.on_conflict_do_update(index_elements=["sandbox"], set_=replaced), marks)
        if new_readings:
            connection.execute(self._database.insert(readings).on_conflict_do_nothing(), new_readings)
        if new_usage:
            new = self._database.insert(usage)
            added: dict[str, Any] = {name: usage.c[name] + new.excluded[name] for name in Amounts._fields}
            added["metadata"] = new.excluded["metadata"]
            connection.execute(new.on_conflict_do_update(index_elements=["sandbox", "hour"], set_=added), new_usage)

    def history(self, sandbox_id: str) -> list[Reading]:
        """Oldest first."""
        return self._readings(select(readings).filter_by(sandbox=sandbox_id)).get(sandbox_id, [])

    def histories(self, tenant: str | None, seconds: float) -> dict[str, list[Reading]]:
        return self._readings(_of(tenant, select(readings).where(readings.c.time > time.time() - seconds)))

    def _readings(self, query: Select[Any]) -> dict[str, list[Reading]]:
        found = defaultdict(list)
        with self._database.connected() as connection:
            for row in connection.execute(query.order_by(readings.c.time)):
                found[row.sandbox].append(Reading(row.time, row.cpu, _whole(row.memory), _whole(row.disk)))
        return found

    def latest(self, tenant: str) -> dict[str, Reading]:
        """Of those that run."""
        running = [(record.id, mark) for record, mark in self.sandboxes(tenant) if mark.is_running]
        return {name: Reading(mark.time, mark.cpu, mark.memory, mark.disk) for name, mark in running}

    def sandboxes(self, tenant: str | None) -> list[tuple[Record, Mark]]:
        """Oldest first, and without their variables."""
        with self._database.connected() as connection:
            marks = _marks(connection, select(meters).where(meters.c.sandbox.in_(_of(tenant, select(sandboxes.c.id)))))
            records = _records(connection, _of(tenant, select(sandboxes)).order_by(sandboxes.c.created))
        return [(record, marks.get(record.id) or Mark(time=record.created)) for record in records]

    def tenant_of(self, sandbox_id: str) -> str | None:
        if not (sandbox_id.isascii() and sandbox_id.isalnum()):  # PostgreSQL fails on a NUL character.
            return None
        with self._database.connected() as connection:
            found = _records(connection, select(sandboxes).filter_by(id=sandbox_id))
        return found[0].tenant if found else None

    def load(self, tenant: str | None, until: float, period: int) -> list[Load]:
        """For each whole period of the history, oldest first."""
        last = int(until // period)
        numbers = range(int((time.time() - HISTORY_SECONDS) // period) + 1, last)
        sums = {number: [0.0, 0.0, 0.0] for number in numbers}
        query = select(readings.c.time, readings.c.seconds, readings.c.cpu, readings.c.memory)
        with self._database.connected() as connection:
            rows: Any = connection.execute(_of(tenant, query)).all()
        for end, seconds, cpu, memory in rows:
            # A reading stands for the time since the one before, which may reach into several periods.
            for number in range(max(int((end - seconds) // period), numbers.start), min(int(end // period) + 1, last)):
                share = (min(end, (number + 1) * period) - max(end - seconds, number * period)) / period
                for index, value in enumerate((1, cpu, memory)):
                    sums[number][index] += (value or 0) * share
        return [Load(number * period, *values) for number, values in sums.items()]

    def page(self, tenant: str | None, since: float, until: float, after: tuple[float, str]) -> list[dict[str, Any]]:
        """The next records in the order of their hour and sandbox. It is empty at the end."""
        query = _of(tenant, select(usage)).where(usage.c.hour >= since, usage.c.hour < until)
        query = query.where(tuple_(usage.c.hour, usage.c.sandbox) > after)
        with self._database.connected() as connection:
            rows = connection.execute(query.order_by(usage.c.hour, usage.c.sandbox).limit(_PAGE))
            return [dict(row) for row in rows.mappings()]

    def totals(self, by: str, tenant: str | None, since: float, until: float) -> dict[Any, Amounts]:
        """`by` is "hour" or "tenant"."""
        query = select(usage.c[by], *(func.sum(usage.c[name]) for name in Amounts._fields))
        query = _of(tenant, query).where(usage.c.hour >= since, usage.c.hour < until)
        with self._database.connected() as connection:
            rows = connection.execute(query.group_by(usage.c[by]).order_by(usage.c[by]))
            return {key: Amounts(*amounts) for key, *amounts in rows}


def _of(tenant: str | None, query: Select[Any]) -> Select[Any]:
    return query if tenant is None else query.filter_by(tenant=tenant)


def _whole(number: float | None) -> int | None:
    return None if number is None else int(number)


def _marks(connection: Connection, query: Select[Any]) -> dict[str, Mark]:
    return {row.sandbox: Mark(time=row.time, **row.details) for row in connection.execute(query)}


def _records(connection: Connection, query: Select[Any]) -> list[Record]:
    rows = connection.execute(query.where(sandboxes.c.tenant != OWN_TENANT, sandboxes.c.doomed == 0))
    return [
        Record(row.id, row.tenant, row.policy, row.created, row.expires, details=Details.model_validate(row.details))
        for row in rows
    ]


def _with_unheld(connection: Connection, samples: list[tuple[Record, Sample]], now: float) -> list[Any]:
    # One that is open is between two replicas. Its next holder will find out whether it ran meanwhile.
    sampled = {record.id for record, _ in samples}
    unheld = _records(connection, select(sandboxes).where(sandboxes.c.holder.is_(None)))
    return samples + [(each, Sample(now)) for each in unheld if not each.details.is_open and each.id not in sampled]


def _is_worth_recording(before: Mark, sample: Sample) -> bool:
    has_run = before.is_running or sample.is_running or sample.seen_running > 0
    has_news = sample.consumption is not None or sample.disk not in (None, before.disk)
    return has_run or has_news or sample.time - before.time >= _IDLE_SECONDS


def _usage_row(record: Record, hour: int, amounts: Amounts) -> dict[str, Any]:
    whose = {"sandbox": record.id, "tenant": record.tenant, "policy": record.policy}
    return whose | {"hour": hour, "metadata": short_metadata(record.details.metadata)} | amounts._asdict()
