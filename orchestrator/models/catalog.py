"""The models on offer and the health of their engines. The only module that knows the adapters."""

from __future__ import annotations

import asyncio
import time
from typing import Self

import anyio

from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.engine import EngineError, EngineUnavailable, ModelCard
from orchestrator.models.discovery import Given, describe, read_settings
from orchestrator.models.model import Model, Replica
from orchestrator.settings import EngineSettings, ModelSettings, Settings
from orchestrator_adapters import connect

__all__ = ["Catalog", "Model"]

_CHECK_SECONDS = 2.0  # between health checks
_ANSWER_SECONDS = 3.0  # for an engine to answer one
_RELIST_SECONDS = 1.0  # at least, between listings that requests cause
_WAIT_SECONDS = 0.5  # between the looks of a response that waits for an engine
_PATIENCE_SECONDS = 8.0  # that start-up or a request waits for an engine to be examined

log = get_logger(__name__)


class _Pool:
    """Engine URLs that serve the same models."""

    def __init__(self, settings: EngineSettings, timeout: float, name: str | None = None) -> None:
        self.name = name  # None: all the engines' models, under their own names
        self.models: dict[str, Model] = {}
        self.problem: Problem | None = None  # why the last listing failed
        self.mistake: Problem | None = None  # in the settings, so that waiting will not help
        self.replicas: list[Replica] = []
        self._settings, self._timeout = settings, timeout
        self._given: Given
        self._by_url: dict[str, Replica] = {}
        self._cards: dict[str, ModelCard] = {}
        self._checking = {url: asyncio.Lock() for url in settings.engine}
        self._unheard = set(settings.engine)
        self._listing = asyncio.Lock()
        self._listed_at = 0.0
        self._examined = asyncio.Event()
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._given = await read_settings(self._settings)
        for url in self._checking:
            if url.partition(":")[0] == "local":
                await self._connect(url)  # it may be a long download, and nothing else will do it
        self._watchers = [asyncio.create_task(self._watch(url)) for url in self._checking]

    async def examined(self) -> None:
        """Wait until the models are known, or every engine has failed to name them."""
        with anyio.move_on_after(_PATIENCE_SECONDS):
            await self._examined.wait()

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        for replica in self.replicas:
            await replica.engine.close()

    @property
    def ready(self) -> bool:
        return bool(self.models) and any(replica.healthy for replica in self.replicas)

    async def check(self) -> None:
        await asyncio.gather(*map(self._check, self._checking))

    async def refresh(self) -> None:
        """Look now, for a request that names a model that is not known."""
        with anyio.move_on_after(_PATIENCE_SECONDS):
            if not self.models:
                await self.check()
            elif time.monotonic() - self._listed_at > _RELIST_SECONDS:
                self._listed_at = time.monotonic()
                healthy = [url for url, replica in self._by_url.items() if replica.healthy]
                await asyncio.gather(*(self._check(url, relist=True) for url in healthy[:1]))

    async def _watch(self, url: str) -> None:
        while True:
            await self._check(url)
            self._unheard.discard(url)
            if self.models or not self._unheard:
                self._examined.set()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _check(self, url: str, *, relist: bool = False) -> None:
        """Callers who arrive during a check share its result."""
        lock = self._checking[url]
        shared = lock.locked() and not relist
        async with lock:
            if not shared:
                await self._examine(url, relist)

    async def _examine(self, url: str, relist: bool) -> None:
        replica = self._by_url.get(url)
        try:
            replica = replica or await self._connect(url)
            with anyio.fail_after(_ANSWER_SECONDS):
                # An engine that was down may have come back with another model.
                if self.models and replica.healthy and not relist:
                    if not await replica.engine.healthy():
                        raise _unavailable(f"The engine at {replica.engine.url} is not healthy.")
                    return
                cards = await replica.engine.models()
                if not await replica.engine.healthy():
                    raise _unavailable(f"The engine at {replica.engine.url} is not ready.")
            if not replica.healthy and self.models:
                log.info("engine is up", engine=replica.engine.url)
            replica.healthy = True
            async with self._listing:
                await self._take(cards)
        except TimeoutError:
            self._failed(replica, _unavailable("The engine did not answer a health check in time."))
        except Problem as problem:
            self._failed(replica, problem)
        except Exception:  # the watcher must outlive anything that an engine answers
            log.exception("engine check failed")
            self._failed(replica, _unavailable("The engine could not be examined."))

    async def _connect(self, url: str) -> Replica:
        settings = self._settings
        key = settings.engine_api_key.get_secret_value() if settings.engine_api_key else None
        engine = await connect(url, kind=settings.engine_kind, api_key=key, timeout=self._timeout)
        replica = self._by_url[url] = Replica(engine, healthy=False)
        self.replicas.append(replica)
        return replica

    def _failed(self, replica: Replica | None, problem: Problem) -> None:
        was_healthy = replica is not None and replica.healthy and bool(self.models)
        if was_healthy or self.problem is None:
            log.warning("engine cannot be used", reason=problem.message)
        if replica and isinstance(problem, EngineError):
            replica.healthy = False
        self.problem = problem
        if problem.status == 400 and not (replica and isinstance(problem, EngineError)):
            self.mistake = problem

    async def _take(self, cards: list[ModelCard]) -> None:
        named = {self.name: self._own_card(cards)} if self.name else {c.id: c for c in cards}
        if not named:
            raise _unavailable("The engine serves no model yet.")
        models, problem = {}, None
        for name, card in named.items():
            if name in self.models and self._cards[name] == card:
                models[name] = self.models[name]
                continue
            try:
                model = models[name] = await describe(name, card, self.replicas, self._given)
            except Problem as error:
                problem = error
                continue
            log.info("model found", model=name, mode=model.mode, why=model.why)
        self.models, self._cards, self._listed_at = models, named, time.monotonic()
        if problem:
            raise problem
        self.problem = None

    def _own_card(self, cards: list[ModelCard]) -> ModelCard:
        assert isinstance(self._settings, ModelSettings)
        wanted = self._settings.engine_model or self.name
        if found := next((card for card in cards if card.id == wanted), None):
            return found
        if len(cards) == 1 and not self._settings.engine_model:
            return cards[0]
        if not cards:
            raise _unavailable("The engine serves no model yet.")
        raise Problem(
            f"The engine of the model {self.name!r} does not serve {wanted!r}. "
            f"Set engine_model to one of: {_some([card.id for card in cards])}.",
            param="engine_model",
        )


class Catalog:
    """An async context manager. An engine that is down at the start is found when it comes up."""

    def __init__(self, settings: Settings) -> None:
        timeout = settings.engine_timeout_seconds
        self._pools = [
            _Pool(_inheriting(name, own, settings), timeout, name)
            for name, own in settings.models.items()
        ]
        if settings.engine:
            self._pools.append(_Pool(settings, timeout))

    async def __aenter__(self) -> Self:
        try:
            for pool in self._pools:
                await pool.start()
            await asyncio.gather(*(pool.examined() for pool in self._pools))
            for pool in self._pools:
                if pool.mistake:
                    raise pool.mistake
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            for pool in self._pools:
                await pool.close()

    @property
    def ready(self) -> bool:
        """Whether some model has a healthy engine."""
        return any(pool.ready for pool in self._pools)

    async def until_ready(self, name: str, *, doubting: bool) -> None:
        """Wait for a healthy engine of the model. With `doubting`, an earlier check won't do."""
        # A model's own section comes before the top-level engine.
        if pool := next((pool for pool in self._pools if pool.name in (name, None)), None):
            if doubting:
                await pool.check()
            while not pool.ready:
                await asyncio.sleep(_WAIT_SECONDS)

    async def models(self) -> list[Model]:
        with anyio.move_on_after(_RELIST_SECONDS):
            await asyncio.gather(*(pool.refresh() for pool in self._pools))
        return list(self._known().values())

    async def model(self, name: str | None) -> Model:
        """The model of that name, or with None the only one."""
        if found := self.find(name):
            return found
        pools = [pool for pool in self._pools if pool.name == name and name] or [
            pool for pool in self._pools if not name or not pool.name
        ]
        await asyncio.gather(*(pool.refresh() for pool in pools))
        if found := self.find(name):
            return found
        names = list(self._known())
        if name or len(names) < 2:
            for pool in pools:
                if not pool.models:
                    why = pool.problem.message if pool.problem else "Its engine has not answered."
                    raise _unavailable(f"The model is not available. {why}")
        if not self._pools:
            raise _unavailable("No engine is configured. Pass --engine URL.")
        what = f"There is no model named {name!r}." if name else "Name a model."
        message = f"{what} This server has: {_some(names)}."
        raise Problem(message, status=404, code="model_not_found", param="model")

    def find(self, name: str | None) -> Model | None:
        """Like `model`, among those that are known now."""
        if name:
            for pool in self._pools:
                if name in pool.models or name == pool.name:
                    return pool.models.get(name)
            return None
        known = self._known()
        whole = all(pool.models for pool in self._pools)
        return next(iter(known.values())) if whole and len(known) == 1 else None

    def _known(self) -> dict[str, Model]:
        """A model's own section wins over what the top-level engine calls by that name."""
        return {n: model for pool in reversed(self._pools) for n, model in pool.models.items()}


def _inheriting(name: str, own: ModelSettings, settings: Settings) -> ModelSettings:
    """A model that names no engine takes the top-level one, and starts from its settings."""
    if own.engine:
        return own
    if not settings.engine:
        raise Problem(f"The model {name!r} has no engine. Give it one, or pass --engine URL.")
    unset = EngineSettings.model_fields.keys() - (own.model_fields_set - {"engine"})
    return own.model_copy(update={key: getattr(settings, key) for key in unset})


def _unavailable(message: str) -> EngineUnavailable:
    return EngineUnavailable(message, status=503, code="engine_unavailable", retry_after=1)


def _some(names: list[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
