"""Audit results for people. Everything from the log passes through `inert`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from orchestrator import clock
from orchestrator.audit.inspect import steps as st
from orchestrator.cli.terminal import console, inert, one_line

if TYPE_CHECKING:
    from orchestrator.audit.inspect.listed import Listed
    from orchestrator.audit.inspect.reparse import Reparsed
    from orchestrator.audit.inspect.rerun import Rerun
    from orchestrator.audit.inspect.search import Found
    from orchestrator.audit.verify.report import Report

_EXCERPT = 2000  # characters of one text, without --full
_REMARKS = 5  # of each kind
_LABEL = 12
_ALARM = "bold red"
_STATUS = {"completed": "green", "in_progress": "cyan", "failed": "red"}
_ACTIONS = {
    "dispatch": "allowed",
    "ask": "needs approval",
    "hand_back": "handed to the client",
    "reject": "rejected",
    "refuse": "refused",
    "withhold": "withheld",
}


def _line(*parts: str | tuple[str, str]) -> Text:
    """One line, whatever its parts hold: a newline in a name must not pass for a step of ours."""
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((inert(text).replace("\n", "\\n"), style) for text, style in styled))


def _print(lines: Iterator[Text]) -> None:
    out = console()
    for line in lines:
        out.print(line, soft_wrap=True)


def _took(start: int, end: int | None) -> str:
    if end is None:
        return "running"
    return f"{end - start} ms" if end - start < 1000 else f"{(end - start) / 1000:.1f} s"


def print_sessions(found: Found) -> None:
    out = console()
    if found.sessions:
        table = _sessions_table(found.sessions)
        # An id is of no use once it is cut short, so a narrow terminal wraps instead.
        widest = out.measure(table, options=out.options.update_width(500)).maximum
        out.width = max(out.width, widest)
        out.print(table)
    else:
        out.print("No session matches.")
    notes = [f"More with --after {found.next}"] if found.has_more else []
    if found.index and found.index.reaches:
        notes.append(f"The search index reaches back to {clock.iso(found.index.reaches)} so far.")
    if found.index and not found.index.complete:
        notes.append("Not everything is indexed yet. Search again, or run `db reindex`.")
    for note in notes:
        console(stderr=True).print(_line(note), soft_wrap=True)


def _sessions_table(rows: Sequence[Listed]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    counts = ["turns", "tokens"] if rows[0].session else ["tokens"]
    quoted = "match" if rows[0].match else "input"
    for name in ("id", "time (UTC)", "tenant", "model", "status", *counts, quoted):
        table.add_column(name, no_wrap=True, justify="right" if name in counts else "left")
    for row in rows:
        whole = row.session or row
        status = _line((row.status, _STATUS.get(row.status, "yellow")))
        status.append(" refused" * whole.refused + " unknown" * whole.unknown, _ALARM)
        status.append(" awaiting" * whole.awaiting, "magenta")
        gone = "(erased)" if row.erased_at else "" if row.visible else "(not stored)"
        text = one_line((row.session and row.session.title) or row.preview, 40)
        if row.match:
            text = one_line(row.match.before[-20:] + row.match.text + row.match.after, 60)
        table.add_row(
            _line(row.id),
            clock.iso(row.created_at)[:-1].replace("T", " "),
            one_line(row.tenant, 20),
            one_line(row.model, 28),
            status,
            *([str(row.session.responses)] if row.session else []),
            str(whole.input_tokens + whole.output_tokens),
            text or gone,
        )
    return table


def print_timeline(timeline: st.Timeline, *, full: bool) -> None:
    for response in timeline.responses:
        _print(_Response(response, full).lines())


class _Response:
    def __init__(self, response: st.ResponseTimeline, full: bool) -> None:
        self._response = response
        self._full = full

    def lines(self) -> Iterator[Text]:
        it = self._response
        facts = [clock.iso(it.at), f"tenant {it.tenant}", it.model, f"via {it.api}"]
        facts += [f"key {it.actor}"] if it.actor else []
        facts += [f"user {it.user}"] if it.user else []
        facts += [f"agent {it.agent}"] if it.agent else []
        facts += [f"follows {it.follows}"] if it.follows else []
        facts += [f"from {it.called_by}"] if it.called_by else []
        facts += [f"in {it.conversation}"] if it.conversation else []
        yield _line((it.id, "bold"), "  ", (" · ".join(facts), "dim"))
        if it.content != "kept":
            yield _line((f"  Its content is {it.content}. Only facts are shown.", "yellow"))
        yield from self._text("system", it.instructions or "")
        for said in it.added:
            yield from self._text(said.who, said.text)
        if it.added:
            yield _line(("  The above was put in the conversation before this request.", "dim"))
        if it.repeated:
            yield _line((f"  {_count(it.repeated, 'item')} of history, sent again.", "dim"))
        for said in it.input:
            yield from self._text(said.who, said.text)
        for step in it.steps:
            yield from self._step(step)
        ending = f", ended by {it.ended_by}" if it.ended_by else ""
        totals = f"{_took(it.at, it.ended_at)} · {it.input_tokens} in, {it.output_tokens} out"
        yield _line("  ", (it.status + ending, _STATUS.get(it.status, "yellow")), f" · {totals}")
        yield from self._text("error", it.error or "", "red")
        yield from _links("continued by", it.branches)
        yield from _links("forked as", it.forks)
        yield Text()

    def _step(self, step: st.Step) -> Iterator[Text]:
        place = (f"  #{step.seq:<3} +{(step.at - self._response.at) / 1000:.3f}s ", "dim")
        match step:
            case st.GenerationStep():
                yield from self._generation(step, place)
            case st.CallStep():
                style = {"ok": "green", "unknown": _ALARM}.get(step.outcome or "", "yellow")
                outcome = "OUTCOME UNKNOWN" if step.outcome == "unknown" else step.outcome or "sent"
                facts = f" · {_took(step.at, step.ended_at)}"
                facts += " · run by the client" if step.by_client else ""
                facts += f" · sent {step.dispatches} times" if step.dispatches > 1 else ""
                facts += f" · from the record of {step.recorded_in}" if step.recorded_in else ""
                name = (f"call {step.server}.{step.tool} ", "bold")
                yield _line(place, name, (outcome, style), facts)
                yield from self._text("arguments", step.arguments)
                if step.progress:
                    yield from self._text("progress", step.progress)
                yield from self._text("result", step.result + " [image]" * step.images)
                if step.notice:
                    yield from self._text("notice", step.notice)
                yield from _links("ran the agent of", step.sub_agents)
            case st.ApprovalStep():
                by = f" by key {step.actor}" if step.actor else ""
                name = (f"approval {step.server}.{step.tool} ", "bold")
                yield _line(place, name, (step.standing + by, "magenta"), (f" · {step.id}", "dim"))
                yield from self._text("arguments", step.arguments)
                if step.answer:
                    yield _line(("  " + _answered(step.answer), "magenta"))
            case st.NoteStep():
                yield _line(place, (step.text, "dim"))

    def _generation(self, step: st.GenerationStep, place: tuple[str, str]) -> Iterator[Text]:
        mode = f"raw, {step.format}" if step.format else step.mode
        tokens = f"{step.input_tokens} in, {step.output_tokens} out"
        facts = f"{step.finish or 'writing'} · {_took(step.at, step.ended_at)} · {tokens} · {mode}"
        facts += f" · by {step.model}" if step.model != self._response.model else ""
        facts += f" · without {', '.join(step.without)}" if step.without else ""
        yield _line(place, (f"generation {step.number} ", "bold"), facts)
        for part in step.raw:
            yield from self._text(
                "raw" if part.source == "model" else part.source, part.text, "dim"
            )
        yield from self._text("reasoning", step.reasoning, "italic")
        yield from self._text("text", step.text)
        for cited in step.sources:
            yield from self._text("cites", f"{cited.source} {cited.title} {cited.place}")
        for call in step.calls:
            ruling = _ACTIONS.get(call.action or "", "not judged yet")
            yield from self._text("call", f"{call.name} {call.arguments}")
            yield from self._text("ruling", f"{ruling}. {call.reason}" if call.reason else ruling)
        if step.verdict and (step.calls or step.verdict != "passed"):
            verdict = f"REFUSED, {step.verdict}" if step.refused else step.verdict
            style = "green" if step.verdict == "passed" else _ALARM
            yield from self._text("verdict", f"{verdict}. {step.message}".strip(), style)

    def _text(self, label: str, text: str, style: str = "") -> Iterator[Text]:
        """Behind a bar on every line, so that no text can imitate the timeline around it."""
        more = 0 if self._full else max(len(text) - _EXCERPT, 0)
        for line in inert(text[: len(text) - more]).split("\n") if text else ():
            yield _line((f"{label:>{_LABEL + 2}} │ ", "dim"), (line, style))
            label = ""
        if more:
            yield _line((f"{'':>{_LABEL + 2}} ┆ {more} more characters with --full", "dim"))


def _links(label: str, links: Sequence[st.Link]) -> Iterator[Text]:
    return (_line((f"  {label} {link.id} · {link.status}", "dim")) for link in links)


def _answered(answer: st.ApprovalAnswer) -> str:
    who = [f"by {answer.user}"] if answer.user else []
    who += [f"with key {answer.key}"] if answer.key else []
    verdict = "approved" if answer.approved else "denied"
    return " ".join([verdict, *who, f"at {clock.iso(answer.at)}, in {answer.response}"])


def print_report(report: Report) -> None:
    _print(_report(report))


def _report(report: Report) -> Iterator[Text]:
    for finding in report.findings:
        yield _line((str(finding), "red"))
    more = report.finding_count - len(report.findings)
    if more:
        yield _line(f"... and {more} more findings.")
    for finding in report.unfinished[:_REMARKS]:
        yield _line((str(finding), "yellow"))
    if report.unfinished_count > _REMARKS:
        yield _line(f"... and {report.unfinished_count - _REMARKS} more that are unfinished.")
    for kind, count in report.remark_counts.items():
        for remark in [each for each in report.remarks if each.kind == kind][:_REMARKS]:
            yield _line(f"{remark.log}: {remark.text}")
        if count > _REMARKS:
            yield _line(f"... and {count - _REMARKS} more that are {kind}.")
    if report.purged_before:
        yield _line(f"Sessions from before {report.purged_before} may have been purged.")
    checked = f"{_count(report.logs, 'log')}, {_count(report.events, 'event')}"
    if report.intact:
        yield _line(
            ("Intact", "bold green"), f": {checked}. Trusted key: {', '.join(report.keys)}."
        )
    elif report.status == "unfinished":
        count_text = _count(report.unfinished_count, "response")
        detail = f": {count_text} with no end, and no sign of tampering, in {checked}."
        yield _line(("UNFINISHED", "bold yellow"), detail)
    else:
        yield _line(
            ("NOT INTACT", _ALARM), f": {_count(report.finding_count, 'finding')} in {checked}."
        )


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def print_reparsed(reparsed: Reparsed) -> None:
    _print(_reparsed(reparsed))


def _reparsed(reparsed: Reparsed) -> Iterator[Text]:
    for difference in reparsed.differences:
        yield _line((f"generation {difference.generation}, {difference.part}", "bold"))
        yield _line((f"  stored: {difference.stored or '(nothing)'}", "red"))
        yield _line((f"  today:  {difference.today or '(nothing)'}", "green"))
    if reparsed.skipped:
        numbers = ", ".join(map(str, reparsed.skipped))
        yield _line(f"Skipped generation {numbers}: parsed by the engine, or never finished.")
    differences = _count(len(reparsed.differences), "difference")
    yield _line(f"{differences} in {_count(len(reparsed.compared), 'generation')}.")


def print_rerun(rerun: Rerun) -> None:
    styles = {"+": "green", "-": "red", "@": "dim"}
    _print(_line((line, styles.get(line[:1], ""))) for line in rerun.diff)
    same = "" if rerun.diff else " It did the same."
    console().print(
        f"Forked at generation {rerun.generation} as {rerun.fork}.{same}", soft_wrap=True
    )
