"""Each request's id, and its span for OpenTelemetry.

A span gets the fields of the request's line in the log, and nothing else: no path, header, body or exception's text,
since those can hold a tenant's content or a token. The provider is our own and not the global one, so the spans that
libraries would add, with just such things in them, are never exported.
"""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Scope, Send

from .._base.places import APPLICATION
from .problems import log

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

HEADER = "x-request-id"
_GIVEN_ID = re.compile(r"[A-Za-z0-9_.-]{8,64}")  # A proxy's or a client's id is kept, if it has this form.
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_ATTRIBUTES = {
    "status": "http.response.status_code",
    "reason": "error.type",
    "tenant": "sandbox.tenant",
    "sandbox": "sandbox.id",
}


@dataclass
class Traced:
    """One request."""

    id: str
    trace: str | None = None
    onward: dict[str, str] = field(default_factory=dict)  # headers for the replica to which it is relayed
    fields: dict[str, Any] = field(default_factory=dict)  # of its line in the log
    has_ended: bool = False  # A task that it has started may outlive it, and keeps its context.

    def stamping(self, send: Send) -> Send:
        """An answer that has an id already, from another replica or a server inside a sandbox, keeps that."""

        async def stamped(message: Message) -> None:
            if message["type"].endswith((".start", ".accept")):
                message = {"headers": [], **message}
                MutableHeaders(scope=message).setdefault(HEADER, self.id)
            await send(message)

        return stamped


current: ContextVar[Traced | None] = ContextVar("request", default=None)


class Tracing:
    def __init__(self) -> None:
        self._provider = _provider() if any(map(os.environ.get, _ENDPOINTS)) else None

    @contextmanager
    def request(self, scope: Scope) -> Iterator[Traced]:
        headers = Headers(scope=scope)
        given = headers.get(HEADER, "")
        request = Traced(given if _GIVEN_ID.fullmatch(given) else secrets.token_hex(12))
        request.onward[HEADER] = request.id
        before = current.set(request)
        try:
            if self._provider is None:
                yield request
            else:
                with _span(self._provider, request, headers.get("traceparent", "")):
                    yield request
        finally:
            request.has_ended = True
            current.reset(before)

    def close(self) -> None:
        """Send the spans that still wait. It blocks."""
        if self._provider:
            self._provider.shutdown()


def _provider() -> "TracerProvider | None":
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        # The variable may be set for every program of a cluster, so this is no reason not to start.
        log.warning("no traces are sent", extra={"reason": "pip install 'workspace-sandbox[otel]'"})
        return None
    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or APPLICATION})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


@contextmanager
def _span(provider: "TracerProvider", request: Traced, parent: str) -> Iterator[None]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator = TraceContextTextMapPropagator()
    context = propagator.extract({"traceparent": parent})
    span = provider.get_tracer(APPLICATION).start_span("request", context, trace.SpanKind.SERVER)
    propagator.inject(request.onward, trace.set_span_in_context(span))
    request.trace = trace.format_trace_id(span.get_span_context().trace_id)
    try:
        yield
    finally:
        fields = request.fields
        span.update_name(fields.get("route", "request"))
        span.set_attribute("sandbox.request_id", request.id)
        span.set_attributes({name: fields[key] for key, name in _ATTRIBUTES.items() if fields.get(key)})
        if fields.get("status", 0) >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end()
