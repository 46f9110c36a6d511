"""/metrics, counted from committed events. No label's value comes from a request."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import ASGIApp

from orchestrator import clock
from orchestrator.api.endpoint import Endpoint, Exchange
from orchestrator.concurrency.beat import next_beat
from orchestrator.concurrency.threads import in_thread
from orchestrator.core import events as ev
from orchestrator.core.access import Caller
from orchestrator.core.state import State
from orchestrator.server.workers import METRICS_FOLDER
from orchestrator.services import Services
from orchestrator.settings import Settings

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_TENANTS = 100  # with series of their own, in a process
OTHER = "(other)"  # no tenant can be named so
_PREFIX = "orchestrator_"
_SHORT = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10)
_LONG = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_COUNTED = {ev.GenerationFinished, ev.Ended, ev.BatchJudged, ev.CallReturned, ev.TakenOver}
_SAMPLE_SECONDS = 1


class Metrics:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._registry = CollectorRegistry()
        self._tenants: set[str] = set()
        self._unanswered: set[str] = set()  # responses that have yet to get a token
        # What every response adds waits here for the next sample. Together it costs far less.
        self._counts: defaultdict[Counter, int] = defaultdict(int)
        self._timings: list[tuple[Histogram, float]] = []
        self._has_workers = METRICS_FOLDER in os.environ  # then another may be asked, so none waits

        def make(kind: Any, name: str, about: str, *labels: str, **options: Any) -> Any:
            metric = kind(_PREFIX + name, about, labels, registry=self._registry, **options)
            return cache(metric.labels) if labels else metric  # `labels` is slower than `inc`

        self._responses = make(
            Counter,
            "responses",
            "Responses that ended.",
            *("tenant", "model", "api", "status", "ended_by"),
        )
        self._duration = make(
            Histogram,
            "response_seconds",
            "From a request to its end.",
            *("tenant", "model"),
            buckets=_LONG,
        )
        self._first_token = make(
            Histogram,
            "time_to_first_token_seconds",
            "From a request to the commit of the model's first output.",
            *("tenant", "model"),
            buckets=_LONG,
        )
        self._tokens = make(Counter, "tokens", "Tokens, by kind.", "tenant", "model", "kind")
        self._verdicts = make(
            Counter,
            "verdicts",
            "The gate's verdicts on batches of calls.",
            *("tenant", "model", "verdict", "reason"),
        )
        self._dispatches = make(
            Counter, "dispatches", "Calls that were sent.", "tenant", "server", "outcome"
        )
        self._takeovers = make(Counter, "takeovers", "Responses taken over.", "tenant")
        self._errors = make(Counter, "http_errors", "HTTP errors.", "tenant", "status")
        self._commits = make(Histogram, "commit_seconds", "A commit, with retries.", buckets=_SHORT)
        summed = {"multiprocess_mode": "livesum"}
        self._running = make(Gauge, "running_responses", "Responses that run.", **summed)
        self._open = make(Gauge, "open_requests", "Requests, streams and sockets.", **summed)
        self._held = make(Gauge, "held_bytes", "What counts towards max_held_bytes.", **summed)
        worst = {"multiprocess_mode": "livemax"}
        self._down = make(Gauge, "models_down", "Models with no healthy engine.", **worst)
        self._stale = make(Gauge, "reload_failed", "1 if the last reload failed.", **worst)
        self._passed = make(
            Counter,
            "passed_requests",
            "Embeddings, completions and rerankings that an engine took.",
            *("tenant", "model", "route"),
        )

    def configure(self, settings: Settings) -> None:
        self._settings = settings

    def note_reload(self, *, failed: bool) -> None:
        self._stale.set(failed)

    def count_passed(self, tenant: str, model: str, route: str, usage: ev.Usage) -> None:
        tenant = self._tenant(tenant)
        self._passed(tenant, model, route).inc()
        self._count_tokens(tenant, model, usage)
        self._add_up()

    def _count_tokens(self, tenant: str, model: str, usage: ev.Usage) -> None:
        counts = self._counts
        counts[self._tokens(tenant, model, "input")] += max(usage.input_tokens, 0)
        counts[self._tokens(tenant, model, "output")] += max(usage.output_tokens, 0)
        if usage.cached_tokens > 0:
            counts[self._tokens(tenant, model, "cached")] += usage.cached_tokens
        if usage.reasoning_tokens > 0:
            counts[self._tokens(tenant, model, "reasoning")] += usage.reasoning_tokens

    async def text(self, services: Services, caller: Caller) -> bytes:
        self._sample(services)
        source = self._registry
        if self._has_workers:
            source = CollectorRegistry()
            MultiProcessCollector(source)  # type: ignore[no-untyped-call]
        shown = _Shown(source, None if caller.spans_tenants else caller.tenant)
        return await in_thread(generate_latest, shown)

    def time_commit(self, seconds: float) -> None:
        self._timings.append((self._commits, seconds))

    def observe(self, state: State, events: list[ev.Event], _caller: Caller) -> None:
        if events and type(events[-1]) is ev.Ended:  # its reply goes first
            asyncio.get_running_loop().call_soon(self.count_events, state, events)
        else:
            self.count_events(state, events)

    def count_events(self, state: State, events: list[ev.Event]) -> None:
        for event in events:
            if type(event) is ev.DeltasReceived:
                if self._unanswered and state.id in self._unanswered:
                    self._answered(state)
            elif type(event) is ev.Requested:
                self._unanswered.add(event.id)
            elif type(event) in _COUNTED:
                self._count(state, event)
        if self._has_workers:
            self._add_up()

    def _answered(self, state: State) -> None:
        requested = state.requested
        self._unanswered.remove(requested.id)
        series = self._first_token(self._tenant(requested.tenant), state.model)
        self._timings.append((series, (clock.now() - requested.at) / 1000))

    def _count(self, state: State, event: ev.Event) -> None:
        requested = state.requested
        tenant = self._tenant(requested.tenant)
        model = state.model
        if type(event) is ev.GenerationFinished:
            if event.recorded_in:
                return
            if state.rerouted:  # the state may be ahead of this event
                model = next((g.model for g in state.generations if g.finished is event), model)
            self._count_tokens(tenant, model, event.usage)
        elif type(event) is ev.Ended:
            ends = self._responses(tenant, model, requested.api, event.status, event.ended_by)
            self._counts[ends] += 1
            self._timings.append((self._duration(tenant, model), (event.at - requested.at) / 1000))
            self._unanswered.discard(requested.id)
        elif type(event) is ev.BatchJudged:
            if event.rulings or event.code:
                self._verdicts(tenant, model, event.verdict, event.code or event.verdict).inc()
        elif type(event) is ev.CallReturned:
            sent = state.calls[event.call].dispatched
            if sent and not event.recorded_in:
                known = sent.server in self._settings.mcp_servers
                self._dispatches(tenant, sent.server if known else OTHER, event.outcome).inc()
        elif type(event) is ev.TakenOver:
            self._takeovers(tenant).inc()

    def count_error(self, tenant: str | None, status: int) -> None:
        self._errors(self._tenant(tenant) if tenant else OTHER, status).inc()

    def _tenant(self, name: str) -> str:
        if name not in self._tenants:
            if len(self._tenants) >= MAX_TENANTS:
                return OTHER
            self._tenants.add(name)
        return name

    def _add_up(self) -> None:
        while self._counts:
            counter, amount = self._counts.popitem()
            counter.inc(amount)
        for histogram, seconds in self._timings:
            histogram.observe(seconds)
        self._timings.clear()

    def _sample(self, services: Services) -> None:
        self._add_up()
        running = services.runtime.running
        capacity = services.capacity
        self._running.set(len(running))
        self._open.set(capacity.requests.used)
        self._down.set(services.catalog.down)
        self._held.set(capacity.bytes.used)
        self._unanswered &= set(running)  # one that is let go has no end here

    async def keep_sampling(self, services: Services) -> None:
        while True:
            self._sample(services)
            await next_beat(_SAMPLE_SECONDS)


class _Shown(Collector):
    """A tenant's own series and the server's, or with no tenant all of them."""

    def __init__(self, source: CollectorRegistry, tenant: str | None) -> None:
        self._source = source
        self._tenant = tenant

    def collect(self) -> Iterator[Metric]:
        for metric in self._source.collect():
            metric.samples = [
                sample
                for sample in metric.samples
                if not sample.name.endswith("_created")  # several workers have none
                and (not self._tenant or sample.labels.get("tenant", self._tenant) == self._tenant)
            ]
            if metric.name.startswith(_PREFIX):
                yield metric


async def metrics(exchange: Exchange) -> ASGIApp:
    """Prometheus metrics: a tenant's own, or with a metrics key every tenant's."""
    exchange.share.resize(0)  # so that an idle server shows that it holds nothing
    text = await exchange.http.app.state.metrics.text(exchange.services, exchange.caller)
    return Response(text, media_type=_CONTENT_TYPE)


ENDPOINTS = [Endpoint("GET", "/metrics", metrics, access="metrics", urgent=True)]
