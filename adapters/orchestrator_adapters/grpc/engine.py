"""The engine's contract, on a server that takes and gives only token ids."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import anyio
from msgspec.structs import replace

from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.threads import in_thread
from orchestrator.concurrency.waiting import CLEAN_UP_SECONDS
from orchestrator.core.problems import Problem
from orchestrator.engine import (
    Capabilities,
    ChatRequest,
    EngineBusy,
    EngineError,
    EngineUnavailable,
    ModelCard,
    PackedPrompt,
    RawPrompt,
    RawRequest,
    Stream,
)
from orchestrator.memory.large_work import aside
from orchestrator.prompting.files import HUB_ID, ModelFiles, Tokenizer, read_model_files
from orchestrator_adapters import failures
from orchestrator_adapters.grpc.bundle import NoFiles, fetch_files
from orchestrator_adapters.grpc.channel import GrpcChannel
from orchestrator_adapters.grpc.detokenizer import Detokenizer
from orchestrator_adapters.grpc.reader import IdReader
from orchestrator_adapters.grpc.services import SERVICES, Service
from orchestrator_adapters.grpc.stream import GrpcStream
from orchestrator_adapters.remote import GRAMMARS

_SHORT_PROMPT = 16 * 1024  # characters, which take less time to tokenize than a thread to wake
_RELOAD_SECONDS = 20
_RAW_ONLY = "gRPC carries only token ids: no chat mode, images or audio. Use the engine's HTTP."


async def connect_grpc(
    channel: GrpcChannel, kind: str | None, tasks: Tasks, given: ModelFiles | None
) -> GrpcEngine:
    """`given` are the operator's files, whose tokenizer is used instead of the server's."""
    try:
        service, card = await _detect(channel, kind)
        if not (given and given.tokenizer):
            given = None
        files = given or await _files_of(channel, service, card)
    except BaseException as error:
        with anyio.move_on_after(CLEAN_UP_SECONDS, shield=True):
            # An engine that is down has no call open, and requests are waiting for this check.
            await channel.close(calls_ended=isinstance(error, EngineUnavailable))
        raise
    return GrpcEngine(channel, service, tasks, card, files, fixed=given is not None)


async def _detect(channel: GrpcChannel, kind: str | None) -> tuple[Service, ModelCard]:
    types = [each for each in SERVICES if kind in (None, each.kind)]
    if not types:
        kinds = ", ".join(each.kind for each in SERVICES)
        raise EngineError(f"The engine kind {kind!r} has no gRPC. Choose from {kinds}.")
    for service_type in types:
        service = service_type(channel)
        card = await service.card()
        if card:
            return service, card
    raise failures.broken(
        f"{channel.url} does not have the gRPC service of {' or '.join(t.kind for t in types)}. "
        "Start vLLM or TensorRT-LLM with --grpc, or SGLang with --smg-grpc-mode."
    )


async def _files_of(channel: GrpcChannel, service: Service, card: ModelCard) -> ModelFiles:
    """The server's or, failing that, those of the model that it names."""
    try:
        return await fetch_files(channel, service.stub)
    except NoFiles as error:
        why = failures.redact(str(error), channel.secrets)
    source = card.source
    if source and (await anyio.Path(source).is_dir() or HUB_ID.fullmatch(source)):
        with suppress(Problem):
            files = await in_thread(read_model_files, source, abandon_on_cancel=True)
            if files.tokenizer:
                await in_thread(files.tokenizer.encode, ["a"], abandon_on_cancel=True)
                return files
    raise failures.broken(
        f"Cannot get a tokenizer from the engine at {channel.url}: {why}. "
        "Pass --tokenizer, with a folder or hub id that has a tokenizer.json."
    )


class GrpcEngine:
    def __init__(
        self,
        channel: GrpcChannel,
        service: Service,
        tasks: Tasks,
        card: ModelCard,
        files: ModelFiles,
        *,
        fixed: bool,
    ) -> None:
        """`fixed` files are the operator's. Others are fetched again if the model may be new."""
        self.kind = service.kind
        self.url = channel.url
        fields = GRAMMARS | service.passed
        # With the same for chat, the field that a refusal names is the one that raw mode lacks.
        self.capabilities = Capabilities(
            chat=False,
            text_prompts=False,
            tokenizes=True,
            structural_tags=True,
            raw_fields=fields,
            chat_fields=fields,
        )
        self._channel = channel
        self._service = service
        self._tasks = tasks
        self._files = files
        self._fixed = fixed
        self._card = card
        self._was_down = False

    async def models(self) -> list[ModelCard]:
        try:
            card = await self._service.card()
        except EngineError:
            self._was_down = True
            raise
        if card is None:
            raise failures.unavailable(f"The engine at {self.url} is no longer {self.kind}.")
        if (self._was_down or card != self._card) and not self._fixed:
            # This may take longer than a health check waits, and would then never be finished.
            with anyio.fail_after(_RELOAD_SECONDS, shield=True):
                self._files = await _files_of(self._channel, self._service, card)
        self._card = card
        self._was_down = False
        return [replace(card, files=self._files)]

    async def healthy(self) -> bool:
        try:
            return await self._service.healthy()
        except EngineBusy:
            return True
        except EngineError:
            self._was_down = True
            return False

    async def generate(self, request: RawRequest | ChatRequest) -> Stream:
        if not isinstance(request, RawRequest):
            raise EngineError(_RAW_ONLY, code="unsupported_parameter")
        channel = self._channel
        service = self._service
        prompt = await self._as_ids(request.prompt)
        detokenizer = Detokenizer(self._tokenizer.vocabulary)
        reader = IdReader(service, detokenizer, request.sampling, len(prompt), channel.secrets)
        call = service.stub.Generate(service.request(request, prompt), metadata=channel.metadata)
        del prompt
        stream = GrpcStream(call, channel, reader)
        try:
            self._tasks.start_reusing("receive from an engine", stream.receive)
            await stream.accepted()
        except BaseException:
            stream.close()
            raise
        return stream

    async def render(self, request: ChatRequest) -> str | list[int]:
        raise EngineError(_RAW_ONLY, code="unsupported_parameter")

    async def tokenize(self, model: str, text: str, *, special: bool = True) -> list[int]:
        return await self._as_ids(text)

    async def start_tokens(self, model: str) -> list[int]:
        return []

    async def detokenize(self, model: str, tokens: list[int]) -> str:
        return self._tokenizer.vocabulary.decode(tokens)

    async def chat_template(self) -> tuple[str, dict[str, str]] | None:
        return None  # it is among the card's files

    async def close(self) -> None:
        await self._channel.close()

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._files.tokenizer is not None
        return self._files.tokenizer

    async def _as_ids(self, prompt: RawPrompt) -> list[int]:
        if isinstance(prompt, PackedPrompt):
            context = self._card.context_length
            if context and not prompt.is_text and prompt.length > context:
                # Refused here, because as a list its ids would take ten times the memory.
                said = f"The prompt has {prompt.length} tokens, the context {context}."
                raise failures.overflow(said)
            is_short = prompt.length <= _SHORT_PROMPT
            prompt = prompt.unpacked() if is_short else await aside(prompt.unpacked)
        if not isinstance(prompt, str):
            return prompt
        encode = partial(self._tokenizer.encode, [prompt])
        return encode() if len(prompt) <= _SHORT_PROMPT else await aside(encode)
