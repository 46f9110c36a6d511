"""Bytes at rest for each streamed token, with all that its response costs besides."""

import asyncio
from dataclasses import dataclass

from benchmarks.storage.clients import Application, Chain
from benchmarks.storage.deployment import deploy
from benchmarks.storage.engine import Answer
from benchmarks.storage.growth import baseline, growth_since
from benchmarks.storage.text import Text

QUESTION_BYTES = 80
_DELTAS = "SELECT count(*) FROM events WHERE log_id = $1 AND type = 'deltas'"


@dataclass
class Load:
    streams: int
    rate: float  # tokens a second in each stream; 0 is unpaced
    tokens: int  # in all: enough that whole pages of 8 KB blur the figure little


LOADS = {
    "light": Load(streams=16, rate=50, tokens=96_000),  # nearly a row for each token
    "paced": Load(streams=200, rate=50, tokens=400_000),
    "unpaced": Load(streams=8, rate=0, tokens=400_000),
}


async def measure(load, length, setup):
    text = Text()
    rounds = max(1, round(load.tokens * setup.scale / load.streams / length))
    async with deploy(setup) as deployment:

        async def stream(number, replies):
            await asyncio.sleep(number / load.streams)  # or all would begin and end together
            for _ in range(replies):
                dialogue = Chain(deployment, Application())
                question = text.of_size(QUESTION_BYTES)
                await dialogue.ask(question, Answer(text.tokens(length), load.rate))
            return dialogue.response_id

        async def run(replies):
            return await asyncio.gather(*(stream(n, replies) for n in range(load.streams)))

        await run(1)
        before = await baseline(deployment.postgres)
        last = (await run(rounds))[:8]
        tokens = rounds * load.streams * length
        figure = await growth_since(before, deployment.postgres, "bytes a token", tokens, 12, 6)
        deltas = sum([await deployment.postgres.fetchval(_DELTAS, each) for each in last])
    figure.notes = f"{tokens:,} tokens, {len(last) * length / deltas:.3g} to an event"
    return [figure]
