"""Engine URLs that serve the same models, and their health.

How this works. Each URL has a watcher, which checks it every few seconds. A check lists the
engine's models, since a frontend can be healthy and have lost them, and then asks for its health.
The group has the models that any of its replicas lists, and works out once how to call each. A
request can ask for a check too, and shares one that is under way.

This is the only module that knows the adapters.
"""

from __future__ import annotations

import time
from functools import partial

import anyio

from orchestrator.concurrency.beat import next_beat
from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.waiting import CLEAN_UP_SECONDS, together
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.engine import Engine, EngineBusy, EngineError, EngineUnavailable, ModelCard
from orchestrator.models.discovery import LoadedSettings, describe
from orchestrator.models.model import Model
from orchestrator.models.names import listed_as
from orchestrator.models.replica import Replica
from orchestrator.settings import EngineSettings, ModelSettings
from orchestrator_adapters import Extras, connect

RELIST_SECONDS = 1.0  # at least, between listings that requests cause
_CHECK_SECONDS = 2.0  # between health checks
_ANSWER_SECONDS = 3.0  # for an engine to answer one
_PATIENCE_SECONDS = 8.0  # that start-up or a request waits for an engine to be examined

log = get_logger(__name__)


class ReplicaGroup:
    def __init__(
        self, loaded: LoadedSettings, timeout: float, name: str | None, expected: list[str]
    ) -> None:
        """`expected` are the models that the settings take the top-level engine to have."""
        self.name = name  # None: all the engines' models, under their own names
        self.models: dict[str, Model] = {}
        self.ever_served: set[str] = set()  # one that is gone is down, and not unknown
        self.problem: Problem | None = None  # why the last listing failed
        self.mistake: Problem | None = None  # in the settings, so that waiting will not help
        self._loaded = loaded
        self._settings = loaded.settings
        self._timeout = timeout
        own = loaded.settings.engine_model if isinstance(loaded.settings, ModelSettings) else None
        self._assumed = [own or name] if name else expected  # of an engine that cannot list them
        self._found_by_name = False
        self._reported: set[str | None] = set()
        self._replaced: list[Engine] = []  # which may still have generations under way
        self._replicas: list[Replica] = []  # shared with the models, which so see later ones too
        self._by_url: dict[str, Replica] = {}
        self._cards: dict[str, ModelCard] = {}
        self._checking = {url: anyio.Lock() for url in self._settings.engine}
        self._unheard = set(self._settings.engine)
        self._listing = anyio.Lock()
        self._listed_at = 0.0
        self._examined = anyio.Event()
        self._tasks: Tasks | None = None
        self._watching: set[anyio.CancelScope] = set()
        self._closed = False

    async def start(self, tasks: Tasks) -> None:
        self._tasks = tasks
        for url in self._checking:
            if url.partition(":")[0] == "local":
                await self._connect(url)  # it may be a long download, and nothing else will do it
        for url in self._checking:
            # The name leaves out the URL, which may hold a password.
            tasks.start_chore("engine health checks", partial(self._watch, url), vital=False)

    async def examined(self) -> None:
        """Wait until the models are known, or every engine has failed to name them."""
        with anyio.move_on_after(_PATIENCE_SECONDS):
            await self._examined.wait()

    async def close(self) -> None:
        self._closed = True
        for scope in self._watching:
            scope.cancel()
        with anyio.move_on_after(CLEAN_UP_SECONDS, shield=True):
            for lock in self._checking.values():
                async with lock:  # a check that is under way may yet open an engine
                    pass
        with anyio.move_on_after(CLEAN_UP_SECONDS, shield=True):
            engines = [*self._replaced, *(replica.engine for replica in self._replicas)]
            await together(engine.close for engine in engines)

    @property
    def ready(self) -> bool:
        return any(model.ready for model in self.models.values())

    @property
    def is_in_use(self) -> bool:
        return any(replica.users for replica in self._replicas)

    @property
    def generates(self) -> bool:
        return getattr(self._settings, "task", "generate") == "generate"

    def is_like(self, other: ReplicaGroup) -> bool:
        """Would the two find the same models, and call them in the same way?"""
        return self._basis() == other._basis()

    def _basis(self) -> list[object]:
        names = (*EngineSettings.model_fields, "task")
        template = self._loaded.template
        files = self._loaded.files
        return [
            self.name,
            self._assumed,
            template and template.source,
            files and files.template,
            *(getattr(self._settings, name, None) for name in names),
        ]

    def has_settled(self, name: str) -> bool:
        """Whether that model is up, or the engines are and have never had it."""
        model = self.models.get(name)
        return model.ready if model else self.ready and name not in self.ever_served

    async def check(self) -> None:
        await together(partial(self._check, url) for url in self._checking)

    async def refresh(self) -> None:
        """Look now, for a request that names a model that is not known."""
        with anyio.move_on_after(_PATIENCE_SECONDS):
            if not self.models:
                await self.check()
            elif time.monotonic() - self._listed_at > RELIST_SECONDS:
                self._listed_at = time.monotonic()
                healthy = [url for url, replica in self._by_url.items() if replica.healthy]
                await together(partial(self._check, url, anew=True) for url in healthy)

    async def _watch(self, url: str) -> None:
        with anyio.CancelScope() as scope:
            self._watching.add(scope)
            while not self._closed:
                await self._check(url)
                self._unheard.discard(url)
                if self.models or not self._unheard:
                    self._examined.set()
                await next_beat(_CHECK_SECONDS)

    async def _check(self, url: str, *, anew: bool = False) -> None:
        """Callers who arrive during a check share its result."""
        lock = self._checking[url]
        shared = lock.locked() and not anew
        async with lock:
            if not shared and not self._closed:
                await self._examine(url)

    async def _examine(self, url: str) -> None:
        replica = self._by_url.get(url)
        try:
            replica = replica or await self._connect(url)
            with anyio.fail_after(_ANSWER_SECONDS):
                cards = await replica.engine.models()
                if not await replica.engine.healthy():
                    raise unavailable(f"The engine at {replica.engine.url} is not ready.")
            if any(card.assumed for card in replica.cards.values()) and _has_listed(cards):
                # What refused to list was a proxy with nothing behind it, so the kind is not known.
                engine = await self._open(url)
                self._replaced.append(replica.engine)
                replica.engine = engine
                cards = await engine.models()
            if not replica.healthy and self.models:
                log.info("engine is up", engine=replica.engine.url)
            replica.healthy = True
            replica.failed_checks = 0
            self._reported.discard(url)
            replica.failing.clear()
            replica.cards = {card.id: card for card in cards}
            await self._take_listings()
        except TimeoutError:
            self._failed(url, unavailable("The engine did not answer a health check in time."))
        except EngineBusy as problem:
            self.problem = problem  # it is no less healthy than it was
            if replica:
                replica.failing.clear()
        except Problem as problem:
            self._failed(url, problem)
        except Exception:  # requests check too, and must not fail on what an engine answers
            log.exception("engine check failed")
            self._failed(url, unavailable("The engine could not be examined."))

    async def _connect(self, url: str) -> Replica:
        replica = self._by_url[url] = Replica(await self._open(url), healthy=False)
        self._replicas.append(replica)
        return replica

    async def _open(self, url: str) -> Engine:
        settings = self._settings
        key = settings.engine_api_key.get_secret_value() if settings.engine_api_key else None
        headers = {name: text.get_secret_value() for name, text in settings.engine_headers.items()}
        extras = Extras(headers, settings.engine_body, settings.engine_ca_file)
        return await connect(
            url,
            kind=settings.engine_kind,
            api_key=key,
            timeout=self._timeout,
            assumed=self._assumed,
            extras=extras,
            tasks=self._tasks,
            files=self._loaded.files,
        )

    def _failed(self, url: str, problem: Problem) -> None:
        replica = self._by_url.get(url)
        self._report(url, problem)
        if replica:
            replica.note_failed_check()
        elif problem.status == 400:
            self.mistake = problem

    def _report(self, subject: str | None, problem: Problem) -> None:
        """Once for each spell of trouble with a URL, or with None the models."""
        self.problem = problem
        if subject not in self._reported:
            self._reported.add(subject)
            log.warning("engine cannot be used", reason=problem.message)

    async def _take_listings(self) -> None:
        # Before any wait: a model is known only as long as some replica lists it.
        self._forget_unlisted()
        async with self._listing:
            wanted = self._wanted_cards()
            problem = None
            for name, card in wanted.items():
                if name in self.models and self._cards[name] == card:
                    continue
                try:
                    model = await describe(name, card, self._replicas, self._loaded)
                except Problem as error:
                    self.models.pop(name, None)
                    problem = error
                    continue
                self.models[name] = model
                self._cards[name] = card
                self.ever_served.add(name)
                log.info("model found", model=name, mode=model.mode, why=model.why)
            self._forget_unlisted()
        if problem and problem.status == 400 and not isinstance(problem, EngineError):
            self.mistake = problem
        if problem or not wanted:
            self._report(None, problem or self._absence())
        else:
            self.problem = None
            self._reported.discard(None)

    def _forget_unlisted(self) -> None:
        self.models = {
            name: model
            for name, model in self.models.items()
            if any(model.engine_model in replica.cards for replica in self._replicas)
        }

    def _wanted_cards(self) -> dict[str, ModelCard]:
        """By our names. A replica that is down counts with what it listed last."""
        kept = {card.id: card for card in self._cards.values()}
        listed: dict[str, ModelCard] = {}
        for replica in self._replicas:
            for card in replica.cards.values():
                # Replicas may differ in a detail, which is no reason to describe the model again.
                if card.id not in listed or card == kept.get(card.id):
                    listed[card.id] = card
        if not self.name:
            return listed
        own = self._own_card(listed)
        return {self.name: own} if own else {}

    def _own_card(self, listed: dict[str, ModelCard]) -> ModelCard | None:
        settings = self._settings
        assert isinstance(settings, ModelSettings)
        for replica in self._replicas:
            replica.stands_for = None
        found = listed_as(self._assumed[0], listed)
        if found:
            self._found_by_name = True
            return listed[found]
        # An engine's only model may go by any name, unless it is known to be another model.
        if settings.engine_model or self._found_by_name:
            return None
        replicas = [replica for replica in self._replicas if replica.cards]
        if not replicas or any(len(replica.cards) > 1 for replica in replicas):
            return None
        known = self._cards.get(self._assumed[0])
        card = listed[known.id if known and known.id in listed else next(iter(listed))]
        if any(listed_as(name, [card.id]) for name in settings.fallback):
            return None
        for replica in replicas:
            if replica.engine.kind == "llamacpp":  # it lists its file's path, and takes any name
                replica.stands_for = card.id
        return card

    def _absence(self) -> Problem:
        """The engines are up, and the model is down. It may yet be loaded."""
        listed = list(dict.fromkeys(name for replica in self._replicas for name in replica.cards))
        why = "The engine serves no model yet."
        if listed:
            why = (
                f"The engine of the model {self.name!r} does not serve {self._assumed[0]!r}. "
                f"Load it, or set engine_model to one of: {some_of(listed)}."
            )
        return unavailable(why)


def _has_listed(cards: list[ModelCard]) -> bool:
    return any(not card.assumed for card in cards)


def unavailable(message: str) -> EngineUnavailable:
    return EngineUnavailable(message, status=503, code="engine_unavailable", retry_after=1)


def some_of(names: list[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
