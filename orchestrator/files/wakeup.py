"""How the chores on files learn that there may be work. They never poll for it."""

from __future__ import annotations

import anyio


class Wakeup:
    def __init__(self) -> None:
        self.was_set = False
        self.next = anyio.Event()  # take it before looking for work, and wait for it after

    def set(self) -> None:
        self.was_set = True
        self.next.set()
        self.next = anyio.Event()
