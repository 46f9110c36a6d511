"""Reading what an engine's adapter returns."""

from contextlib import asynccontextmanager

from orchestrator.engine import CallFragment, Chunks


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
