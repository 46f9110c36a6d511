"""What the answer so far says about markup that comes next: is the model quoting it?"""

import re

SPAN = "`"

_FENCE = re.compile(r"`{3,}|~{3,}")
_TICKS = re.compile(r"`+")
# What may stand before a fence on its line, or else after it, if the fence opens a block.
_INDENT = re.compile(r"[\s>*+\d.)-]*+")
_LANGUAGE = re.compile(r"[\w+-]*+\s*+")
_OPENING = re.compile(r"(?:`{3,}+|~{3,}+)[\w+-]*+\s*+|`++")
_LONGEST_OPENING = 64
_INTRODUCTION = re.compile(r"""[:：](?:[\s*_]*+\Z|\s++["'`“‘«「])""")
_LONGEST_LINE = 4096  # characters that are kept of a line that has not ended


class Surroundings:
    """Text is only collected as it arrives. It is read if a call turns up."""

    __slots__ = ("_fence", "_introduced", "_line", "_start", "unread")

    def __init__(self) -> None:
        self.unread: list[str] = []
        self._start = ""
        self._line = ""
        self._fence = ""
        self._introduced = False

    def starts_line(self) -> bool:
        self._catch_up()
        return not self._line

    def open_code(self) -> str:
        """The fence of an open Markdown code block, `SPAN` for a span on this line, or nothing."""
        self._catch_up()
        fence = _fence_after(self._line, self._fence)
        if fence or self._fence:
            return fence
        return SPAN if SPAN in self._line and len(_TICKS.findall(self._line)) % 2 else ""

    def only_opened(self) -> bool:
        """Whether the text so far is nothing but what opens a code block or span."""
        self._catch_up()
        return len(self._start) < _LONGEST_OPENING and bool(_OPENING.fullmatch(self._start))

    def introduced(self) -> bool:
        """Whether a colon has begun what may be a quotation. Nothing tells where one ends."""
        self._catch_up()
        return self._introduced

    def _catch_up(self) -> None:
        text = "".join(self.unread)
        self._start = (self._start + text).lstrip()[:_LONGEST_OPENING]
        *lines, last = (self._line + text).split("\n")
        self.unread.clear()
        self._line = last[-_LONGEST_LINE:]
        for line in lines:
            self._read(line)

    def _read(self, line: str) -> None:
        outside = not self._fence
        self._fence = _fence_after(line, self._fence)
        if outside and not self._fence and _INTRODUCTION.search(line):
            self._introduced = True


def _fence_after(line: str, fence: str) -> str:
    """The fence that is open after a line, given the one that was open before it."""
    if fence:
        bare = line.strip()
        return "" if bare.startswith(fence) and _FENCE.fullmatch(bare) else fence
    if "```" not in line and "~~~" not in line:  # far quicker, and a line is asked at each citation
        return ""
    fences = list(_FENCE.finditer(line))
    if len(fences) % 2 == 0:
        return ""
    last = fences[-1]
    opens = _INDENT.fullmatch(line, 0, last.start()) or _LANGUAGE.fullmatch(line, last.end())
    return last[0] if opens else ""
