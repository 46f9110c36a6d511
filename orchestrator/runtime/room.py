"""Cutting a batch's results to what the model's context has room for.

It is done before a result is logged, so the log holds what the model is shown, in every later
prompt too.
"""

from __future__ import annotations

import anyio
from msgspec.structs import replace

from orchestrator.core.compaction import tokens_since_summary
from orchestrator.core.items import ExecutionError, Item
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.runtime.model import Model
from orchestrator.tools.server import Returned, cut

_ANSWER_TOKENS = 4096  # kept free, or an eighth of a small context
_LEAST_BYTES = 512  # of a result are always shown
_GUESSED_BYTES_PER_TOKEN = 3  # prose has 4; JSON and code, which most results are, have fewer
_COUNT_SECONDS = 2  # a result that is not logged yet is lost in a crash


class Room:
    """A result that fits passes whole. One that does not gets its part of half of what is free."""

    def __init__(self, model: Model, state: State, past: list[Item], calls: int) -> None:
        assert model.context_length
        context = model.context_length
        self._model, self._waiting = model, calls
        self._free = context - min(_ANSWER_TOKENS, context // 8) - _tokens_used(state, past)
        if state.request.truncation == "auto" or state.request.context_management:
            self._free = max(self._free, context // 2)  # older turns will make way

    async def fit(self, returned: Returned) -> Returned:
        result = returned.result
        error = result.error if isinstance(result.error, ExecutionError) else None
        data = (error.text if error else result.output or "").encode()
        kept = await self._take(data)
        if kept == len(data):
            return returned
        size = returned.size or len(data)
        text = cut(data, size, kept)
        if error:
            result = replace(result, error=ExecutionError([{"type": "text", "text": text}]))
        else:
            result = replace(result, output=text)
        return replace(returned, result=result, size=size)

    async def _take(self, data: bytes) -> int:
        """How many of the bytes are shown."""
        kept = tokens = len(data)  # no text has more tokens than bytes
        if kept > max(self._free // self._waiting, _LEAST_BYTES):
            deadline = anyio.current_time() + _COUNT_SECONDS
            tokens = await self._count(data, deadline)
            if tokens > self._free - (self._waiting - 1) * _LEAST_BYTES:
                while kept > _LEAST_BYTES and tokens > (part := self._free // 2 // self._waiting):
                    kept = max(int(0.95 * kept * part / max(tokens, 1)), _LEAST_BYTES)
                    tokens = await self._count(data[:kept], deadline)  # its start may be denser
        self._free -= tokens
        self._waiting -= 1
        return kept

    async def _count(self, data: bytes, deadline: float) -> int:
        model = self._model
        engine = model.replica_for("").engine
        if model.tokenizes(engine):
            with anyio.CancelScope(deadline=deadline, shield=True):  # a cancel keeps results
                try:
                    return len(await model.tokenize(engine, [data.decode(errors="ignore")]))
                except Problem:  # the result must be logged regardless
                    pass
        return len(data) // _GUESSED_BYTES_PER_TOKEN


def _tokens_used(state: State, past: list[Item]) -> int:
    if not state.generations or not (finished := state.generations[-1].finished):
        return int(tokens_since_summary(past + state.history()))  # the calls were approved
    return finished.usage.input_tokens + finished.usage.output_tokens
