"""One entry of the table."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Fate(Enum):
    OBEYED = auto()  # as it is
    CONVERTED = auto()  # it is another spelling of something that we have
    PASSED = auto()  # to an engine that takes it; with any other it is refused
    NOTED = auto()  # the model is told in a few words that it was there
    IGNORED = auto()  # it cannot change the result, or is history that the model has no use for
    REFUSED = auto()  # with a 400 that names it


@dataclass(frozen=True, slots=True)
class TableRow:
    fate: Fate
    note: str = ""  # why; for what is refused, the way out that the error gives


def rows(names: str, fate: Fate, note: str = "") -> dict[str, TableRow]:
    """The same row for each of some names, which are separated by spaces."""
    return dict.fromkeys(names.split(), TableRow(fate, note))
