"""How long one large request holds up another tenant's stream.

    python -m benchmarks.stalls [--sqlite] [--python PATH] [WORD...]

The stream gets a token every 5 ms. A figure is the longest gap between two of them while the large
request is served, and the least of three tries, since a busy machine only adds. `--python` runs the
server from another installation, to compare.
"""

import argparse
import asyncio
import base64
import json
import multiprocessing
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from orchestrator.testing import CHATML
from tests.support.postgres import Cluster, fresh_database
from tests.support.processes import ServerProcess
from tests.support.sink_engine import SinkEngine, writing

EMOJI = "\N{GRINNING FACE}"
PROSE = 'The harbour opens at six, and "the ferry" leaves when the tide allows.\n'


def prose(size):
    return PROSE * (size // (len(PROSE) + 3))


def said(text):
    return [{"role": "user", "content": text}]


def image(size):
    data = base64.b64encode(random.Random(0).randbytes(size // 4 * 3)).decode()
    return said([{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}])


CASES = {
    "nothing": lambda size: ("responses", {"input": "Hi"}),
    "text": lambda size: ("responses", {"input": prose(size)}),
    "text with an emoji": lambda size: ("responses", {"input": prose(size) + EMOJI}),
    "20,000 items": lambda size: ("responses", {"input": said(prose(size // 21_000)) * 20_000}),
    "an image": lambda size: ("responses", {"input": image(size)}),
    "instructions, streamed": lambda size: (
        "responses",
        {"input": "Hi", "instructions": prose(size), "stream": True},
    ),
    "Chat Completions": lambda size: ("chat/completions", {"messages": said(prose(size))}),
    "Messages": lambda size: ("messages", {"messages": said(prose(size)), "max_tokens": 9}),
    "counting tokens": lambda size: ("responses/input_tokens", {"input": prose(size)}),
}


def run_engine(urls):
    with SinkEngine() as engine:
        urls.put(engine.url)
        time.sleep(3600)


async def pieces(body):
    for start in range(0, len(body), 256 * 1024):
        yield body[start : start + 256 * 1024]


async def longest_gap(http, path, body):
    async def send():
        async with http.post(f"/v1/{path}", data=pieces(body)) as reply:
            async for _ in reply.content.iter_any():
                pass
            assert reply.status == 200, reply.status
        await asyncio.sleep(0.1)

    asking = {"input": writing(100_000, slowly=True), "stream": True}
    async with http.post("/v1/responses", json=asking) as stream:
        await stream.content.readany()
        sending = asyncio.create_task(send())
        longest = 0
        while not sending.done():
            before = time.monotonic()
            await stream.content.readany()
            longest = max(longest, time.monotonic() - before)
        await sending
    return longest


async def measure(url, words):
    print("| Request | 8 MB, ms | 30 MB, ms |\n|---|---|---|")
    async with aiohttp.ClientSession(url) as http:
        for name, case in CASES.items():
            if words and not any(word in name for word in words):
                continue
            figures = []
            for size in (8_000_000, 30_000_000):
                path, fields = case(size)
                body = json.dumps(fields, ensure_ascii=False).encode()
                figures.append(min([await longest_gap(http, path, body) for _ in range(3)]))
            print(f"| {name} | {figures[0] * 1e3:.0f} | {figures[1] * 1e3:.0f} |", flush=True)


def main(options, stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    urls = multiprocessing.Queue()
    multiprocessing.Process(target=run_engine, args=[urls], daemon=True).start()
    database = f"sqlite:///{folder}/log.db"
    if not options.sqlite:
        database = stack.enter_context(fresh_database(stack.enter_context(Cluster()).url))
    server = ServerProcess(
        folder / "log", engine=urls.get(), chat_template=CHATML, database=database
    )
    server.command[:1] = [options.python, "-P"]
    asyncio.run(measure(stack.enter_context(server).ready().url, options.words))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sqlite", action="store_true")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("words", nargs="*")
    with ExitStack() as stack:
        main(parser.parse_args(), stack)
