"""One try at one generation: from a turn to its events."""

from __future__ import annotations

import anyio
from msgspec import to_builtins
from msgspec.structs import replace

from orchestrator import clock
from orchestrator.core import events as ev
from orchestrator.core.decide import Generate
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem, server_fault
from orchestrator.core.request import Request
from orchestrator.core.toolbox import Toolbox
from orchestrator.engine import ChatRequest, Ending, EngineBusy, EngineError, RawRequest, Sampling
from orchestrator.generation.chat_mode import ChatOutput
from orchestrator.generation.drafting import BYTES_PER_TOKEN, Draft, Drafter
from orchestrator.generation.job import GenerationJob
from orchestrator.generation.raw_mode import RawSteering
from orchestrator.generation.raw_output import RawOutput
from orchestrator.generation.recorder import Recorder, new_request_id, sampling_of
from orchestrator.models.model import Model, Replica
from orchestrator.prompting import RebuiltPrompt, rebuild_prompt
from orchestrator.prompting.prompt import definitions

__all__ = ["RebuiltPrompt", "count_tokens", "generate", "rebuild_prompt"]

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.1, 2.0
_TOKENS_PER_IMAGE = 1000


async def generate(model: Model, turn: GenerationJob) -> None:
    """Append a generation's events. Once started it is always finished, even if cancelled."""
    step, request = turn.step, turn.request
    replica = model.replica_for(turn.session)
    if step.attempt and (len(model.engines) == 1 or replica.busy or not replica.healthy):
        await anyio.sleep(
            min(_FIRST_BACKOFF_SECONDS * 4 ** (step.attempt - 1), _LONGEST_BACKOFF_SECONDS)
        )
        replica = model.replica_for(turn.session)
    drafter = Drafter(model, replica.engine, request, turn.toolbox, turn.choice, clock.now())
    draft = await drafter.draft(turn.history, step)
    template = None
    if draft.prompt and model.template:
        template = await turn.keep_template(model.template.source)
    # Stop sequences are meant for the answer, and would cut a summary short unnoticed.
    sampling = sampling_of(replace(request, stop=[]) if step.summarising else request)
    schema = None if step.summarising else request.answer_schema
    recorder = Recorder(turn, replica.engine, _estimate(draft))
    format = model.format if draft.raw else None

    def start(limit: int | None, thinking: bool = False) -> None:
        ends = model.end_tokens if format else ()
        content = ev.Prompting(draft.hash, to_builtins(sampling), to_builtins(draft.options), ends)
        turn.append(
            ev.GenerationStarted(
                at=drafter.at,
                engine=replica.engine.url,
                mode="raw" if format else "chat",
                format=format.name if format else None,
                template=template,
                thinking=thinking,
                max_tokens=limit,
                summarising=step.summarising,
                dropped=draft.dropped,
                content=content,
            )
        )

    output: RawOutput | ChatOutput
    if format:
        try:
            prompt, tail, limit = await drafter.raw_prompt(draft, step.max_tokens)
        except EngineError as error:
            start(step.max_tokens)
            return recorder.finished(_failed(error, model, replica), ())
        thinking = format.opens_thinking(tail)
        constrains_calls = replica.engine.capabilities.constrains_calls
        first = RawRequest(
            model=model.engine_model,
            request_id=new_request_id(),
            max_tokens=limit,
            sampling=sampling,
            cache_salt=turn.cache_salt,
            prompt=prompt,
            markers=format.markers,
            tools=definitions(turn.choice.allowed) if constrains_calls else [],
        )
        output = RawOutput(drafter, recorder, first, format, thinking)
        start(limit, thinking)
        work = RawSteering(drafter, output, format, schema).run(tail)
    else:
        chat_limit = await drafter.chat_limit(draft, step.max_tokens)
        output = ChatOutput(recorder, turn.toolbox)
        start(chat_limit)
        work = output.run(_chat_request(drafter, draft, sampling, chat_limit, turn), schema)

    ending = None
    try:
        await work
        ending = output.ending
        if ending and ending.error:
            _failed(ending.error, model, replica)
    except EngineError as error:
        ending = _failed(error, model, replica)
    except Exception:
        ending = Ending("error", error=server_fault())
        raise
    finally:
        output.close(ending)


async def count_tokens(
    model: Model, request: Request, history: list[Item], toolbox: Toolbox
) -> int:
    """The tokens of the next prompt: exact if a tokenizer or the engine can tell."""
    choice = toolbox.choice(request, first=True)
    drafter = Drafter(model, model.replica_for("").engine, request, toolbox, choice, clock.now())
    draft = await drafter.draft(history, Generate(None))
    return await drafter.count(draft) or _estimate(draft)


def _estimate(draft: Draft) -> int:
    if draft.raw:
        return draft.size // BYTES_PER_TOKEN + 1
    images = [
        len(part["image_url"]["url"])
        for message in draft.conversation.messages
        if isinstance(content := message["content"], list)
        for part in content
        if "image_url" in part
    ]
    return (draft.size - sum(images)) // BYTES_PER_TOKEN + 1 + len(images) * _TOKENS_PER_IMAGE


def _chat_request(
    drafter: Drafter, draft: Draft, sampling: Sampling, limit: int | None, turn: GenerationJob
) -> ChatRequest:
    request, tools = drafter.request, draft.conversation.tools
    named = drafter.engine.capabilities.named_tool_choice
    return ChatRequest(
        model=drafter.model.engine_model,
        request_id=new_request_id(),
        max_tokens=limit,
        sampling=sampling,
        cache_salt=turn.cache_salt,
        messages=draft.conversation.messages,
        tools=tools,
        tool_choice=drafter.choice.mode if tools else "auto",
        forced_tool=drafter.forced_tool if named else None,
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
        thinking_budget=request.reasoning.budget_tokens,
        template_kwargs=draft.options.variables,
    )


def _failed(error: Problem, model: Model, replica: Replica) -> Ending:
    """Mark the replica, so that a retry goes elsewhere."""
    if isinstance(error, EngineBusy):
        replica.note_busy()
    elif error.transient and len(model.engines) > 1:
        replica.healthy = False  # until it passes a health check
    return Ending("error", error=error)
