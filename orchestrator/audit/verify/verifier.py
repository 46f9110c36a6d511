"""Verifying a session or a whole log: each log by itself, then against those that it names."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from orchestrator import clock
from orchestrator.audit.read_ahead import AT_ONCE, STEPS_BEFORE_LISTING
from orchestrator.audit.verify.report import Finding, MissingEnd, Remark, Report
from orchestrator.audit.verify.seals import TrustedKeys
from orchestrator.audit.verify.walk import Walk, Walked
from orchestrator.core import ids
from orchestrator.core.events import Requested
from orchestrator.log.purging import HORIZON_CONTEXT, Horizon
from orchestrator.log.rows import Row
from orchestrator.log.store import template_hash

BATCH = 200  # logs that are read together
_REMEMBERED = 4096  # walked logs: a child mostly follows soon after its parent
_SECOND_LOOKS = 2
SPENT_TWICE = "It dispatches an approval that another response holds."


class Evidence(Protocol):
    """A database or a bundle, read with no trust in it."""

    withholds: bool  # may it leave out the content of hidden logs?

    def scan(self, log_ids: Sequence[str]) -> AsyncIterator[list[Row]]:
        """Every row of these logs, a bounded number at a time."""

    async def earlier_in_session(self, requested: Requested) -> list[str]:
        """Those that are worth reading along with its ancestors, newest first."""

    async def template_source(self, digest: str) -> bytes | None: ...

    async def horizon(self) -> Horizon | None:
        """Its word on which logs have been purged."""

    async def corroborate(self, logs: Sequence[Walked]) -> list[Finding]:
        """Where what it holds besides rows disagrees with these logs."""


async def walk(
    evidence: Evidence, log_ids: Sequence[str], keys: TrustedKeys | None
) -> dict[str, Walked]:
    """A log that is not there comes back with no rows."""
    walks = {key: Walk(key, keys, withholds=evidence.withholds) for key in log_ids}
    async for page in evidence.scan(log_ids):
        for row in page:
            walks[row.log_id].take(row)
    return {key: each.finish() for key, each in walks.items()}


class Verifier:
    """Without `keys` it checks no seal, which is enough to find the logs of a session."""

    def __init__(
        self,
        evidence: Evidence,
        keys: TrustedKeys | None,
        progress: Callable[[int], None] = lambda logs: None,
    ) -> None:
        self.report = Report(keys.ids if keys else [])
        self._evidence = evidence
        self._keys = keys
        self._progress = progress
        self._walked: OrderedDict[str, Walked] = OrderedDict()
        self._templates: dict[str, str | None] = {}  # what is wrong with each
        self._horizon: Horizon | None = None  # once its seal has been checked

    async def session(self, log_id: str) -> dict[str, Walked]:
        """A log and all that it rests on: ancestors, what it read, and who asked for approval.

        Also the turns whose history it sent again, as far as they are there.
        """
        found: dict[str, Walked] = {}
        unread: dict[str, dict[str, int]] = {}  # each conversation's responses, less those found
        wanted = [log_id]
        expected: list[str] = []
        steps = 0
        while wanted:
            await self._read_ahead(wanted, expected)
            logs = await self._load(wanted)
            found |= logs
            steps += 1
            requested = logs[wanted[0]].requested
            if steps == STEPS_BEFORE_LISTING and requested:
                expected = (await self._evidence.earlier_in_session(requested))[::-1]
            named = [key for log in logs.values() for key in log.needs]
            resent = (log.requested.follows for log in logs.values() if log.requested)
            earlier = await self._load(filter(None, resent))
            named += [log.id for log in earlier.values() if log.rows]
            for log in logs.values():
                view = log.requested and log.requested.conversation
                if view:
                    if view.id not in unread:
                        unread[view.id] = dict((await self._load([view.id]))[view.id].joined)
                    members = unread[view.id]
                    skipped = set(view.skipped)
                    read = [k for k, seq in members.items() if seq < view.events]
                    named += [k for k in read if k not in skipped and members.pop(k)]
                elif log.id == log_id:
                    named += log.joined
            wanted = [key for key in dict.fromkeys(named) if key not in found]
        return found

    async def _read_ahead(self, wanted: Sequence[str], expected: list[str]) -> None:
        """If the database must be asked anyway, also for the next of `expected`, from its end."""
        unread = [key for key in wanted if key not in self._walked]
        if unread and expected:
            newest = max(unread)
            while expected and expected[-1] > newest:  # of other branches
                expected.pop()
            await self._load([*expected[-AT_ONCE:], *unread])
            del expected[-AT_ONCE:]

    async def check(self, log_ids: Sequence[str], wanted: str | None = None) -> None:
        """Those that have been purged are passed over, unless one is `wanted` by name."""
        for start in range(0, len(log_ids), BATCH):
            batch = log_ids[start : start + BATCH]
            logs, findings = await self._examine(batch, wanted)
            # A log that is written or erased while we read it looks torn. Real damage stays.
            for _ in range(_SECOND_LOOKS):
                suspects = sorted({finding.place for finding in findings})
                if not suspects:
                    break
                for key in suspects:
                    for stale in (key, *logs[key].needs):
                        self._walked.pop(stale, None)
                again, findings = await self._examine(suspects, wanted)
                logs |= again
            self._record(logs.values(), findings)
            self._progress(len(batch))

    async def trusted_horizon(self) -> Horizon | None:
        """Read afresh, since a purge may be under way."""
        horizon = await self._evidence.horizon()
        if horizon and horizon != self._horizon and self._keys:
            if self._keys.fault(horizon.seal, horizon.digest, HORIZON_CONTEXT):
                return None
            self._horizon = horizon
            self.report.purged_before = clock.iso(horizon.before)
        return horizon

    async def was_purged(self, log_id: str) -> bool:
        """For a log that is not there."""
        if self._horizon and self._horizon.covers(log_id):
            return True
        horizon = await self.trusted_horizon()
        return bool(horizon and horizon.covers(log_id))

    def _record(self, logs: Iterable[Walked], findings: Sequence[Finding]) -> None:
        report = self.report
        damaged = {finding.place for finding in findings}
        tampered = {finding.place for finding in findings if not isinstance(finding, MissingEnd)}
        for finding in findings:
            if not (isinstance(finding, MissingEnd) and finding.place in tampered):
                report.find(finding)
        for log in logs:
            report.logs += bool(log.rows)
            report.events += log.events
            remark = None if log.id in damaged else _remark(log)
            if remark:
                report.remark(remark)

    async def _load(self, log_ids: Iterable[str]) -> dict[str, Walked]:
        known = self._walked
        wanted = dict.fromkeys(log_ids)
        logs = {key: known.pop(key) for key in wanted if key in known}
        missing = [key for key in wanted if key not in logs]
        for start in range(0, len(missing), BATCH):
            logs |= await walk(self._evidence, missing[start : start + BATCH], self._keys)
        known.update(logs)
        while len(known) > _REMEMBERED:
            known.popitem(last=False)
        return logs

    async def _examine(
        self, log_ids: Sequence[str], wanted: str | None
    ) -> tuple[dict[str, Walked], list[Finding]]:
        logs = await self._load(log_ids)
        others = await self._load(key for log in logs.values() for key in log.needs)
        absent = [log.id for log in (*logs.values(), *others.values()) if not log.rows]
        purged = {key for key in absent if key != wanted and await self.was_purged(key)}
        findings: list[Finding] = []
        for log in logs.values():
            findings += log.findings
            if not log.rows and log.id not in purged:
                findings.append(Finding(log.id, None, "There is no such log here."))
            elif log.requested:
                requested = log.requested
                findings += _parent_faults(requested, others)
                findings += _conversation_faults(log, requested, others)
                findings += _approval_faults(log, requested, others, purged)
            for digest, seq in log.templates.items():
                fault = await self._template_fault(digest)
                if fault:
                    findings.append(Finding(log.id, seq, fault))
        return logs, findings + await self._evidence.corroborate(list(logs.values()))

    async def _template_fault(self, digest: str) -> str | None:
        if digest not in self._templates:
            source = await self._evidence.template_source(digest)
            fault = None
            if source is None or template_hash(source) != digest:
                fault = (
                    f"Its template {digest} {'is missing' if source is None else 'was changed'}."
                )
            self._templates[digest] = fault
        return self._templates[digest]


def _parent_faults(requested: Requested, others: Mapping[str, Walked]) -> Iterator[Finding]:
    parent = others[requested.parent] if requested.parent else None
    if parent is None:
        if requested.parent_head:
            yield Finding(requested.id, 0, "Its chain starts at a parent that it does not name.")
    elif not parent.rows:
        yield Finding(requested.id, 0, f"Its parent {parent.id} is missing.")
    elif parent.final_hash is None or parent.final_hash != requested.parent_head:
        yield Finding(requested.id, 0, f"Its parent {parent.id} does not end where it starts.")
    elif parent.first and parent.first.tenant != requested.tenant:
        yield Finding(requested.id, 0, "Its parent is another tenant's.")
    elif parent.first and parent.first.owner != requested.owner:
        yield Finding(requested.id, 0, "Its parent is another user's.")


def _conversation_faults(
    log: Walked, requested: Requested, others: Mapping[str, Walked]
) -> Iterator[Finding]:
    view = requested.conversation
    if view:
        conversation = others[view.id]
        if not conversation.rows:
            yield Finding(log.id, 0, f"Its conversation {view.id} is missing.")
        elif conversation.legible and (
            conversation.events < view.events or (log.began and log.id not in conversation.joined)
        ):
            yield Finding(log.id, 0, f"The end of its conversation {view.id} was cut off.")


def _approval_faults(
    log: Walked, requested: Requested, others: Mapping[str, Walked], purged: set[str]
) -> Iterator[Finding]:
    """A session is purged whole, but an approval may have been asked for in another one."""
    for key, answered in log.answered.items():
        origin = ids.origin(key)
        asker = others[f"resp_{origin.owner}"] if origin else None
        if asker and asker.id in purged:
            continue
        asked = asker.asked.get(ids.place_of(key)) if asker else None
        if not (asker and asked and asker.first and asker.first.tenant == requested.tenant):
            yield Finding(log.id, answered.seq, "It answers an approval that nothing asked for.")
        elif asked.server != answered.server or (
            asked.digest and answered.digest and asked.digest != answered.digest
        ):
            yield Finding(log.id, answered.seq, "The approved call is not the one asked about.")


def _remark(log: Walked) -> Remark | None:
    tombstone = log.tombstone
    if log.unsealed:
        text = "It is running on a live worker. Nothing of it is sealed, or proved, until it ends."
        return Remark(log.id, "running", text)
    if log.withheld:
        return Remark(log.id, "withheld", "Its tenant may not read it, so only facts are here.")
    if tombstone:
        cause = "retention" if tombstone.cause == "retention" else "request"
        by = f" of key {tombstone.actor}" if tombstone.actor else ""
        when = f"at {clock.iso(tombstone.at)}, by {cause}{by}"
        if tombstone.content_kept:
            return Remark(log.id, "hidden", f"It was hidden from its tenant {when}.")
        return Remark(log.id, "erased", f"Its content was erased {when}. Its facts are intact.")
    if log.requested and not log.requested.stored:
        return Remark(log.id, "unstored", "It was made with store: false, so it has only facts.")
    return None
