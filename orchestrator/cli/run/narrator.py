"""A run's events, told in the terminal as they happen."""

from __future__ import annotations

import json
from typing import Any

from rich.console import Console
from rich.status import Status
from rich.text import Text

from orchestrator.cli.terminal import inert, one_line
from orchestrator.core.description import progress_text
from orchestrator.core.events import Progress
from orchestrator.sdk.events import (
    CallFinished,
    CallProgressed,
    CallStarted,
    Cited,
    Event,
    Finished,
    ReasoningDelta,
    Started,
    TextDelta,
)
from orchestrator.sdk.result import Call, Citation, Result, ToolQuestion

_RESULT_LINES = 5
_ARGUMENT_CHARACTERS = 400


class Narrator:
    def __init__(self, console: Console, *, with_text: bool = True) -> None:
        self.console = console
        self._with_text = with_text  # false where the answer goes elsewhere
        self._writing: type | None = None  # the kind of delta that is being written
        self._blanks = ""  # held back until more text follows
        self._running: dict[str, str] = {}
        self._last_call = ""  # the id of the call on the last line
        self._spinner: Status | None = None
        self._sources: dict[str, tuple[int, str]] = {}  # number and title, by URL or file id

    def tell(self, event: Event[Any]) -> None:
        match event:
            case ReasoningDelta():
                self._write(ReasoningDelta, event.text, "dim italic")
            case TextDelta() if self._with_text:
                self._write(TextDelta, event.text, "")
            case Cited(citation) if self._with_text:
                self._write(TextDelta, f"[{self._number(citation)}]", "cyan")
            case CallStarted(call):
                self._running[call.id] = call.name
                self.line(("→ ", "cyan"), signature(call, _ARGUMENT_CHARACTERS))
                self._last_call = call.id
                self._wait_for_calls()
            case CallProgressed(said):
                text = progress_text(Progress(said.done, said.total, said.message))
                if self.console.is_terminal:
                    self._running[said.call_id] = f"{said.name} ({text})"
                    self._wait_for_calls()
                else:
                    self.line((f"  … {one_line(f'{said.name}: {text}', 200)}", "dim"))
            case CallFinished(call):
                self._running.pop(call.id, None)
                self._result(call)
                self._wait_for_calls()
            case Started():
                self.wait("waiting for the model")
            case Finished():
                self.settle()

    def line(self, *parts: str | tuple[str, str] | Text) -> None:
        """The parts must be inert already."""
        self.settle()
        self.console.print(Text.assemble(*parts), soft_wrap=True)

    def summary(self, result: Result[Any]) -> None:
        self._list_sources(result.citations)
        if result.approvals or result.questions:
            for question in result.questions:
                self.question(question)
            for call in result.approvals:
                self.line(("? ", "bold yellow"), signature(call))
            how = f"To answer, replace the prompt with\n  --resume {result.id}"
            what = "approval" if result.approvals else "an answer"
            self.line((f"Paused for {what}. ", "bold yellow"), how)
        elif result.error:
            self.line(("No answer. ", "bold red"), inert(result.error))
        tokens = f"{result.usage.input_tokens} tokens in, {result.usage.output_tokens} out"
        self.line((f"{result.id} · {result.status} · {tokens}", "dim"))

    def question(self, question: ToolQuestion) -> None:
        """Whoever answers must see which server asks, and the whole of an address."""
        asker = f"{one_line(question.server, 60)}.{one_line(question.tool, 256)} asks: "
        self.line(("? ", "bold yellow"), (asker, "bold"), inert(question.message))
        if question.url:
            self.line("  ", one_line(question.url, len(question.url) * 10))

    def wait(self, what: str) -> None:
        if self.console.is_terminal:
            self.settle()
            self._spinner = self.console.status(
                Text(one_line(what, max(20, self.console.width - 4)), "dim")
            )
            self._spinner.start()

    def settle(self) -> None:
        """Stop the spinner and end the line, so that anything may print next."""
        if self._spinner:
            self._spinner.stop()
        if self._writing:
            self.console.print()
        self._spinner = None
        self._writing = None
        self._blanks = ""
        self._last_call = ""

    def _number(self, citation: Citation) -> int:
        place = citation.url or citation.file_id or ""
        return self._sources.setdefault(place, (len(self._sources) + 1, citation.title))[0]

    def _list_sources(self, citations: list[Citation]) -> None:
        for citation in citations:
            self._number(citation)
        for place, (number, title) in self._sources.items():
            whole = one_line(place, len(place) * 10)
            self.line((f"[{number}] ", "cyan"), one_line(title, 100), (f" {whole}", "dim"))
        self._sources = {}

    def _wait_for_calls(self) -> None:
        last_call = self._last_call
        names = ", ".join(self._running.values())
        self.wait(f"running {names}" if names else "waiting for the model")
        self._last_call = last_call

    def _write(self, kind: type, text: str, style: str) -> None:
        if self._writing is not kind:
            text = text.lstrip()
            if not text:
                return
            self.settle()
            self._writing = kind
        shown = text.rstrip()
        if shown:
            self.console.out(inert(self._blanks + shown), style=style, end="")
            self._blanks = ""
        self._blanks += text[len(shown) :]

    def _result(self, call: Call) -> None:
        ok = call.status == "completed"
        whose = "" if self._last_call == call.id else f"{one_line(call.name, 60)}: "
        if call.status == "paused":
            return self.line(("  … ", "yellow"), whose, ("paused", "dim"))
        lines = ((call.output if ok else call.error) or "").strip().split("\n")
        width = max(20, self.console.width - 4 - len(whose)) if ok else _ARGUMENT_CHARACTERS
        shown = [one_line(line, width) for line in lines[:_RESULT_LINES]]
        if len(lines) > _RESULT_LINES:
            shown.append(f"… {len(lines) - _RESULT_LINES} more lines")
        mark = ("  ✓ ", "green") if ok else ("  ✗ ", "red")
        self.line(mark, whose, ("\n    ".join(shown), "dim" if ok else "red"))


def signature(call: Call, width: int | None = None) -> Text:
    """With no width the arguments are whole, as whoever approves them must see them."""
    arguments = inert(json.dumps(call.arguments, ensure_ascii=False)) if call.arguments else ""
    if width and len(arguments) > width:
        arguments = arguments[: width - 1] + "…"
    server = f"{one_line(call.server, 60)}." if call.server else ""
    return Text.assemble(
        (server, "dim"), (one_line(call.name, 256), "bold"), f" {arguments}".rstrip()
    )
