"""What the answer so far says about markup that comes next: is the model quoting it?"""

import re

_FENCE = re.compile(r"`{3,}|~{3,}")
_INTRODUCTION = re.compile(r"""[:：](?:[\s*_]*+\Z|\s++["'`“‘«「])""")
_LONGEST_LINE = 4096  # characters that are kept of a line that has not ended


class Surroundings:
    """Text is only collected as it arrives. It is read if a call without an opener turns up."""

    __slots__ = ("_fence", "_introduced", "_line", "unread")

    def __init__(self) -> None:
        self.unread: list[str] = []
        self._line = ""
        self._fence = ""
        self._introduced = False

    def starts_line(self) -> bool:
        self._catch_up()
        return not self._line

    def in_fence(self) -> bool:
        self._catch_up()
        return bool(self._fence or _FENCE.search(self._line))

    def introduced(self) -> bool:
        """Whether a colon has begun what may be a quotation. Nothing tells where one ends."""
        self._catch_up()
        return self._introduced

    def _catch_up(self) -> None:
        *lines, last = (self._line + "".join(self.unread)).split("\n")
        self.unread.clear()
        self._line = last[-_LONGEST_LINE:]
        for line in lines:
            self._read(line)

    def _read(self, line: str) -> None:
        if self._fence:
            if line.strip().startswith(self._fence) and _FENCE.fullmatch(line.strip()):
                self._fence = ""
            return
        fences = _FENCE.findall(line)
        if len(fences) % 2:
            self._fence = fences[-1]
        elif _INTRODUCTION.search(line):
            self._introduced = True
