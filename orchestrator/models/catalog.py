"""The models on offer, by name. Each comes from a group of replicas."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AsyncExitStack
from copy import copy
from typing import Any, NoReturn, Self

import anyio

from orchestrator.concurrency.tasks import open_tasks
from orchestrator.concurrency.waiting import together
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.models.discovery import read_settings
from orchestrator.models.model import Model
from orchestrator.models.names import ModelNames, listed_as
from orchestrator.models.replica_group import RELIST_SECONDS, ReplicaGroup, some_of, unavailable
from orchestrator.settings import EngineSettings, ModelSettings, Settings, Task

__all__ = ["Catalog", "Model"]

_WAIT_SECONDS = 0.5  # between the looks of a response that waits for an engine

log = get_logger(__name__)


class Catalog:
    """An async context manager. An engine that is down at the start is found when it comes up."""

    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.engine_timeout_seconds
        self._settings = settings
        self._sections = _sections_of(settings)
        self.names = ModelNames(settings)
        self._groups: list[ReplicaGroup] = []
        self._replaced: list[ReplicaGroup] = []  # by a reload, and perhaps still in use
        self._opened = AsyncExitStack()
        # For work that is under way: it also finds the models that a reload has removed.
        self.lasting: Catalog = copy(self)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._close)
            # Opened last, so that the watchers have ended before their engines are closed.
            self._tasks = await stack.enter_async_context(open_tasks())
            await self.reload(self._settings)
            self._opened = stack.pop_all()
        return self

    async def reload(self, settings: Settings) -> list[ReplicaGroup]:
        """Switch to these settings, or raise and change nothing.

        Returns the groups that are left over, for `close_replaced`.
        """
        sections = _sections_of(settings)
        names = ModelNames(settings)
        groups = []
        for name, section in sections.items():
            loaded = await read_settings(section)
            group = ReplicaGroup(loaded, self._timeout, name, list(names.expected))
            groups.append(next(filter(group.is_like, self._groups), group))
        await self._start([group for group in groups if group not in self._groups])
        replaced = [group for group in self._groups if group not in groups]
        self._sections = sections
        self.names = names
        self._groups = groups
        self._replaced = replaced + self._replaced
        self._update_lasting()
        for reason in self.stray_names():
            log.warning("a model is missing", reason=reason)
        return replaced

    async def close_replaced(self, groups: list[ReplicaGroup]) -> None:
        self._replaced = [group for group in self._replaced if group not in groups]
        self._update_lasting()
        await _close_all(groups)

    async def _start(self, groups: list[ReplicaGroup]) -> None:
        try:
            for group in groups:
                await group.start(self._tasks)
            await together(group.examined for group in groups)
            for group in groups:
                if group.mistake:
                    raise group.mistake
        except BaseException:
            await _close_all(groups)
            raise

    def _update_lasting(self) -> None:
        self.lasting.names = self.names
        self.lasting._groups = self._groups + self._replaced

    async def _close(self) -> None:
        await _close_all(self._groups + self._replaced)

    async def __aexit__(self, *exception: Any) -> None:
        await self._opened.__aexit__(*exception)

    @property
    def ready(self) -> bool:
        """Whether some model has a healthy engine."""
        return any(group.ready for group in self._groups)

    @property
    def down(self) -> int:
        """How many models have no healthy engine. An engine that was never heard counts as one."""
        unheard = sum(not group.models for group in self._groups)
        return unheard + sum(not model.ready for model in self._known().values())

    def names_for(self, task: Task) -> list[str]:
        sections = self._sections.items()
        return [name for name, own in sections if name and getattr(own, "task", None) == task]

    async def until_ready(self, *names: str, doubting: bool) -> None:
        """Wait for one of these models to be up. With `doubting`, an earlier check won't do."""
        groups = {name: group for name in names for group in self._groups_for(name)}
        if doubting:
            await together(group.check for group in set(groups.values()))
        while groups and not any(group.has_settled(name) for name, group in groups.items()):
            await anyio.sleep(_WAIT_SECONDS)

    async def models(self) -> list[Model]:
        with anyio.move_on_after(RELIST_SECONDS):
            await together(group.refresh for group in self._groups)
        return list(self._known().values())

    async def model(self, asked: str | None) -> Model:
        """The model that a request means by this name, or by none."""
        name = self.resolve(asked)
        found = self.find(name)
        if found:
            return found
        await together(group.refresh for group in self._groups_for(name))
        name = self.resolve(asked)
        return self.find(name) or self._raise_missing(name)

    async def first_of(self, names: Sequence[str]) -> Model:
        """The first that is up, or else the first that is known."""
        known = list(filter(None, map(self.find, names)))
        if not known:
            groups = {group for name in names for group in self._groups_for(name)}
            await together(group.refresh for group in groups)
            known = list(filter(None, map(self.find, names))) or self._raise_missing(names[0])
        return next((model for model in known if model.ready), known[0])

    def resolve(self, asked: str | None) -> str | None:
        """A model's own name. One that an engine lists wins over an alias with wildcards."""
        name = asked or self.names.default
        if not name:
            return None
        name = self.names.aliases.get(name, name)
        if name in self._sections:
            return name
        return self._listed(name) or self.names.matching(name) or name

    def fallback_of(self, name: str | None) -> tuple[str, ...]:
        chain = self.names.fallbacks.get(name or "")
        if not chain:
            return ()
        return tuple(n if n in self._sections else self._listed(n) or n for n in chain)

    def defaults_of(self, name: str) -> dict[str, Any]:
        return self.names.defaults.get(name) or {}

    def find(self, name: str | None) -> Model | None:
        """By its own name, or with None the only one, among those that are known now."""
        if name:
            for group in self._groups:
                if name in group.models or name == group.name:
                    return group.models.get(name)
            return None
        known = {name: each for name, each in self._known().items() if each.task == "generate"}
        whole = all(group.models for group in self._groups if group.generates)
        return next(iter(known.values())) if whole and len(known) == 1 else None

    def stray_names(self) -> list[str]:
        """A sentence for each name in the settings that the top-level engine turns out to lack."""
        if not any(group.models for group in self._groups if not group.name):
            return []
        strays = [name for name in self.names.expected if not self._listed(name)]
        return [self.names.complaint(name, self._known()) for name in strays]

    def _listed(self, name: str) -> str | None:
        """The top-level engine's spelling of a name, if it has or had such a model."""
        if None not in self._sections:
            return None
        ever = self._groups[-1].ever_served
        return name if name in ever else listed_as(name, ever)

    def _raise_missing(self, name: str | None) -> NoReturn:
        names = list(self._known())
        if name or len(names) < 2:
            for group in self._groups_for(name):
                if not group.models:
                    why = group.problem.message if group.problem else "Its engine has not answered."
                    raise unavailable(f"The model is not available. {why}")
                if name in group.ever_served:
                    why = (
                        f"Its engine no longer lists {name!r}, only {some_of(list(group.models))}."
                    )
                    raise unavailable(f"The model is not available. {why}")
        if not self._groups:
            raise unavailable("No engine is configured. Pass --engine URL.")
        what = f"There is no model named {name!r}." if name else "Name a model."
        message = f"{what} This server has: {some_of(names)}."
        if not name:
            message += " Its operator can set a default_model."
        raise Problem(message, status=404, code="model_not_found", param="model")

    def _groups_for(self, name: str | None) -> list[ReplicaGroup]:
        """Those that may serve a model of this name."""
        if not name:
            return self._groups
        own = [group for group in self._groups if group.name == name]
        return own or [group for group in self._groups if not group.name]

    def _known(self) -> dict[str, Model]:
        """A model's own section wins over what the top-level engine calls by that name."""
        known: dict[str, Model] = {}
        for group in reversed(self._groups):
            known |= group.models
        return known


async def _close_all(groups: list[ReplicaGroup]) -> None:
    with anyio.CancelScope(shield=True):  # each has a time limit of its own
        await together(group.close for group in groups)


def _sections_of(settings: Settings) -> dict[str | None, EngineSettings]:
    """A model's own section comes before the top-level engine, which has no name."""
    sections: dict[str | None, EngineSettings] = {
        name: _inheriting(name, own, settings) for name, own in settings.models.items()
    }
    if settings.engine:
        sections[None] = settings
    return sections


def _inheriting(name: str, own: ModelSettings, settings: Settings) -> ModelSettings:
    """A model that names no engine takes the top-level one, and starts from its settings."""
    if own.engine:
        return own
    if not settings.engine:
        raise Problem(f"The model {name!r} has no engine. Give it one, or pass --engine URL.")
    unset = EngineSettings.model_fields.keys() - (own.model_fields_set - {"engine"})
    return own.model_copy(update={key: getattr(settings, key) for key in unset})
