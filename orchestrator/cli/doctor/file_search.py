"""What `doctor` says of file search."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Literal

from orchestrator.core.problems import Problem
from orchestrator.files.library import embedder_for
from orchestrator.settings import FileSearchSettings


async def file_search_facts(
    settings: FileSearchSettings | None,
) -> tuple[Literal["ok", "fault"], list[str]]:
    reads = "reads: PDF, Word, HTML and text"
    if not find_spec("docx"):
        reads = (
            'reads: PDF, HTML and text. Word needs `pip install "responses-orchestrator[files]"`'
        )
    embedder = None
    try:
        embedder = embedder_for(settings)
        if embedder is None:
            return "ok", ["searches: by keywords", reads]
        model = await embedder.model()
        dimensions = (await embedder.embed(model, ["Is this working?"])).shape[1]
        return "ok", [f"searches: by keywords, and with {model} ({dimensions} dimensions)", reads]
    except Problem as problem:
        return "fault", [problem.message]
    finally:
        if embedder:
            await embedder.close()
