"""The shape of messages that a template takes, found by trying it, and fitting messages to it.

Templates do not declare what they take. So `Probe` renders small samples that hold made-up words
("zzask"), and looks for those words in the prompt. What it learns is a `Dialect`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import count, groupby, pairwise
from operator import itemgetter
from typing import Any, Literal, cast

from msgspec import Struct, json
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.core.problems import Problem
from orchestrator.engine import ChatMessage
from orchestrator.prompting.template import Template

LateSystem = Literal["keep", "user", "merge"]
_INSTRUCTING = ("system", "developer")
_role = itemgetter("role")


class Dialect(Struct, frozen=True, omit_defaults=True):
    """The defaults are what nearly every template takes. It is stored with each generation."""

    system: bool = True
    developer: bool = False
    late_system: LateSystem = "keep"
    alternating: bool = False  # no two user messages in a row
    one_call: bool = False  # in a message
    numbered_ids: bool = False  # `functions.NAME:N`
    # The rest matter only where we render.
    string_arguments: bool = False
    reasoning_key: str = "reasoning_content"  # "content": as a part of that
    reasoning_or_text: bool = False  # not both, beside a call


def fit_roles(messages: list[ChatMessage], dialect: Dialect) -> list[ChatMessage]:
    """Arrange the turns as the template wants them. The result is still Chat Completions."""
    head: list[ChatMessage] = []
    body: list[ChatMessage] = []
    for message in messages:
        role = message["role"]
        if role not in _INSTRUCTING:
            body.append(message)
            continue
        role = role if dialect.developer else "system"
        if body and dialect.late_system != "merge":
            role = role if dialect.late_system == "keep" else "user"
            body.append({"role": role, "content": message["content"]})
        else:
            head.append({"role": role, "content": message["content"]})
    if len(head) > 1:
        head = [_joined(list(run)) for _, run in groupby(head, _role)]
    if head and not dialect.system:
        first: ChatMessage = {"role": "user", "content": head.pop()["content"]}
        asks = 1 if body and body[0]["role"] == "user" else 0
        body[:asks] = [_joined([first, *body[:asks]])]
    if dialect.alternating:
        body = _alternating(body)
    if dialect.numbered_ids:
        body = list(_numbered(body))
    if dialect.one_call:
        body = list(_one_call_each(body))
    return head + body


def fit_fields(messages: list[ChatMessage], dialect: Dialect) -> list[Any]:
    """Do what an engine does before it renders: decode arguments, and name the reasoning."""
    return [
        _fit_turn(message, dialect) if len(message) > 2 and message["role"] != "tool" else message
        for message in messages
    ]


def _fit_turn(message: ChatMessage, dialect: Dialect) -> dict[str, Any]:
    turn: dict[str, Any] = dict(message)
    reasoning = turn.pop("reasoning_content", None)
    if reasoning:
        if dialect.reasoning_or_text and "tool_calls" in turn and turn["content"]:
            reasoning = f"{reasoning}\n\n{turn['content']}"
            turn["content"] = ""
        if dialect.reasoning_key == "content":
            thought = {"type": "thinking", "thinking": reasoning}
            turn["content"] = [thought, {"type": "text", "text": turn["content"]}]
        else:
            turn[dialect.reasoning_key] = reasoning
    if "tool_calls" in turn and not dialect.string_arguments:
        turn["tool_calls"] = [
            {**call, "function": {**function, "arguments": json.decode(function["arguments"])}}
            for call in turn["tool_calls"]
            for function in [call["function"]]
        ]
    return turn


def _joined(messages: list[ChatMessage]) -> ChatMessage:
    """Messages of one role, as one."""
    contents = [message["content"] for message in messages if message["content"]]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return {**messages[-1], "content": "\n\n".join(texts)}
    lists = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents]
    return {**messages[-1], "content": [part for parts in lists for part in parts]}


def _alternating(messages: list[ChatMessage]) -> list[ChatMessage]:
    merged: list[ChatMessage] = []
    for role, run in groupby(messages, _role):
        previous = merged[-1]["role"] if merged else None
        if role == "assistant" and previous is None:
            merged.append({"role": "user", "content": "(The conversation begins.)"})
        elif role == "user" and previous == "tool":
            merged.append({"role": "assistant", "content": "(Interrupted.)"})
        turns = list(run)
        merged += [_joined(turns)] if role in ("user", "assistant") else turns
    return merged


def _numbered(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Kimi K2's template prints a call's id where its name belongs."""
    numbers = count()
    renamed = {}
    for message in messages:
        calls = message.get("tool_calls")
        if calls:
            renamed = {c["id"]: f"functions.{c['function']['name']}:{next(numbers)}" for c in calls}
            yield {**message, "tool_calls": [{**c, "id": renamed[c["id"]]} for c in calls]}
        elif "tool_call_id" in message:
            yield {**message, "tool_call_id": renamed[message["tool_call_id"]]}
        else:
            yield message


def _one_call_each(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    waiting: dict[str | None, dict[str, Any]] = {}
    for message in messages:
        calls = message.get("tool_calls")
        if calls:
            waiting = {call["id"]: call for call in calls[1:]}
            message = {**message, "tool_calls": calls[:1]}
        elif call := waiting.get(message.get("tool_call_id")):
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        yield message


SAMPLE_TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": "zz_tool",
            "description": "zzpurpose",
            "parameters": {
                "type": "object",
                "properties": {"zz_key": {"type": "string", "description": "A word."}},
                "required": ["zz_key"],
            },
        },
    }
]


def sample_round(calls: int = 1, text: str = "", reasoning: str = "") -> list[ChatMessage]:
    """A question, calls and their results, with a telltale word in each place."""
    turn: ChatMessage = {"role": "assistant", "content": text, "tool_calls": []}
    if reasoning:
        turn["reasoning_content"] = reasoning
    messages = [_said("user", "zzask"), turn]
    for n in range(calls):
        function = {"name": "zz_tool", "arguments": f'{{"zz_key": "zzvalue{n}"}}'}
        turn["tool_calls"].append({"id": f"call0000{n}", "type": "function", "function": function})
        result = _said("tool", f"zzresult{n}")
        messages.append({**result, "tool_call_id": f"call0000{n}", "name": "zz_tool"})
    return messages


def _said(role: str, text: str) -> ChatMessage:
    return {"role": role, "content": text}


class Probe:
    """Renders small samples with a template, to see what it takes and what it shows."""

    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        self._template = template
        self._variables = variables

    def render(self, messages: list[ChatMessage], dialect: Dialect, tools: bool = True) -> str:
        """The prompt, or "" if the template refuses."""
        fitted = fit_fields(messages, dialect)
        try:
            return self._template.render(fitted, SAMPLE_TOOLS * tools, self._variables, clock.now())
        except Problem:
            return ""

    def dialect(self, late_system: LateSystem) -> Dialect:
        """`late_system` is what to do if the template cannot keep such a message in its place."""
        system = self._takes("system", "user")
        names_developer = re.search("""["']developer["']""", self._template.source) is not None
        keeps_late = self._takes("system", "user", "assistant", "system", "user", "system")
        dialect = Dialect(
            system=system,
            developer=names_developer and self._takes("system", "developer", "user"),
            late_system="keep" if keeps_late else late_system,
            alternating=not self._takes("user", "user"),
        )
        if not _shows_call(self.render(sample_round(), dialect)):
            as_text = replace(dialect, string_arguments=True)
            dialect = as_text if _shows_call(self.render(sample_round(), as_text)) else dialect
        for key in (
            "reasoning_content",
            "reasoning",
            "thinking",
            "thought",
            "tool_plan",
            "content",
        ):
            keyed = replace(dialect, reasoning_key=key)
            prompt = self.render(sample_round(reasoning="zzthought"), keyed)
            if "zzthought" in prompt and not re.search("""zzthought["']}""", prompt):
                both = self.render(sample_round(text="zztext", reasoning="zzthought"), keyed)
                dialect = replace(keyed, reasoning_or_text="zzthought" not in both)
                break
        one, two = (self.render(sample_round(calls), dialect) for calls in (1, 2))
        return replace(dialect, one_call="zzvalue0" in one and "zzvalue1" not in two)

    def renders(self) -> bool:
        return self._takes("user")

    def takes_tools(self, dialect: Dialect) -> bool:
        """Whether it shows the tools on offer, and the result of a call."""
        offer = self.render([_said("user", "zzask")], dialect)
        return "zzpurpose" in offer and "zzresult0" in self.render(sample_round(), dialect)

    def gap_after(self, marker: str, dialect: Dialect) -> str:
        """The whitespace that the template puts after the marker that closes reasoning."""
        prompt = self.render(sample_round(reasoning="zzthought"), dialect)
        found = re.search(rf"zzthought\s*{re.escape(marker)}(\s*)", prompt)
        return found[1][:2] if found else ""

    def end_of_turn(self, dialect: Dialect) -> str | None:
        """The tag that the template puts after an answer."""
        messages = [_said("user", "zzask"), _said("assistant", "zzanswer"), _said("user", "zzask")]
        found = re.search(r"zzanswer\s*(<[^<>\s]+>)", self.render(messages, dialect, tools=False))
        return found[1] if found else None

    def _takes(self, *roles: str) -> bool:
        """Whether messages of these roles all show, in order."""
        messages = [_said(role, f"zzword{n}") for n, role in enumerate(roles)]
        prompt = self.render(messages, Dialect(), tools=False)
        places = [prompt.find(cast(str, message["content"])) for message in messages]
        return places[0] >= 0 and all(a < b for a, b in pairwise(places))


def _shows_call(prompt: str) -> bool:
    """The arguments are there, neither encoded twice nor as Python prints a dict."""
    return "zzvalue0" in prompt and '\\"zz_key' not in prompt and "{'zz_key': 'zz" not in prompt
