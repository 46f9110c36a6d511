"""What the code interpreter and the APIs that show it both know of containers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.core.events import CitedSpan
from orchestrator.core.items import Item, McpCall

FOLDER = "/mnt/data"
STORED_MINUTES = 30 * 24 * 60  # for which an unused container is kept, unless its maker says
UNSTORED_MINUTES = 60  # the same, for a response that is not stored
_LINE = re.compile(rf"^\[Saved {FOLDER}/(.{{1,255}}) as (file-[0-9a-f]{{32}})\]$", re.MULTILINE)


class WrittenFile(NamedTuple):
    """A call's result has a line for each."""

    path: str  # within the folder
    file_id: str

    @property
    def line(self) -> str:
        return f"[Saved {FOLDER}/{self.path} as {self.file_id}]"


def written_in(result_text: str | None) -> list[WrittenFile]:
    return [WrittenFile(*found) for found in _LINE.findall(result_text or "")]


def without_file_lines(printed: str) -> str:
    """Indents each line that would be read as a saved file's."""
    return _LINE.sub(r" \g<0>", printed)


def files_named(text: str, output: Iterable[Item]) -> list[CitedSpan]:
    """Where a text names each file that the response's code has written."""
    by_name: dict[str, tuple[WrittenFile, str]] = {}
    for item in output:
        if type(item) is McpCall and item.container_id:
            for file in written_in(item.result_text):
                name = file.path.rpartition("/")[2]
                by_name[f"{FOLDER}/{file.path}"] = (file, item.container_id)
                if "." in name:  # or else it may be any word
                    by_name[name] = (file, item.container_id)
    if not by_name:
        return []
    names = "|".join(map(re.escape, sorted(by_name, key=len, reverse=True)))
    cited: dict[str, CitedSpan] = {}
    for found in re.finditer(rf"(?<![\w.-])(?:sandbox:)?({names})(?!\.?\w)", text, re.ASCII):
        file, container_id = by_name[found[1]]
        # A link's target is the better place, since a client puts the real address there.
        if file.file_id not in cited or found[0].startswith("sandbox:"):
            cited[file.file_id] = CitedSpan(
                start=found.start(),
                end=found.end(),
                title=file.path.rpartition("/")[2],
                file_id=file.file_id,
                container_id=container_id,
            )
    return sorted(cited.values(), key=lambda each: each.start)
