"""The engine's contract, on a model that runs in one worker thread."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from threadpoolctl import threadpool_limits

from orchestrator.concurrency.threads import in_thread
from orchestrator.diagnostics import get_logger
from orchestrator.engine import (
    CallFragment,
    Capabilities,
    ChatRequest,
    Chunks,
    Ending,
    EngineError,
    ModelCard,
    RawRequest,
    Stream,
)
from orchestrator_adapters import failures
from orchestrator_adapters.local.checkpoint import locate
from orchestrator_adapters.local.model import AcceptedRequest, LoadedModel

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
_RAW_ONLY = "The local engine takes only raw prompts, and no images. Use --mode raw."

log = get_logger(__name__)


class LocalEngine:
    kind = "local"
    capabilities = Capabilities(
        tokenizes=True,
        constrains_calls=True,
        tidy_schemas=True,
        salts=("raw",),
        raw_fields=frozenset(("regex", "choice")),
    )

    def __init__(self, model: LoadedModel, name: str, source: str) -> None:
        self.url = f"local:{source}"
        self._model = model
        self._card = ModelCard(name, model.config.max_position_embeddings, source, images=False)
        self._worker = ThreadPoolExecutor(1, "local-engine")  # one generation at a time
        self._streams: set[LocalStream] = set()

    @classmethod
    async def load(cls, source: str = "") -> LocalEngine:
        source = source or DEFAULT_MODEL
        try:
            return await in_thread(cls._load, source, abandon_on_cancel=True)
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            reason = str(error).strip().partition("\n")[0]
            raise failures.broken(
                f"Cannot load {source!r} as a model's folder or hub id: {reason}"
            ) from error

    @classmethod
    def _load(cls, source: str) -> LocalEngine:
        folder = locate(source)
        if Path(source).expanduser().is_dir():
            return cls(LoadedModel(folder), folder.name, str(folder))
        return cls(LoadedModel(folder), source, source)

    async def models(self) -> list[ModelCard]:
        return [self._card]

    async def healthy(self) -> bool:
        return True

    async def generate(self, request: RawRequest | ChatRequest) -> Stream:
        if not isinstance(request, RawRequest):
            raise EngineError(_RAW_ONLY)
        accepted = await in_thread(self._model.accept, request)
        stream = LocalStream()
        self._streams.add(stream)
        done = asyncio.wrap_future(self._worker.submit(stream.produce, self._model, accepted))
        done.add_done_callback(lambda _: self._streams.discard(stream))
        return stream

    async def render(self, request: ChatRequest) -> str | list[int]:
        raise EngineError(_RAW_ONLY)

    async def tokenize(self, model: str, text: str, *, special: bool = True) -> list[int]:
        return await in_thread(self._model.encode, text, special)

    async def start_tokens(self, model: str) -> list[int]:
        return []

    async def detokenize(self, model: str, tokens: list[int]) -> str:
        return self._model.tokenizer.decode(tokens)

    async def chat_template(self) -> tuple[str, dict[str, str]] | None:
        return None  # it is with the card's source

    async def close(self) -> None:
        for stream in self._streams:
            stream.close()
        await in_thread(self._worker.shutdown)


class LocalStream:
    def __init__(self) -> None:
        self.ending: Ending | None = None
        self._loop = asyncio.get_running_loop()
        self._arrived: asyncio.Queue[Chunks | Ending] = asyncio.Queue()
        self._aborted = threading.Event()

    def produce(self, model: LoadedModel, accepted: AcceptedRequest) -> None:
        """Runs in the worker thread."""
        try:
            # BLAS threads spin while they wait for each other, which crawls on a busy machine.
            with threadpool_limits(1, "blas"):
                ending = model.run(accepted, self._send, self._aborted)
        except EngineError as error:
            ending = Ending("error", error=error)
        except Exception as error:  # a reader must not be left waiting, whatever went wrong
            log.exception("local_generation_failed")
            ending = Ending("error", error=failures.broken(f"The local engine failed: {error!r}"))
        self._send(ending or Ending("error", error=failures.broken("The generation was aborted.")))

    def _send(self, part: Chunks | Ending) -> None:
        self._loop.call_soon_threadsafe(self._arrived.put_nowait, part)

    async def read(self) -> list[Chunks | CallFragment]:
        output: list[Chunks | CallFragment] = []
        while self.ending is None and not (output and self._arrived.empty()):
            part = await self._arrived.get()
            if isinstance(part, Ending):
                self.ending = part
            else:
                output.append(part)
        return output

    def pause(self) -> None:
        """There is no socket to leave unread."""

    def poll(self) -> None:
        pass

    def close(self) -> None:
        self._aborted.set()
