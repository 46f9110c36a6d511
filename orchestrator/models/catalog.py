"""The models on offer, by name. Each comes from a group of replicas."""

from __future__ import annotations

from contextlib import AsyncExitStack
from typing import Any, Self

import anyio

from orchestrator.concurrency.tasks import open_tasks
from orchestrator.concurrency.waiting import together
from orchestrator.core.problems import Problem
from orchestrator.models.discovery import read_settings
from orchestrator.models.model import Model
from orchestrator.models.replica_group import RELIST_SECONDS, ReplicaGroup, some_of, unavailable
from orchestrator.settings import EngineSettings, ModelSettings, Settings

__all__ = ["Catalog", "Model"]

_WAIT_SECONDS = 0.5  # between the looks of a response that waits for an engine


class Catalog:
    """An async context manager. An engine that is down at the start is found when it comes up."""

    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.engine_timeout_seconds
        # A model's own section comes before the top-level engine, which has no name.
        self._sections: dict[str | None, EngineSettings] = {
            name: _inheriting(name, own, settings) for name, own in settings.models.items()
        }
        if settings.engine:
            self._sections[None] = settings
        self._groups: list[ReplicaGroup] = []
        self._opened = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for name, section in self._sections.items():
                group = ReplicaGroup(await read_settings(section), self._timeout, name)
                stack.push_async_callback(group.close)
                self._groups.append(group)
            # Opened last, so that the watchers have ended before their engines are closed.
            tasks = await stack.enter_async_context(open_tasks())
            for group in self._groups:
                await group.start(tasks)
            await together(group.examined for group in self._groups)
            for group in self._groups:
                if group.mistake:
                    raise group.mistake
            self._opened = stack.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._opened.__aexit__(*exception)

    @property
    def ready(self) -> bool:
        """Whether some model has a healthy engine."""
        return any(group.ready for group in self._groups)

    async def until_ready(self, name: str, *, doubting: bool) -> None:
        """Wait for a healthy engine of the model. With `doubting`, an earlier check won't do."""
        group = next((group for group in self._groups if group.name in (name, None)), None)
        if group is None:
            return
        if doubting:
            await group.check()
        while not group.ready:
            await anyio.sleep(_WAIT_SECONDS)

    async def models(self) -> list[Model]:
        with anyio.move_on_after(RELIST_SECONDS):
            await together(group.refresh for group in self._groups)
        return list(self._known().values())

    async def model(self, name: str | None) -> Model:
        """The model of that name, or with None the only one."""
        found = self.find(name)
        if found:
            return found
        groups = self._groups_for(name)
        await together(group.refresh for group in groups)
        found = self.find(name)
        if found:
            return found
        names = list(self._known())
        if name or len(names) < 2:
            for group in groups:
                if not group.models:
                    why = group.problem.message if group.problem else "Its engine has not answered."
                    raise unavailable(f"The model is not available. {why}")
        if not self._groups:
            raise unavailable("No engine is configured. Pass --engine URL.")
        what = f"There is no model named {name!r}." if name else "Name a model."
        message = f"{what} This server has: {some_of(names)}."
        raise Problem(message, status=404, code="model_not_found", param="model")

    def find(self, name: str | None) -> Model | None:
        """Like `model`, among those that are known now."""
        if name:
            for group in self._groups:
                if name in group.models or name == group.name:
                    return group.models.get(name)
            return None
        known = self._known()
        whole = all(group.models for group in self._groups)
        return next(iter(known.values())) if whole and len(known) == 1 else None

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


def _inheriting(name: str, own: ModelSettings, settings: Settings) -> ModelSettings:
    """A model that names no engine takes the top-level one, and starts from its settings."""
    if own.engine:
        return own
    if not settings.engine:
        raise Problem(f"The model {name!r} has no engine. Give it one, or pass --engine URL.")
    unset = EngineSettings.model_fields.keys() - (own.model_fields_set - {"engine"})
    return own.model_copy(update={key: getattr(settings, key) for key in unset})
