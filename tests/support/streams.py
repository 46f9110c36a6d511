"""Reading what an engine's adapter returns."""

import random
from contextlib import asynccontextmanager
from itertools import pairwise

from orchestrator.engine import CallFragment, Chunks
from orchestrator_adapters.completion_reader import CompletionReader


@asynccontextmanager
async def closing(engine):
    try:
        yield engine
    finally:
        await engine.close()


async def drain(stream):
    output = []
    while stream.ending is None:
        output += await stream.read()
    stream.close()
    return output, stream.ending


def said(output, channel):
    chunks = (part for part in output if isinstance(part, Chunks) and part.channel == channel)
    return "".join(text for part in chunks for text in part.texts)


def calls_of(output):
    calls = {}
    for part in output:
        if isinstance(part, CallFragment):
            name, arguments = calls.get(part.index, ("", ""))
            calls[part.index] = (name + part.name, arguments + part.arguments)
    return list(calls.values())


def cut_at_random(data, seed):
    cuts = sorted(random.Random(seed).sample(range(len(data)), min(len(data), 1 + seed % 40)))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)]) if start < end]


def transcribe(pieces, raw, top_logprobs=None):
    reader, output = CompletionReader(raw, top_logprobs), []
    for piece in pieces:
        output += reader.feed(piece)
        if reader.ending:
            break
    else:
        reader.end()
    return output, reader.ending
