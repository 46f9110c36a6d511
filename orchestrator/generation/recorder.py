"""Reading a generation's engine requests into events, and keeping count of their tokens."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

from msgspec.structs import replace

from orchestrator import clock
from orchestrator.core import events as ev
from orchestrator.core.items import Logprob
from orchestrator.core.request import Request
from orchestrator.engine import (
    ChatRequest,
    Ending,
    Engine,
    EngineError,
    RawRequest,
    Sampling,
)
from orchestrator.generation.citing import CitingOutput
from orchestrator.generation.job import GenerationJob
from orchestrator.generation.markers import scanner_for
from orchestrator.generation.negotiation import Negotiation, words_of
from orchestrator.generation.overrun import OutputAllowance, Read, limit_of
from orchestrator.generation.tally import Tally
from orchestrator.models.model import Model
from orchestrator.models.refusals import EVERYONE
from orchestrator.parsing import Channel, Piece

_FOR_SUMMARIES = ("lora", "lora_path", "num_ctx", "priority")
_CHARACTERS = 4  # of a usual token
_OPENING_CHUNKS = 16  # a first word may follow this much markup, and still not wait for a tick


def sampling_of(request: Request) -> Sampling:
    return Sampling(
        request.temperature,
        request.top_p,
        request.top_k,
        request.min_p,
        request.presence_penalty,
        request.frequency_penalty,
        request.repetition_penalty,
        request.seed,
        request.stop,
        request.top_logprobs or 0 if request.wants_logprobs else None,
        request.extensions.passed,
    )


def summary_sampling(request: Request) -> Sampling:
    """What is meant for the answer, such as a stop sequence, would spoil a summary unnoticed."""
    passed = {k: v for k, v in request.extensions.passed.items() if k in _FOR_SUMMARIES}
    return replace(sampling_of(request), stop=[], passed=passed)


def _was_asked_to_cut(request: RawRequest | ChatRequest, ending: Ending) -> bool:
    return ending.reported == "repetition" and "repetition_detection" in request.sampling.passed


def new_request_id() -> str:
    return os.urandom(16).hex()


def _raise_refusal(first: Read, ending: Ending | None) -> None:
    error = ending.error if ending and not first else None
    if isinstance(error, EngineError) and (error.said or error.status == 400):
        raise error


def _is_clean(ending: Ending | None) -> bool:
    return ending is not None and ending.error is None


def _estimate(
    chunks: int, allowance: OutputAllowance, limit: int, ending: Ending | None, mode: type
) -> int:
    """The tokens of an engine that reports none. Its parser may pass on a token in parts."""
    if allowance.holds_more_than(chunks):
        most = limit if ending and ending.finish == "length" else limit - 1
        return max(chunks, allowance.least_tokens, min(allowance.characters // _CHARACTERS, most))
    if mode is RawRequest:
        return chunks
    likely = allowance.likely_tokens(chunks)
    if allowance.least_tokens >= limit or likely == chunks == limit:
        return likely
    if ending and ending.finish == "length":
        return min(chunks, limit)
    # Reaching the limit would overrule the engine's finish reason, which a guess must not do.
    return min(likely, limit - 1)


class Recorder:
    """One generation. It is one engine request, unless a grammar has to wait for its moment."""

    def __init__(
        self, job: GenerationJob, model: Model, engine: Engine, estimated_input: int
    ) -> None:
        extensions = job.request.extensions
        private = bool(extensions.passed or extensions.template_kwargs)
        tenant = job.cache_salt or EVERYONE  # without keys there is no salt, and one tenant
        self.negotiation = Negotiation(model, engine, tenant, private=private)
        self.tally: Tally | None = None  # of the request under way, if it may be aborted
        self._job = job
        self._append = job.append
        # A summary is for the model, which goes on citing by it.
        scanner = None if job.step.summarising else scanner_for(job.request, job.history)
        if scanner:
            self._append = CitingOutput(scanner, job.append).take
        self._engine = engine
        self._model = model
        self._estimated_input = estimated_input
        self._input: tuple[int, int] | None = None  # the prompt's tokens, and how many were cached
        self._accepted = False
        self._has_text = False
        self._chunks = 0
        self._characters = 0
        self._reasoning_chunks = 0
        self._reported_reasoning = 0
        self.output_tokens = 0
        self.carried = 0  # about how many tokens of output the next request's prompt holds

    async def run(
        self,
        request: RawRequest | ChatRequest,
        take: Callable[[Read], bool],
        *,
        may_abort: bool = False,
    ) -> Ending | None:
        """Give `take` each read. If it returns True the request is aborted, and has no ending.

        An aborted request reports no usage, so with `may_abort` its tokens are counted here.
        """
        negotiation = self.negotiation
        request = negotiation.begin(request)
        limit = limit_of(request.max_tokens, self._model.context_length)
        while True:
            self.tally = Tally() if may_abort else None
            before = self.output_tokens
            try:
                ending = await self._read(request, take, request.max_tokens or limit)
            except EngineError as error:
                # An engine may yet abort the refused request, by its id.
                request = replace(negotiation.after(error), request_id=new_request_id())
                continue
            if self.tally and self.tally.is_rough and self._model.tokenizes(self._engine):
                with suppress(EngineError):
                    tokens = await self._model.tokenize(self._engine, ["".join(self.tally.texts)])
                    self.output_tokens = before + len(tokens)
            self.tally = None
            return ending

    async def _read(
        self, request: RawRequest | ChatRequest, take: Callable[[Read], bool], limit: int
    ) -> Ending | None:
        """A refusal is raised, even one that comes as the first event of a stream."""
        job = self._job
        negotiation = self.negotiation
        tally = self.tally
        chunks = 0
        allowance = OutputAllowance(limit, raw=type(request) is RawRequest)
        aborted = False
        stream = await self._engine.generate(request)

        def take_and_count(parts: Read) -> bool:
            """Returns whether that was the last read."""
            nonlocal chunks, aborted
            chunks += allowance.spend(parts)
            if tally:
                tally.add(parts)
            if parts:
                aborted = take(parts)
            return aborted or allowance.exceeded or stream.ending is not None

        try:
            if not self._accepted:
                self._accepted = True
                job.accepted()
            while True:
                parts = await stream.read()
                if not chunks:
                    _raise_refusal(parts, stream.ending)
                    if parts:
                        job.answering()
                    if negotiation.unsettled and (parts or _is_clean(stream.ending)):
                        negotiation.accepted()
                if take_and_count(parts):
                    break
                may_wait = chunks > (0 if self._has_text else _OPENING_CHUNKS)
                if may_wait and await job.pacer.pace(stream, take_and_count):
                    break
            if aborted:
                return None
            if allowance.exceeded:
                return Ending("length")
            ending = stream.ending
            if ending and request.sampling.passed and _was_asked_to_cut(request, ending):
                return replace(ending, finish="length", error=None)
            return ending
        finally:
            job.pacer.forget(stream)
            stream.close()
            usage = stream.ending.usage if stream.ending else None
            self._chunks += chunks
            self._characters += allowance.characters
            written = usage.output_tokens if usage else 0
            if written or allowance.exceeded:
                self.tally = None  # there is nothing left to count
            elif tally and not stream.ending:
                written = tally.tokens
            else:
                self.tally = None
                written = _estimate(chunks, allowance, limit, stream.ending, type(request))
            self.output_tokens += max(written, limit) if allowance.exceeded else written
            if usage and usage.input_tokens and self._input is None:
                tokens = max(usage.input_tokens - self.carried, 0)
                self._input = tokens, min(usage.cached_tokens, tokens)
            self._reported_reasoning = usage.reasoning_tokens if usage else 0

    async def is_refused(self, sample: RawRequest) -> bool | None:
        """Try a request of our own, which is no part of the output. None: that cannot be told."""
        try:
            stream = await self._engine.generate(self.negotiation.begin(sample))
            with closing(stream):
                _raise_refusal(await stream.read(), stream.ending)
        except EngineError as error:
            return True if words_of(error) else None
        return False

    def tokens_of(self, chunks: list[str]) -> int:
        """About how many tokens these chunks of the output hold."""
        if self.output_tokens <= self._chunks or not self._characters:
            return len(chunks)
        return max(len(chunks), self.output_tokens * sum(map(len, chunks)) // self._characters)

    def unchanged(self, channel: Channel, raw: list[str], logprobs: list[Logprob]) -> None:
        self._has_text = True
        if channel == "reasoning":
            self._reasoning_chunks += len(raw)
        self._append(ev.DeltasReceived(channel=channel, content=ev.Deltas(raw, None, logprobs)))

    def parsed(
        self,
        raw: list[str],
        pieces: list[Piece],
        logprobs: list[Logprob],
        channel: Channel | None = None,
    ) -> None:
        if pieces and pieces == [(pieces[0][0], text) for text in raw]:
            return self.unchanged(pieces[0][0], raw, logprobs)
        self._has_text |= bool(pieces)
        self._reasoning_chunks += min(sum(piece[0] == "reasoning" for piece in pieces), len(raw))
        deltas = ev.Deltas(raw, pieces, logprobs)
        self._append(ev.DeltasReceived(channel=channel, content=deltas))

    def call_fragments(self, raw: list[str]) -> None:
        self._append(ev.DeltasReceived(channel="call", content=ev.Deltas(raw)))

    def continued(self, reason: str, content: ev.Continuation) -> None:
        self._append(ev.GenerationContinued(at=clock.now(), reason=reason, content=content))

    def finished(self, ending: Ending | None, calls: Iterable[tuple[str, str, bool]]) -> None:
        """Close the generation. It has no `ending` if it was cancelled."""
        append = self._append
        for name, arguments, complete in calls:
            append(ev.CallParsed(complete=complete, content=ev.CallText(name, arguments)))
        failure = None
        content = ev.FinishContent()
        if ending and ending.error:
            failure = ending.error.failure
            content = ev.FinishContent(ending.error.message)
        elif ending and (ending.stop_sequence or ending.extras):
            content = ev.FinishContent(stop_sequence=ending.stop_sequence, extras=ending.extras)
        append(
            ev.GenerationFinished(
                at=clock.now(),
                finish=ending.finish if ending else "cancelled",
                reported=ending.reported if ending else None,
                usage=self._usage(),
                without=sorted(self.negotiation.conceded),
                failure=failure,
                content=content,
            )
        )

    def _usage(self) -> ev.Usage:
        if not self._chunks and not self.output_tokens and self._input is None:
            return ev.Usage()
        tokens, cached = self._input or (self._estimated_input, 0)
        share = min(self._reasoning_chunks / self._chunks, 1) if self._chunks else 0
        reasoning = self._reported_reasoning or round(self.output_tokens * share)
        return ev.Usage(tokens, self.output_tokens, cached, reasoning)
