"""Measures the sandboxes that this replica holds, and records their usage.

The engine is asked once a round. A sandbox may come and go between two rounds, so the gate also has the meter look at
it before and after each request. That costs no call to the engine, and it gives the time for which the sandbox ran.
"""

import time
from dataclasses import dataclass

import anyio.to_thread

from ... import Sandbox, SandboxError, SandboxPolicy, manage
from ..fleet import Fleet
from ..hosted import Hosted
from ..problems import log
from ..store.accounting import Sample
from ..store.sandboxes import OWN_TENANT
from .events import Collector


@dataclass
class _Watched:
    running_at: float | None = None  # the last look, if it ran then
    seconds: float = 0  # that it has run, and that are yet to be recorded
    box: Sandbox | None = None  # It still has its notices once it has been closed.
    last_notice: str | None = None


class Meter:
    def __init__(self, fleet: Fleet, events: Collector) -> None:
        self._fleet, self._events = fleet, events
        self._watched: dict[Hosted, _Watched] = {}
        self._problems: dict[str, str] = {}  # by backend, so that each is logged once

    def look_at(self, hosted: Hosted, began: float | None = None) -> None:
        """If it has started since the last look, the request that `began` then has started it."""
        watched, now = self._watched.setdefault(hosted, _Watched()), time.time()
        if hosted.box is not watched.box:
            self._collect_denials(hosted, watched)
            watched.box, watched.last_notice, watched.running_at = hosted.box, None, None
        if _is_running(hosted):
            watched.seconds += max(now - (watched.running_at or began or now), 0)
            watched.running_at = now
        else:
            watched.running_at = None

    async def measure(self) -> dict[str, manage.Consumption]:
        """By the names that the engines have for them."""
        engines: dict[tuple[str, str | None], tuple[SandboxPolicy, set[str]]] = {}
        for hosted in self._fleet.all.values():
            if hosted.box and hosted.record.tenant != OWN_TENANT:
                policy = hosted.box.policy
                _, names = engines.setdefault((policy.backend, policy.kubernetes.namespace), (policy, set()))
                names.add(_name_of(hosted))
        found: dict[str, manage.Consumption] = {}
        for policy, names in engines.values():
            try:
                measure = manage.measure_containers
                found |= await anyio.to_thread.run_sync(measure, names, policy, abandon_on_cancel=True)
                self._problems.pop(policy.backend, None)
            except SandboxError as error:
                if self._problems.get(policy.backend) != str(error):
                    log.warning("processor and memory cannot be measured", extra={"reason": str(error)})
                self._problems[policy.backend] = str(error)
        return found

    async def record(self, measured: dict[str, manage.Consumption]) -> None:
        """If the database is away, the seconds wait for the next round."""
        for hosted in self._fleet.all.values():
            if hosted.record.tenant != OWN_TENANT:
                self.look_at(hosted)
        samples = {}
        for hosted, watched in self._watched.items():
            self._collect_denials(hosted, watched)
            record = hosted.record
            is_open = record.details.is_open and not record.doomed
            if is_open and hosted.box is None and not watched.seconds:
                continue  # It is changing hands. Only its container can tell whether it ran meanwhile.
            is_running = is_open and not record.details.is_paused
            samples[hosted] = Sample(
                time.time(), is_running, watched.seconds, measured.get(_name_of(hosted)), hosted.size
            )
        with anyio.CancelScope(shield=True):  # What has been stored must also be subtracted.
            rows = [(hosted.record, sample) for hosted, sample in samples.items()]
            await anyio.to_thread.run_sync(self._fleet.records.usage.record, rows)
        for hosted, sample in samples.items():
            self._watched[hosted].seconds -= sample.seen_running
        self._watched = {
            hosted: watched
            for hosted, watched in self._watched.items()
            if watched.seconds or self._fleet.all.get(hosted.record.id) is hosted
        }

    def _collect_denials(self, hosted: Hosted, watched: _Watched) -> None:
        """What the policy denies to a running command, such as a host, fails no request. It leaves a notice."""
        notices = watched.box.notices if watched.box else ()
        for notice in reversed(notices):
            if notice is watched.last_notice:
                break
            if (code := getattr(notice, "code", "")).endswith("_denied"):
                self._events.add("denial", hosted.record.tenant, hosted.record.id, code, notice)
        if notices:
            watched.last_notice = notices[-1]


def _is_running(hosted: Hosted) -> bool:
    return hosted.box is not None and not hosted.record.details.is_paused


def _name_of(hosted: Hosted) -> str:
    if hosted.record.details.shape:
        return hosted.storage.name
    return str(hosted.storage.directory or f"sandbox-{hosted.record.id}")
