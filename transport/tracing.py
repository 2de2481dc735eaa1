"""OpenTelemetry spans. A request carries its span between actors as a W3C traceparent.

Until `start_tracing` is called nothing is imported, no request gets a traceparent, and no span is made.
"""

import time
from collections.abc import Mapping
from typing import Any

Attribute = str | int | float | bool
_EXPORT_EVERY_MS = 500

_provider: Any = None
_propagator: Any = None


def start_tracing(endpoint: str, host: str) -> None:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    global _provider, _propagator
    resource = Resource.create({"service.name": "greenroom", "service.instance.id": host})
    _provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
    exporter = OTLPSpanExporter(endpoint=endpoint)
    _provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_EVERY_MS))
    _propagator = TraceContextTextMapPropagator()


def _epoch_ns(monotonic_s: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic_s) * 1e9)


def record_span(
    name: str, trace: str, began: float, ended: float | None = None, **attributes: Attribute
) -> None:
    """A finished span under the request's own. Times are those of time.monotonic()."""
    if trace and _provider:
        parent = _propagator.extract({"traceparent": trace})
        span = _provider.get_tracer("greenroom").start_span(
            name, parent, attributes=attributes, start_time=_epoch_ns(began)
        )
        span.end(None if ended is None else _epoch_ns(ended))


class ServerSpan:
    """The span of one HTTP request, under the caller's if the headers name one."""

    def __init__(self, name: str, headers: Mapping[str, str]) -> None:
        self.trace = ""
        self._span: Any = None
        if _provider:
            from opentelemetry.trace import SpanKind, set_span_in_context

            parent = _propagator.extract(headers)
            self._span = _provider.get_tracer("greenroom").start_span(name, parent, SpanKind.SERVER)
            if self._span.is_recording():
                carrier: dict[str, str] = {}
                _propagator.inject(carrier, set_span_in_context(self._span))
                self.trace = carrier["traceparent"]

    def end(self, attributes: Mapping[str, Attribute], failed: bool) -> None:
        if self._span is not None:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes(attributes)
            if failed:
                self._span.set_status(StatusCode.ERROR)
            self._span.end()
