"""What a search may ask for."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from orchestrator.files.filters import FileChoice, Filter, choice_of

ResultCount = Annotated[int, Meta(ge=1, le=50)]


class HybridWeights(Struct, frozen=True):
    embedding_weight: Annotated[float, Meta(ge=0)]
    text_weight: Annotated[float, Meta(ge=0)]


class Ranking(Struct, frozen=True, forbid_unknown_fields=True):
    ranker: str | None = None  # there is one, whatever its name
    score_threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    hybrid_search: HybridWeights | None = None


class SearchOptions(NamedTuple):
    limit: int
    choice: FileChoice | None  # of files, by their attributes
    ranking: Ranking


def options_of(
    limit: int | None, filters: Filter | None, ranking: Ranking | None, at: str = "filters"
) -> SearchOptions:
    return SearchOptions(
        limit or 10, choice_of(filters, at) if filters else None, ranking or Ranking()
    )
