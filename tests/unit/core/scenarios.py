"""What callers ask for and what the engine writes, chosen by weighted dice.

Hypothesis prefers the simplest values, and such a response ends at its first verdict. So it only
seeds the dice, whose weights keep most responses going for several rounds.
"""

from dataclasses import dataclass

from orchestrator.core import events as ev
from orchestrator.core.items import user_message
from orchestrator.core.request import ContextManagement, Request, ToolChoice
from orchestrator.core.tools import CustomTool, FunctionTool, ListedTool

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SERVERS = {
    "bank": [ListedTool("pay", NUMBER), ListedTool("wire", NUMBER, needs_approval=True)],
    "docs": [
        ListedTool("read", NUMBER, repeatable=True),
        ListedTool("sync", NUMBER, needs_approval=True, repeatable=True),
    ],
}
CLIENT_TOOLS = [
    FunctionTool(name="loose", parameters=NUMBER),
    FunctionTool(name="exact", parameters=NUMBER, strict=True),
    CustomTool(name="patch"),
]
CLIENT_NAMES = {"loose", "exact", "patch"}
SERVER_NAMES = {"pay", "wire", "read", "sync"}
NEED_APPROVAL = {"wire", "sync"}
REPEATABLE = {"read", "sync"}

GOOD = '{"n": 1}'
QUOTED = '"{\\"n\\": 1}"'  # a string that holds the good object
WRONG_TYPE = '{"n": "one"}'
NO_OBJECT = "[1]"
NOT_JSON = '{"n": 1,,}'
CUT = '{"n": 1'
FREE_TEXT = '{"input": "diff"}'

BANK = ToolChoice(type="mcp", server_label="bank")
ONLY_BANK = ToolChoice(type="allowed_tools", mode="auto", tools=[BANK])

BUSY = ev.Failure("engine_unavailable", 503, transient=True)
TOO_LONG = ev.Failure("context_length_exceeded", 400)
FAILURES = {"busy": BUSY, "too long": TOO_LONG, "error": ev.Failure("engine_error", 502)}


def pick(dice, *weighted):
    """One of the `(weight, value)` pairs' values."""
    weights, values = zip(*weighted, strict=True)
    return dice.choices(values, weights)[0]


def requested(dice, number, approvals):
    background = dice.random() < 0.6
    servers = pick(dice, (9, SERVERS), (1, {}))
    choices = [(12, "auto"), (1, "none"), (2, "required")]
    if servers:
        choices += [(2, BANK), (2, ONLY_BANK)]
    summaries = [ContextManagement(type="compaction", compact_threshold=20)]
    request = Request(
        input=[user_message("Go")],
        tools=pick(dice, (3, CLIENT_TOOLS), (1 if servers else 0, [])),
        tool_choice=pick(dice, *choices),
        parallel_tool_calls=dice.random() < 0.8,
        max_tool_calls=pick(dice, (4, None), (1, 1), (1, 3)),
        max_output_tokens=pick(dice, (5, None), (1, 4), (1, 12)),
        truncation=dice.choice(["auto", "disabled"]),
        context_management=pick(dice, (7, []), (1, summaries)),
    )
    rules = ev.Rules(
        max_iterations=dice.choice([1, 2, 4]),
        repair_attempts=dice.choice([0, 1, 2]),
        engine_retries=dice.choice([0, 1, 2]),
        max_takeovers=dice.choice([1, 3]),
        objects_only=dice.random() < 0.3,
    )
    envelope = ev.Envelope(bytes(32), "wrapped")
    return ev.Requested(
        version=ev.VERSION,
        id=f"resp_{number:032x}",
        at=0,
        tenant="tenant",
        model="model",
        background=background,
        stored=background or dice.random() < 0.7,
        rules=rules,
        providers=dict.fromkeys(servers, ev.DEFAULT_DISPLAY),
        content=ev.RequestContent(request, envelope=envelope, approvals=approvals),
    )


@dataclass
class Reply:
    deltas: list
    calls: list
    finish: str
    failure: ev.Failure | None = None


def replies(dice):
    """A few replies, which the engine repeats for ever: only the core can end the response."""
    if dice.random() < 0.1:
        return [Reply([], [], "error", dice.choice([BUSY, TOO_LONG])) for _ in range(2)]
    return [_reply(dice) for _ in range(dice.randint(1, 4))]


def _reply(dice):
    ending = pick(dice, (24, "stop"), (2, "length"), (1, "error"), (3, "busy"), (1, "too long"))
    failure = FAILURES.get(ending)
    if failure and dice.random() < 0.6:
        return Reply([], [], "error", failure)
    deltas = [_delta(dice) for _ in range(dice.randint(0, 3))]
    calls = [_call(dice) for _ in range(pick(dice, (1, 0), (3, 1), (3, 2), (2, 3)))]
    return Reply(deltas, calls, "error" if failure else ending, failure)


def _delta(dice):
    pieces = [("reasoning", "so"), ("text", "Yes")]
    return dice.choice(
        [
            ev.DeltasReceived(channel="text", content=ev.Deltas(["On ", "it."])),
            ev.DeltasReceived(channel="reasoning", content=ev.Deltas(["Hm"])),
            ev.DeltasReceived(channel="call", content=ev.Deltas(["{"])),
            ev.DeltasReceived(content=ev.Deltas(["so</think>Yes"], pieces)),
            ev.GenerationContinued(at=0, reason="budget", content=ev.Continuation("", pieces)),
        ]
    )


def _call(dice):
    names = ["pay", "read", "wire", "sync", "loose", "exact", "patch", "ghost"]
    name = dice.choices(names, [9, 7, 2, 1, 2, 2, 1, 1])[0]
    texts = [FREE_TEXT if name == "patch" else GOOD, QUOTED, WRONG_TYPE, NO_OBJECT, NOT_JSON, CUT]
    arguments = dice.choices(texts, [24, 2, 2, 2, 1, 1])[0]
    # The flag and the text may disagree: a closing marker is missing, or an engine vouches for it.
    complete = arguments != CUT and dice.random() < 0.97
    return ev.CallParsed(complete=complete, content=ev.CallText(name, arguments))
