"""Holding output to a JSON schema, and each call to one of the offered tools.

Left alone, a model this small quotes most calls' arguments as a string.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from orchestrator.core.request import AnswerGrammar
from orchestrator.core.tools import Schema
from orchestrator.engine import EngineError, RawRequest
from orchestrator_adapters import failures
from orchestrator_adapters.local.checkpoint import Array

# Free whitespace lets a weak model write it for ever.
_SPELLING = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}


def _json_rule(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPELLING})


def _arguments_rule(schema: Schema | None, vocabulary: LLTokenizer) -> str:
    schema = {"type": "object"} | (schema or {"properties": {}})
    if "properties" in schema:
        schema = {"additionalProperties": False} | schema
    rule = _json_rule(schema)
    # One schema that llguidance cannot compile should not cost the model every tool.
    unusable = LLMatcher(vocabulary, f"start: {rule}", log_level=0).is_error()
    return _json_rule({"type": "object"}) if unusable else rule


def _call_grammar(tools: list[dict[str, Any]], close: int, vocabulary: LLTokenizer) -> str:
    """What follows the opening marker, in Lark."""
    calls = []
    rules = []
    for number, function in enumerate(tool["function"] for tool in tools):
        head = f'{{"name": {json.dumps(function["name"])}, "arguments": '
        calls.append(f"{json.dumps(head)} arguments{number}")
        rule = _arguments_rule(function.get("parameters"), vocabulary)
        rules.append(f"arguments{number}: {rule}")
    return "\n".join([f'start: "\\n" ({" | ".join(calls)}) "}}\\n" <[{close}]>', *rules])


def _asked_grammar(asked: AnswerGrammar) -> str:
    if asked.kind == "regex":
        return LLMatcher.grammar_from_regex(asked.value)
    return "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in asked.value)


def _matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0]
        raise EngineError(f"The local engine cannot enforce this schema: {reason}")
    return matcher


class Constraint:
    """`markers` are the tokens that open and close a call, if the model has them."""

    def __init__(
        self, request: RawRequest, vocabulary: LLTokenizer, markers: tuple[int, int] | None
    ) -> None:
        self._active: LLMatcher | None = None
        self._call: LLMatcher | None = None
        self._open, self._close = markers or (-1, -1)
        asked = request.grammar.asked if request.grammar else None
        if asked:
            self._active = _matcher(vocabulary, _asked_grammar(asked))
        elif request.grammar:
            if request.grammar.json_schema is None:
                raise failures.unsupported("local", "a structural tag")
            # The token that closes a value often holds a newline. Denied it, the model rambles on.
            rule = _json_rule(request.grammar.json_schema)
            self._active = _matcher(vocabulary, f'start: value "\\n"?\nvalue: {rule}')
        elif request.tools and markers:
            self._call = _matcher(vocabulary, _call_grammar(request.tools, self._close, vocabulary))

    def mask(self, logits: Array) -> Array:
        if self._active is None:
            return logits
        allowed = np.frombuffer(self._active.compute_logit_bias(), np.uint8)[: len(logits)]
        if self._active.is_error():
            reason = self._active.get_error().partition("\n")[0]
            raise failures.broken(f"The local engine could not follow the schema: {reason}")
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        if self._active is not None:
            self._active.consume_token(token)
            if self._call is not None and token == self._close:
                self._active = None
        elif self._call is not None and token == self._open:
            self._active = self._call.deep_copy()
