"""Where an answer's citations stand once a guard has changed its text."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.core.events import CitedSpan

_WORD = re.compile(r"\w+|\S")


def moved(citations: Sequence[CitedSpan], before: str, after: str) -> list[CitedSpan]:
    """A citation stays if a third of its statement does, and takes in what replaced the rest."""
    if before == after or not citations:
        return list(citations)
    old = list(_WORD.finditer(before))
    new = list(_WORD.finditer(after))
    places, stayed = _aligned([word[0] for word in old], [word[0] for word in new])
    starts = [word.start() for word in old]
    kept = []
    for citation in citations:
        first = bisect_left(starts, citation.start)
        stop = bisect_left(starts, citation.end)
        words = [stayed[place] for place in range(first, stop) if old[place][0].isalnum()]
        if not any(words) or sum(words) * 3 < len(words):
            continue
        start = new[places[first].start].start()
        end = new[places[stop - 1].stop - 1].end()
        name = before[citation.end - citation.inserted : citation.end]
        inserted = citation.inserted if after.endswith(name, 0, end) else 0
        kept.append(replace(citation, start=start, end=end, inserted=inserted))
    return kept


def _aligned(old: list[str], new: list[str]) -> tuple[list[range], list[bool]]:
    """For each old word, the new words that stand for it, and whether it is the same.

    difflib would take seconds for a long answer that repeats itself. This is linear.
    """
    places: list[range] = []
    stayed: list[bool] = []
    at = 0
    while len(places) < len(old):
        same = at < len(new) and old[len(places)] == new[at]
        removed, added = (1, 1) if same else _extent_of_change(old, len(places), new, at)
        places += [range(at, at + added)] * removed
        stayed += [same] * removed
        at += added
    return places, stayed


def _extent_of_change(old: list[str], old_at: int, new: list[str], new_at: int) -> tuple[int, int]:
    """How many words of each come before the nearest two in a row that both have, or their ends."""
    in_old: dict[tuple[str, ...], int] = {}
    in_new: dict[tuple[str, ...], int] = {}
    ahead = 0
    while True:
        ours = tuple(old[old_at + ahead : old_at + ahead + 2])
        theirs = tuple(new[new_at + ahead : new_at + ahead + 2])
        in_old.setdefault(ours, ahead)
        in_new.setdefault(theirs, ahead)
        for pair in (ours, theirs):
            if pair in in_old and pair in in_new:
                return in_old[pair], in_new[pair]
        ahead += 1
