"""What a case is, and the text that cases send."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

_MANUAL = " ".join(topics.values())
_chance = random.Random(0)


@dataclass
class Case:
    """`await prepare(site, size)` is not timed. It returns the async function that is."""

    name: str
    unit: str
    size: int
    prepare: Callable
    server: str
    repeats: int
    counts_client: bool  # the SDK and the commands are ours too


CASES = []


def case(name, size, unit, *, server="plain", repeats=3, counts_client=False):
    def register(prepare):
        CASES.append(Case(name, unit, size, prepare, server, repeats, counts_client))
        return prepare

    return register


def prose(length):
    """Another piece of Python's manual each time, so that no cache has seen it."""
    pieces = []
    for done in range(0, length, 2000):
        start = _chance.randrange(len(_MANUAL) - 2000)
        pieces.append(_MANUAL[start : start + min(2000, length - done)])
    return "".join(pieces)


def asking(tokens, more=""):
    """Steers the model `bench`: see gateways/engine.py."""
    return f"[[bench tokens={tokens} seed={_chance.randrange(10_000)} {more}]]"


def user(content):
    return {"role": "user", "content": content}
