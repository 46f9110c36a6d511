"""The files that an agent's author gives it, and making a store of them when it first needs one.

The store's name is a digest of the files, and stands in for its id. So a program that is run again
finds the store that it made, and one whose files have changed makes another. The files expire, so
that those of earlier versions do not pile up, and are then stored again if they are still wanted.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from hashlib import file_digest, sha256
from pathlib import Path
from typing import NamedTuple, Protocol

import anyio

from orchestrator.concurrency.threads import in_thread
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem

MOST_AT_ONCE = 2000  # files that are added to a store
BY_NAME = "local_"  # a name that begins so stands for the id of the newest store that has it
KEPT_DAYS = 30
KEPT_SECONDS = KEPT_DAYS * 86_400
AUTHOR = Caller("\tagents")  # no key can have this tenant, so only the agent reaches its files
_IN_A_FOLDER = (".pdf", ".docx", ".html", ".htm", ".md", ".markdown", ".txt", ".csv", ".rst")


class FailedFile(NamedTuple):
    filename: str
    code: str
    message: str


class Standing(NamedTuple):
    files: int
    unread: int
    failure: FailedFile | None


class Shelf(Protocol):
    """Where stores are: in this process's database, or on a server."""

    async def standing(self, name: str) -> Standing | None: ...

    async def upload(self, filename: str, data: bytes) -> str: ...

    async def create(self, name: str, file_ids: list[str]) -> None: ...


class OwnFiles:
    def __init__(self, paths: Iterable[str | os.PathLike[str]] | None = None) -> None:
        """With no paths, it only says that the stores which the agent names are its author's."""
        self._paths: dict[Path, str] = {}  # each with the name that the model sees
        self.name = ""
        if paths is None:
            return
        digest = sha256()
        try:
            self._paths = dict(each for path in paths for each in _named(Path(path).expanduser()))
            if not 0 < len(self._paths) <= MOST_AT_ONCE:
                why = f"FileSearch takes 1 to {MOST_AT_ONCE} files, and has {len(self._paths)}."
                raise Problem(f"{why} In a folder it takes these: {' '.join(_IN_A_FOLDER)}")
            for path, name in self._paths.items():
                with path.open("rb") as file:
                    digest.update(name.encode() + b"\0" + file_digest(file, "sha256").digest())
        except OSError as error:
            raise _unreadable(error) from None
        self.name = BY_NAME + digest.hexdigest()[:32]

    async def ensure(self, shelf: Shelf, turn: anyio.Lock) -> None:
        """Return once the files can be searched. `turn` keeps two runs from each storing them."""
        if not self._paths:
            return
        standing = await shelf.standing(self.name)
        if self._is_wanting(standing):
            async with turn:
                if self._is_wanting(await shelf.standing(self.name)):
                    await self._store(shelf)
            standing = await shelf.standing(self.name)
        pause = 0.02
        while standing and standing.unread:
            await anyio.sleep(pause)
            pause = min(pause * 1.5, 1)
            standing = await shelf.standing(self.name)
        if standing and standing.failure:
            failure = standing.failure
            raise Problem(f"FileSearch cannot use {failure.filename!r}. {failure.message}")

    def _is_wanting(self, standing: Standing | None) -> bool:
        if standing is None or standing.files != len(self._paths):
            return True
        may_pass = standing.failure is not None and standing.failure.code == "server_error"
        return may_pass and not standing.unread

    async def _store(self, shelf: Shelf) -> None:
        file_ids = []
        for path, name in self._paths.items():
            try:
                data = await in_thread(path.read_bytes)
                file_ids.append(await shelf.upload(name, data))
            except OSError as error:
                raise _unreadable(error) from None
            except Problem as problem:
                if problem.status != 413:
                    raise
                raise Problem(f"FileSearch cannot use {name!r}. {problem.message}") from None
        await shelf.create(self.name, file_ids)


def _named(path: Path) -> Iterator[tuple[Path, str]]:
    if not path.is_dir():
        yield path.resolve(), _as_text(path.name)
        return
    for found in sorted(path.rglob("*")):
        inside = found.relative_to(path)
        is_hidden = any(part.startswith((".", "~$")) for part in inside.parts)  # or Word's lock
        is_wanted = found.suffix.lower() in _IN_A_FOLDER and not is_hidden and found.is_file()
        if is_wanted and found.stat().st_size:
            yield found.resolve(), _as_text(inside.as_posix())


def _as_text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _unreadable(error: OSError) -> Problem:
    return Problem(f"FileSearch cannot read {error.filename!r}: {error.strerror}.")
