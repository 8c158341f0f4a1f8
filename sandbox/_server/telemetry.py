"""Metrics for Prometheus, and a log of one JSON object a line. Neither holds a command, a file or a token."""

import json
import logging
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .fleet import Fleet
from .tracing import Tracing, current

_FIELDS = ("route", "status", "seconds", "tenant", "sandbox", "policy", "reason", "url", "file", "by")
_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self.calls = 0
        self.tracing = Tracing()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("sandbox_requests", "Requests answered", ("route", "status"), registry=registry)
        self._seconds = Histogram(
            "sandbox_request_seconds", "Time to answer", ("route",), buckets=_BUCKETS, registry=registry
        )
        every = fleet.all.values()
        for name, meaning, value in (
            ("calls", "Requests in progress", lambda: self.calls),
            ("sandboxes", "Sandboxes that this replica holds, open or idle", lambda: len(every)),
            ("pooled_sandboxes", "Sandboxes that wait in pools", lambda: sum(map(len, fleet.pools.values()))),
            ("open_sandboxes", "Sandboxes that may hold a container", lambda: sum(bool(each.box) for each in every)),
            ("workspace_bytes", "Disk in use, as last measured", lambda: sum(each.size or 0 for each in every)),
        ):
            Gauge(f"sandbox_{name}", meaning, registry=registry).set_function(value)

    def observe(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **{name: value for name in _FIELDS if (value := getattr(record, name, None)) is not None},
        }
        if (request := current.get()) and not request.has_ended:
            line["request"] = request.id
            if request.trace:
                line["trace"] = request.trace
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("sandbox").handlers.clear()
    logging.getLogger("sandbox").setLevel(logging.INFO)
