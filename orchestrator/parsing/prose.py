"""The whitespace rules for reasoning and text, the same however they are cut into chunks."""

from typing import Literal

Channel = Literal["reasoning", "text"]
Piece = tuple[Channel, str]


class Prose:
    """Drops whitespace before either channel, after reasoning, and alone after a call.

    Other whitespace in text is released at once: holding it back would add latency.
    """

    __slots__ = ("_begun", "_flowing", "_held", "_said")

    def __init__(self, said: list[str] | None = None) -> None:
        self._said = said  # collects the text, with all its whitespace
        self._begun: set[Channel] = set()
        self._flowing: set[Channel] = set()  # begun, and no whitespace is waiting for a word
        self._held: dict[Channel, list[str]] = {"reasoning": [], "text": []}

    def begun(self, channel: Channel) -> bool:
        return channel in self._begun

    def passes(self, channel: Channel, text: str) -> bool:
        """Whether `push` would return `text` as it is and change nothing."""
        if not text or channel not in self._flowing:
            return False
        return channel == "text" or not text[-1].isspace()

    def push(self, channel: Channel, text: str) -> list[Piece]:
        if not text:
            return []
        if self._said is not None and channel == "text":
            self._said.append(text)
        held = self._held[channel]
        if channel not in self._flowing:
            if text.isspace():
                if channel in self._begun:
                    held.append(text)
                return []
            text = "".join(held) + text if channel in self._begun else text.lstrip()
            held.clear()
            self._begun.add(channel)
            self._flowing.add(channel)
        if channel == "reasoning" and text[-1].isspace():
            words = text.rstrip()
            held.append(text[len(words) :])
            self._flowing.remove(channel)
            return [(channel, words)] if words else []
        return [(channel, text)]

    def call(self) -> None:
        """A call interrupts the text: whitespace after it counts only if words follow."""
        self._flowing.discard("text")
