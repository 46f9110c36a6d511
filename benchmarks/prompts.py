"""CPU time to write a prompt in raw mode: history to messages, shielding, template and hash.

    uv run python -m benchmarks.prompts [TEMPLATE.jinja]

Each figure is the best of several runs.
"""

import sys
import time
import timeit
from pathlib import Path

from orchestrator.core.items import Item, Message, OutputText, user_message
from orchestrator.core.request import Request
from orchestrator.core.toolbox import Toolbox
from orchestrator.prompting.control import ControlTokens, tokens_in_template
from orchestrator.prompting.history import Transcript
from orchestrator.prompting.prompt import PromptOptions, arrange, render
from orchestrator.prompting.template import Template

TEXT = "The ferry leaves at 06:40, the café opens an hour later, and 数据 means data.\n" * 13


def history_of(turns: int) -> list[Item]:
    items: list[Item] = []
    for turn in range(turns - 1):
        answer = [OutputText(f"{turn} {TEXT}")]
        items.append(user_message(f"{turn} {TEXT}"))
        items.append(Message(id=f"msg_{turn:032x}00010000", role="assistant", content=answer))
    return [*items, user_message("When does the ferry leave?")]


def microseconds(template: Template, turns: int) -> float:
    request, history, options = Request(), history_of(turns), PromptOptions()
    toolbox = Toolbox(request, history, {})
    control = ControlTokens(tokens_in_template(template.source))

    def write() -> None:
        messages = Transcript(request, history, toolbox).messages()
        conversation = arrange(messages, (), options, control, local=True, chat=False)
        render(conversation, template, options, 0)

    number = max(1000 // turns, 1)
    best = min(timeit.repeat(write, timer=time.process_time, number=number, repeat=15))
    return best / number * 1e6


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "gateways/chatml.jinja"
    template = Template(path.read_text(encoding="utf-8"))
    for turns in (1, 10, 100, 1000):
        print(f"turn {turns:>4}, of 2 KB each: {microseconds(template, turns):8.0f} µs")
