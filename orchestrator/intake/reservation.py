"""Setting memory aside for a response before it runs: for its request, prompt, row and output."""

from __future__ import annotations

from functools import partial

from orchestrator.core.items import Item
from orchestrator.core.request import Request
from orchestrator.history.sessions import Past
from orchestrator.memory.budget import LARGE_BYTES, current_share
from orchestrator.memory.large_work import aside, aside_if_large
from orchestrator.memory.weights import expected_output, items_bytes, prompt_scratch, weigh

_RESPONSE_BYTES = 24 * 1024  # its task, its state and its connection to an engine
_SMALL_BODY_BYTES = 64 * 1024  # of a share: such a body's first count is close enough


def reserved_so_far() -> int:
    share = current_share.get()
    return share.size if share else 0


async def reserve_to_run(request: Request, past: Past, *, filled_in: int = 0) -> int:
    """Return how much the input will add to its session.

    `filled_in` is what was reserved for referenced items and images, which are now in the request.
    """
    share = current_share.get()
    if share is None:
        return items_bytes(request.input)
    fixed = _RESPONSE_BYTES + expected_output(request)
    if (
        not filled_in
        and 0 < share.body <= _SMALL_BODY_BYTES
        and past.size <= _SMALL_BODY_BYTES * 16
    ):
        share.grow(fixed + 2 * past.size)
        return items_bytes(request.input)
    work = partial(_needs, request, past.items)
    large = share.total > LARGE_BYTES
    needed, scratch, input_size = await aside(work) if large else work()
    more = fixed + needed - share.body - filled_in
    share.resize(share.size + min(more, 0))
    share.body = 0
    # A small prompt is written on the loop, so nothing else needs scratch meanwhile.
    share.grow(max(more, 0), scratch if scratch > LARGE_BYTES else 0)
    return input_size


async def expect_to_run(request: Request, count: int) -> None:
    """Raise unless there is room for so many responses to the request. Nothing is set aside."""
    share = current_share.get()
    if share is None:
        return
    needed, scratch, _ = await aside_if_large(partial(_needs, request, []))
    each = _RESPONSE_BYTES + expected_output(request) + needed
    share.expect(count * each - share.body + scratch)


def _needs(request: Request, past: list[Item]) -> tuple[int, int, int]:
    whole = weigh(request.input)
    input_size = whole.held
    options = weigh(*(getattr(request, name) for name in _OPTIONS))
    whole.add(options)
    row = whole.text + whole.images
    held = whole.held
    whole.add(weigh(past))
    # The prompt, and for a moment its copy in the engine's request. Large ones go in pieces.
    prompt = whole.text + min(whole.text + whole.images, LARGE_BYTES)
    echo = 2 * min(options.text, LARGE_BYTES) if request.stream else 0
    # A large row's driver makes copies of it.
    return held + row + prompt + echo, prompt_scratch(whole) + 2 * row, input_size


_OPTIONS = [name for name in Request.__struct_fields__ if name != "input"]
