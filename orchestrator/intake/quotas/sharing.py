"""Keeping this process's meters in step with the other processes', and with the usage."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import anyio
from msgspec import Struct, msgpack
from sqlalchemy import select

from orchestrator import clock
from orchestrator.core.access import Caller
from orchestrator.intake.quotas.limits import Holder, Limits, Subject
from orchestrator.intake.quotas.meters import MINUTE_MS, Meter, Meters
from orchestrator.log.database import Database, DatabaseUnavailable
from orchestrator.log.quota_notes import QuotaNotes
from orchestrator.log.usage.charges import DAY_MS
from orchestrator.log.usage.report import Days, Name, sums_by

_PAUSE_SECONDS = 0.1
_PAUSE_ALONE_SECONDS = 0.5
# What others counted while we did is in their next note, and so in our exchange after that.
_RECENT_NOTES = 2
_LATEST_NOTE_MS = 600_000  # how long a reading of the usage is kept, to match late notes with
_TIDY_MS = 20_000
_USAGE_MS = 60_000
_USAGE_MS_PER_ROW = 5  # with very many users it is read less often
_LAST_NOTE_SECONDS = 2


class _Amount(Struct, array_like=True, gc=False):
    requests: int
    tokens: int
    written: int = 0  # of those tokens, the output of generations that were still running


class _Ready(Struct):
    """A caller's meters, until the first of their tallies ends or a key's limits change."""

    meters: list[Meter]
    until: int
    key_limits: object


class _Note(Struct, array_like=True):
    since: int  # nothing in it was counted before this time, by the database's clock
    amounts: dict[Subject, _Amount]


class _Ahead(Struct):
    """Tokens that a reading of the usage told of before any note did."""

    read_at: int  # by the database's clock too
    day: int
    tokens: dict[Subject, int]


_Counted = dict[Meter, _Amount]
_decode = msgpack.Decoder(_Note).decode


class SharedMeters:
    def __init__(self, meters: Meters, database: Database, for_notes: Database) -> None:
        self.meters = meters
        self.in_step = False  # the notes and the usage have been read since there were quotas
        self.others = 0  # how many other processes there are
        self._database = database
        self._notes = QuotaNotes(for_notes)
        self._keys = meters.limits.keys
        self._tallying: set[Meter] = set()
        self._ready: dict[tuple[str, str | None, str | None], _Ready] = {}
        self._counted: _Counted = {}  # since our last note
        self._counted_since = 0
        self._unsent: _Counted = {}
        self._unsent_since = 0
        self._recent: deque[_Counted] = deque()
        self._exchanged = asyncio.Event()
        self._tidy_at = 0
        self._usage_due = 0
        self._usage_read_for: tuple[object, ...] = ()
        self._ahead: list[_Ahead] = []

    def of_caller(self, caller: Caller, now: int) -> list[Meter]:
        """Each with a tally that holds now."""
        names = (caller.tenant, caller.key_id, caller.user)
        ready = self._ready.get(names)
        if ready and now < ready.until and ready.key_limits is self._keys.limits:
            return ready.meters
        meters = self.meters.of_caller(caller)
        for meter in meters:
            if now >= meter.tally_until:
                self._end_tally(meter)
                meter.begin_tally(now)
                self._tallying.add(meter)
        if meters:
            until = min(meter.tally_until for meter in meters)
            self._ready[names] = _Ready(meters, until, self._keys.limits)
        return meters

    def set_limits(self, limits: Limits) -> None:
        self.end_tallies(self._tallying)
        self.meters.set_limits(limits)

    def end_tallies(self, meters: Iterable[Meter]) -> None:
        self._ready.clear()
        for meter in list(meters):
            self._end_tally(meter)
            self._tallying.discard(meter)

    def count_written(self, meters: list[Meter], tokens: int) -> None:
        """They are from `of_caller`."""
        for meter in meters:
            meter.new_tokens += tokens
            if meter.new_tokens > meter.token_room or meter.past_minute or meter.past_day:
                self.end_tallies([meter])
                meter.note_written(tokens)
            self._amount_of(meter).written += tokens

    def _end_tally(self, meter: Meter) -> None:
        requests = meter.new_requests
        tokens = meter.new_tokens
        meter.tally_until = meter.new_requests = meter.new_tokens = 0
        if requests or tokens:
            meter.add(meter.tally_at, requests, tokens)
            meter.recent_requests += requests
            meter.recent_tokens += tokens
            amount = self._amount_of(meter)
            amount.requests += requests
            amount.tokens += tokens

    def _amount_of(self, meter: Meter) -> _Amount:
        return self._counted.setdefault(meter, _Amount(0, 0))

    async def next_exchange(self) -> None:
        await self._exchanged.wait()

    async def open(self) -> None:
        if self.meters.limits.exist:
            await self._exchange()

    async def close(self) -> None:
        """Once `keep_exchanging` has stopped. The next process is to know what this one counted."""
        with anyio.move_on_after(_LAST_NOTE_SECONDS, shield=True), suppress(DatabaseUnavailable):
            while self._unsent or self._counted or self._tallying:
                await self._swap_notes()

    async def keep_exchanging(self) -> None:
        while True:
            if self.meters.limits.exist:
                alone = self.in_step and not self.others
                await anyio.sleep(_PAUSE_ALONE_SECONDS if alone else _PAUSE_SECONDS)
            else:  # a key may bring the first one
                await self.meters.limits.keys.next_look()
            if not self.meters.limits.exist:
                self.in_step = False
                continue
            with suppress(DatabaseUnavailable):
                await self._exchange()
                await self._tidy()

    async def keep_reading_usage(self) -> None:
        """A quota that is new may be used up already. And a lost note must not last all day."""
        while True:
            if not self.in_step:
                await self.next_exchange()
            await anyio.sleep(_PAUSE_ALONE_SECONDS)
            changed = self._usage_read_for != self.meters.limits.version
            if self.in_step and (changed or clock.now() >= self._usage_due):
                with suppress(DatabaseUnavailable):
                    await self._read_usage()

    async def _exchange(self) -> None:
        await self._swap_notes()
        if not self.in_step:
            await self._read_usage()
        self.in_step = True
        self._exchanged.set()
        self._exchanged = asyncio.Event()

    async def _swap_notes(self) -> None:
        self.end_tallies(self._tallying)
        if not self._unsent:
            self._unsent = self._counted
            self._unsent_since = self._counted_since
            self._counted = {}
            self._counted_since = self._notes.read_at
        own = {meter.subject: amount for meter, amount in self._unsent.items()}
        news = await self._notes.swap(
            msgpack.encode(_Note(self._unsent_since, own)) if own else None
        )
        self.others = news.others
        self.end_tallies(self._tallying)
        if not self._counted_since and not self._counted:  # this swap was the first
            self._counted_since = self._notes.read_at
        now = clock.now()
        for age_ms, data in news.notes:
            if age_ms < MINUTE_MS:
                self._take(_decode(data), now - age_ms)
        self._recent.append(self._unsent)
        self._unsent = {}
        if len(self._recent) > _RECENT_NOTES:
            for meter, amount in self._recent.popleft().items():
                meter.recent_requests -= amount.requests
                meter.recent_tokens -= amount.tokens

    def _take(self, note: _Note, at: int) -> None:
        """The usage may have told of its tokens already, if it was read after the note began."""
        day = at // DAY_MS
        told = [a.tokens for a in self._ahead if a.read_at >= note.since and a.day == day]
        for subject, amount in note.amounts.items():
            meter = self.meters.of_subject(subject)
            known = 0
            for tokens in told:
                part = min(tokens.get(subject, 0), amount.tokens - known)
                if part > 0:
                    tokens[subject] -= part
                    known += part
            meter.add(at, amount.requests, amount.tokens, known)
            if amount.written:
                meter.move_to(at)
                meter.note_written(amount.written)

    async def _tidy(self) -> None:
        now = clock.now()
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_MS
            self.end_tallies(self._tallying)
            self.meters.follow_keys()
            self.meters.drop_idle(now)
            await self._notes.remove_older_than(MINUTE_MS)

    async def _read_usage(self) -> None:
        """It lacks running responses, and a meter what came before it. So the higher one holds."""
        version = self.meters.limits.version
        day = clock.now() // DAY_MS
        usage: list[tuple[Subject, int]] = []
        for holder in self.meters.limits.daily_holders:
            usage += await self._usage_of(holder, day)
        read_at = (await self._database.run(select(self._database.now)))[0][0] if usage else 0
        now = clock.now()
        if now // DAY_MS != day:
            return
        self.end_tallies(self._tallying)
        ahead = {}
        for subject, tokens in usage:
            meter = self.meters.of_subject(subject)
            meter.move_to(now)
            if tokens > meter.today:
                ahead[subject] = tokens - meter.today
                meter.today = tokens
        self._ahead = [a for a in self._ahead if a.read_at > read_at - _LATEST_NOTE_MS]
        if ahead:
            self._ahead.append(_Ahead(read_at, day, ahead))
        self._usage_read_for = version
        self._usage_due = now + max(_USAGE_MS, _USAGE_MS_PER_ROW * len(usage))

    async def _usage_of(self, holder: Holder, day: int) -> list[tuple[Subject, int]]:
        by: list[Name] = ["tenant"] if holder == "tenant" else ["tenant", holder]
        found = []
        for row in await self._database.run(sums_by(by, Days(day, day + 1), {})):
            subject = (holder, row[0], "" if holder == "tenant" else row[1])
            if self.meters.limits.of_subject(subject).tokens_per_day:
                found.append((subject, row.input_tokens + row.output_tokens))
        return found
