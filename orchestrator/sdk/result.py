"""What a run came to: a view of its responses' states."""

from __future__ import annotations

import json as plain_json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Generic, Literal

from msgspec import json, structs
from pydantic_core import to_json
from typing_extensions import TypeVar

from orchestrator.calls.call import Call as Call
from orchestrator.calls.call import arguments_of
from orchestrator.calls.tool_question import ToolQuestion as ToolQuestion
from orchestrator.core import events as ev
from orchestrator.core.elicitation import ELICITATION
from orchestrator.core.events import EndedBy, FinalStatus, Usage
from orchestrator.core.ids import is_question
from orchestrator.core.items import McpApprovalRequest, McpApprovalResponse, McpCall, Message
from orchestrator.core.problems import Problem
from orchestrator.core.spending import total_usage
from orchestrator.core.state import State
from orchestrator.core.suspension import resumed_calls

Output = TypeVar("Output", default=str, covariant=True)
Parse = Callable[[str], Output]


def denied_calls(state: State) -> list[Call]:
    """Those that a response was told not to run. The Responses API has no item for them."""
    refused = (each for each in state.requested.content.approvals if not each.approved)
    denials = [each for each in refused if not is_question(each.request_id)]  # or a sub-agent's
    if not denials:
        return []
    answers = (item for item in state.request.input if isinstance(item, McpApprovalResponse))
    reasons = {answer.approval_request_id: answer.reason for answer in answers}
    return [
        Call(
            each.request_id,
            each.server,
            each.tool,
            arguments_of(each.arguments),
            "denied",
            error=reasons.get(each.request_id) or "It was not approved.",
        )
        for each in denials
    ]


@dataclass(frozen=True, slots=True)
class Citation:
    """A page or a file that a search found, and the part of the answer for which it is cited."""

    text: str  # the answer from `start` to `end`
    start: int
    end: int
    title: str  # of the page, or the file's name
    url: str | None
    file_id: str | None

    @classmethod
    def of(cls, cited: ev.CitedSpan, text: str) -> Citation:
        url = cited.url or None
        return cls(text, cited.start, cited.end, cited.title, url, cited.file_id or None)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class JsonObject(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class NoAnswer(Problem):
    """The run has no answer to read. `result` holds what it did do."""

    def __init__(self, result: Result[Any]) -> None:
        super().__init__(f"Run {result.id} has no answer. {result.error}", code="no_answer")
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return NoAnswer, (self.result,)


class Result(Generic[Output]):
    """A run: one response, or several where approvals or a crash came between."""

    id: str  # of the last response; it names the session
    agent: str | None  # the name of the one that had the run at its end
    model: str  # the one that answered, which may be a fallback
    status: FinalStatus | Literal["in_progress"]
    ended_by: EndedBy | None
    error: str | None  # why there is no answer
    usage: Usage  # with that of its sub-agents, at every depth
    citations: list[Citation]  # in `text`

    def __init__(
        self, states: Sequence[State], parse: Parse[Output] | Mapping[str | None, Parse[Any]]
    ) -> None:
        """`parse` reads the answer. Where agents hand off, each has its own."""
        last = states[-1]
        if isinstance(parse, Mapping):
            parse = parse.get(last.agent) or next(iter(parse.values()))
        self.agent = last.agent
        self.id = last.id
        self.model = last.model
        self.status = last.status
        self.ended_by = last.ended.ended_by if last.ended else None
        self._responses = [(denied_calls(state), state.items()) for state in states]
        self._items = [item for _, items in self._responses for item in items]
        self.usage = total_usage(states)
        self.error = _why_unanswered(last)
        self._asked = [item for item in last.output if isinstance(item, McpApprovalRequest)]
        self._text = last.answer
        self.citations = [Citation.of(c, self._text[c.start : c.end]) for c in last.citations]
        if not self.error and not self._text.strip():
            self.error = "The model ended its turn without saying anything."
        if not self.error:
            try:
                self._output = parse(self._text)
            except ValueError as error:
                self.error = f"The model's answer is not a valid output_type: {error}"

    @property
    def ok(self) -> bool:
        """Whether there is an answer."""
        return self.error is None

    @property
    def text(self) -> str:
        """The answer. Raises NoAnswer if the run was cut off, refused, paused or failed."""
        if self.error:
            raise NoAnswer(self)
        return self._text

    @property
    def output(self) -> Output:
        """The answer as the agent's `output_type`. Raises NoAnswer as `text` does."""
        if self.error:
            raise NoAnswer(self)
        return self._output

    @cached_property
    def items(self) -> list[JsonObject]:
        """The output as the Responses API has it."""
        return list(plain_json.loads(json.encode(self._items), object_hook=JsonObject))

    @property
    def partial_text(self) -> str:
        """All that the model said, whether or not it amounts to an answer."""
        messages = (item for item in self._items if isinstance(item, Message))
        return "\n\n".join(message.text for message in messages if not message.abandoned)

    @property
    def calls(self) -> list[Call]:
        calls = []
        superseded = resumed_calls(self._items)
        for denied, items in self._responses:
            calls += denied
            calls += [Call.of(item) for item in items if isinstance(item, McpCall)]
        return [call for call in calls if call.id not in superseded]

    @property
    def approvals(self) -> list[Call]:
        """The calls that the run is paused for. Answer them with `Agent.resume`."""
        asked = self._asked if self.ended_by == "approval" else []
        return [Call.of(item) for item in asked if not ToolQuestion.of(item)]

    @property
    def questions(self) -> list[ToolQuestion]:
        """What its tools ask the user. Reply with `Agent.resume(id, answer=...)`."""
        asked = self._asked if self.ended_by == "approval" else []
        return list(filter(None, map(ToolQuestion.of, asked)))

    def to_dict(self) -> dict[str, Any]:
        """JSON's types only. Where there is no answer, `text` and `output` are None."""
        output = to_json(self._output, inf_nan_mode="null", fallback=str) if self.ok else b"null"
        return {
            "id": self.id,
            "agent": self.agent,
            "model": self.model,
            "status": self.status,
            "ended_by": self.ended_by,
            "ok": self.ok,
            "error": self.error,
            "text": self._text if self.ok else None,
            "output": json.decode(output),
            "partial_text": self.partial_text,
            "citations": [citation.to_dict() for citation in self.citations],
            "calls": [call.to_dict() for call in self.calls],
            "approvals": [call.to_dict() for call in self.approvals],
            "questions": [question.to_dict() for question in self.questions],
            "usage": structs.asdict(self.usage),
        }

    def to_json(self) -> str:
        return plain_json.dumps(self.to_dict(), separators=(",", ":"))

    def __repr__(self) -> str:
        outcome = f"error={self.error!r}" if self.error else f"text={self._text!r}"
        return f"Result(id={self.id!r}, status={self.status!r}, {outcome})"


def _why_unanswered(state: State) -> str | None:
    if state.ended is None:
        return "It has not ended."
    last = state.generations[-1] if state.generations else None
    match state.ended.ended_by:
        case "answer":
            return None
        case "limit" if last and not last.calls:
            return None
        case "limit":
            return "The model went on calling tools at max_iterations or max_tool_calls."
        case "approval":
            names = [item.name for item in state.output if isinstance(item, McpApprovalRequest)]
            if set(names) == {ELICITATION}:
                return "A tool has asked a question. Reply with resume(answer=...)."
            return f"It waits for approval of {', '.join(names)}. Answer with resume()."
        case "client_calls":
            return "It ended with calls for its client to run."
        case "truncation" if state.ended.content.message:
            return state.ended.content.message
        case "truncation":
            return "The output was cut off at max_output_tokens or at the end of the context."
        case "cancel":
            return "It was cancelled."
        case "refused_batch":
            why = last.judged.content.message if last and last.judged else ""
            return f"{why} No call of that batch ran. repair_attempts lets the model try again."
        case "error":
            return state.ended.content.message or "It failed."
