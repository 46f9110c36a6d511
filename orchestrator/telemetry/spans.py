"""OpenTelemetry spans by the GenAI conventions, made from a response's facts when it has ended.

So a response that was taken over is still one tree, and nothing runs for a token.

A sub-agent ends before the call that it works for, and perhaps in another process. So the id of a
call's span, and that of a trace which no caller began, are worked out from the log's own ids.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    Tracer,
    get_current_span,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from orchestrator.core.access import Caller
from orchestrator.core.events import Ended, Usage
from orchestrator.core.state import State

Attributes = Mapping[str, AttributeValue | None]
_NANOSECONDS = 1_000_000  # in a millisecond


class _KnownIds:
    """Stands in for a tracer's own maker of ids."""

    def __init__(self, own: Any, trace_id: int) -> None:
        self.call_id: AttributeValue | None = None  # of the span that is begun next
        self._own = own
        self._trace_id = trace_id

    def generate_trace_id(self) -> int:
        return self._trace_id

    def generate_span_id(self) -> int:
        return _id_from(str(self.call_id), 8) if self.call_id else int(self._own.generate_span_id())

    def is_trace_id_random(self) -> bool:
        return True


def _id_from(log_id: str, size: int) -> int:
    return int.from_bytes(sha256(log_id.encode()).digest()[:size])


def _under_call(call_id: str, trace_id: int, outer: Context, sampler: Any) -> Context:
    """It is sampled if the topmost response is."""
    begun = get_current_span(outer).get_span_context()
    if begun.is_valid:
        trace_id = begun.trace_id
        flags = begun.trace_flags
    else:
        decision = sampler.should_sample(outer, trace_id, "invoke_agent").decision
        flags = TraceFlags(TraceFlags.SAMPLED if decision.is_sampled() else TraceFlags.DEFAULT)
    call = SpanContext(trace_id, _id_from(call_id, 8), is_remote=True, trace_flags=flags)
    return set_span_in_context(NonRecordingSpan(call), outer)


def trace(tracer: Tracer, state: State, ended: Ended, who: Caller) -> None:
    requested = state.requested
    header = {"traceparent": who.traceparent or ""}
    caller = TraceContextTextMapPropagator().extract(header, Context())
    trace_id = _id_from(who.trace_root or state.id, 16)
    ids = _KnownIds(getattr(tracer, "id_generator", None), trace_id)
    if hasattr(tracer, "id_generator") and hasattr(tracer, "sampler"):  # the API promises neither
        if requested.delegated and requested.called_by:
            caller = _under_call(requested.called_by, trace_id, caller, tracer.sampler)
        tracer = copy.copy(tracer)
        vars(tracer)["id_generator"] = ids

    def start(name: str, kind: SpanKind, at: int, parent: Context, given: Attributes) -> Span:
        ids.call_id = given.get("gen_ai.tool.call.id")
        attributes = {key: value for key, value in given.items() if value is not None}
        attributes["gen_ai.operation.name"] = name.partition(" ")[0]
        return tracer.start_span(name, parent, kind, attributes, start_time=at * _NANOSECONDS)

    common: Attributes = {
        "gen_ai.provider.name": "orchestrator",
        "gen_ai.request.model": requested.model,
        "gen_ai.response.model": state.model,
        "gen_ai.response.id": state.id,
        "gen_ai.conversation.id": requested.session,
    }
    outcome: Attributes = {
        "gen_ai.agent.name": requested.agent,
        "orchestrator.called_by": requested.called_by,
        "orchestrator.tenant": requested.tenant,
        "orchestrator.api": requested.api,
        "orchestrator.status": ended.status,
        "orchestrator.ended_by": ended.ended_by,
        "orchestrator.takeovers": state.takeovers,
    }
    attributes = {**common, **outcome, **_tokens(state.usage)}
    kind = SpanKind.INTERNAL if requested.api == "sdk" else SpanKind.SERVER
    whole = start("invoke_agent", kind, requested.at, caller, attributes)
    within = set_span_in_context(whole, caller)
    for generation in state.generations if whole.is_recording() else ():
        started = generation.started
        finished = generation.finished
        failure = generation.failure
        details: Attributes = {
            **common,
            **_tokens(finished.usage if finished else Usage()),
            "gen_ai.request.model": generation.model,
            "gen_ai.response.model": generation.model,
            "gen_ai.request.max_tokens": started.max_tokens,
            "gen_ai.response.finish_reasons": [generation.finish or "abandoned"],
            "orchestrator.mode": started.mode,
            "orchestrator.verdict": generation.judged.verdict if generation.judged else None,
        }
        span = start(f"chat {generation.model}", SpanKind.CLIENT, started.at, within, details)
        _end(span, finished.at if finished else ended.at, failure.code if failure else None)
    for call in state.calls.values() if whole.is_recording() else ():
        sent = call.dispatched
        if sent:
            last = call.returned or call.suspended
            result = call.returned.outcome if call.returned else "ok" if last else "unknown"
            details = {
                "gen_ai.tool.name": sent.tool,
                "gen_ai.tool.type": "extension",
                "gen_ai.tool.call.id": state.output[call.index or 0].id,
                "orchestrator.server": sent.server,
            }
            span = start(f"execute_tool {sent.tool}", SpanKind.INTERNAL, sent.at, within, details)
            at = last.at if last else ended.at
            _end(span, at, None if result == "ok" else f"tool_{result}")
    _end(whole, ended.at, ended.failure.code if ended.failure else None)


def _tokens(usage: Usage) -> dict[str, int]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
    }


def _end(span: Span, at: int, error: str | None) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(at * _NANOSECONDS)
