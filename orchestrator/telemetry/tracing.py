"""Where spans go: to the program's own tracer provider, or else to the endpoint in OTEL_*.

With neither, nothing of OpenTelemetry is imported here.
"""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import anyio

from orchestrator.concurrency.threads import in_thread
from orchestrator.core.access import Caller
from orchestrator.core.events import Ended, Event
from orchestrator.core.state import State

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider as OwnProvider
    from opentelemetry.trace import TracerProvider

    from orchestrator.runtime.response import Observer

_API = "opentelemetry.trace"


@asynccontextmanager
async def tracing(*, serves: bool) -> AsyncIterator[Observer]:
    """An agent may open a runtime for each run, so it does not wait for the exporter at the end."""
    endpoint = _endpoint()
    own = None
    if endpoint and not _global_provider():
        own = _own_provider(at_exit=False) if serves else await in_thread(_lasting, endpoint)

    def observe(state: State, events: list[Event], caller: Caller) -> None:
        ended = events[-1] if events else None
        if type(ended) is not Ended:
            return
        try:
            provider = _global_provider() or own  # a program may set its own at any time
            if provider:
                from orchestrator.telemetry.spans import trace

                trace(provider.get_tracer("orchestrator"), state, ended, caller)
        except Exception:  # a program's own span processor runs here, within our commit
            _logger().exception("tracing failed", response=state.id)

    try:
        yield observe
    finally:
        if own and serves:
            with anyio.CancelScope(shield=True):  # the exporter has a deadline of its own
                await in_thread(own.shutdown)


def current_traceparent() -> str | None:
    """Of the span that the calling program is in."""
    api = sys.modules.get(_API)
    current = getattr(api, "get_current_span", None)  # another thread may be importing it
    span = current().get_span_context() if current else None
    if span is None or not span.is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def _endpoint() -> str | None:
    setting = os.environ.get
    if setting("OTEL_TRACES_EXPORTER") == "none":
        return None
    return setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or setting("OTEL_EXPORTER_OTLP_ENDPOINT")


def _global_provider() -> TracerProvider | None:
    if _API not in sys.modules:
        return None
    from opentelemetry.trace import ProxyTracerProvider, get_tracer_provider

    provider = get_tracer_provider()
    return None if isinstance(provider, ProxyTracerProvider) else provider


@cache
def _lasting(_endpoint: str) -> OwnProvider | None:
    return _own_provider(at_exit=True)


def _own_provider(*, at_exit: bool) -> OwnProvider | None:
    """We never make it the global one: libraries put content in the spans that they give that."""
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import SERVICE_NAME, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:  # a platform may set the variable for everything that it runs
        _logger().warning("no traces are sent: install responses-orchestrator[otel]")
        return None
    resource = Resource.create()
    if SERVICE_NAME not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        name = os.environ.get("OTEL_SERVICE_NAME") or "orchestrator"
        resource = Resource.create({SERVICE_NAME: name})
    provider = TracerProvider(resource=resource, shutdown_on_exit=at_exit)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def _logger() -> Any:
    from orchestrator.diagnostics import get_logger  # slow, and importing an agent imports this

    return get_logger(__name__)
