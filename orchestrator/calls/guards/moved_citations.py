"""Where an answer's citations stand once a guard has changed its text."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from difflib import SequenceMatcher

from msgspec.structs import replace

from orchestrator.core.events import CitedSpan

_WORD = re.compile(r"\w+|\S")


def moved(citations: Sequence[CitedSpan], before: str, after: str) -> list[CitedSpan]:
    """A citation stays if a third of its statement does, and takes in what replaced the rest."""
    if before == after or not citations:
        return list(citations)
    old = list(_WORD.finditer(before))
    new = list(_WORD.finditer(after))
    matcher = SequenceMatcher(None, [word[0] for word in old], [word[0] for word in new])
    places: list[range] = []  # for each old word, the new words that stand for it
    stayed: list[bool] = []
    for change, old_from, old_to, new_from, new_to in matcher.get_opcodes():
        if change == "equal":
            places += (range(place, place + 1) for place in range(new_from, new_to))
        else:
            places += [range(new_from, new_to)] * (old_to - old_from)
        stayed += [change == "equal"] * (old_to - old_from)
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
