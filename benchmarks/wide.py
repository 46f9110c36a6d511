"""Every interface, at a usual size and at ten times that: does anything outgrow its input?

    python -m benchmarks.wide [--mode raw|chat] [WORD...]     only the cases that hold a WORD

CPU is that of the server and Postgres, divided by the size. "Stall" is the longest that another
client waited for /health/live meanwhile. Every reply is checked.
"""

import argparse
import asyncio
import json
import resource
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp
import psutil
import uvloop

from orchestrator.testing import ScriptedEngine
from tests.support.mcp_server import ToolServer
from tests.support.postgres import Cluster, free_port, fresh_database

GATEWAYS = Path(__file__).parent / "gateways"
ORCHESTRATOR = [sys.executable, "-m", "orchestrator.cli"]
PROSE = "The harbour opens at six, and «the ferry» leaves when the tide allows. "


@contextmanager
def process(command, port):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
        try:
            while True:
                assert child.poll() is None, f"{command} did not start"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.01)
            yield child
        finally:
            child.terminate()


def cpu_seconds(pids):
    trees = [p for pid in pids for p in (psutil.Process(pid), *psutil.Process(pid).children())]
    return sum(time.clock_gettime(~each.pid << 3 | 2) for each in trees)


class Site:
    """A running server, and a client of it."""

    def __init__(self, http, url, pids):
        self.http, self.url, self.pids = http, url, pids
        self.stored = {}

    async def post(self, path, **body):
        async with self.http.post(f"{self.url}/v1/{path}", json={"model": "bench"} | body) as reply:
            data = await reply.read()
        assert reply.status == 200 and b"WRONG" not in data, data[:300]
        return data

    async def respond(self, **body):
        response = json.loads(await self.post("responses", **body))
        assert response["status"] == "completed", response
        return response


def asking(tokens, more=""):
    return f"[[bench tokens={tokens} seed={tokens} {more}]]"


async def responses(site, size, **fields):
    data = await site.post("responses", input=asking(size), stream=True, **fields)
    assert data.count(b"event: response.output_text.delta") == size


async def unstored(site, size):
    await responses(site, size, store=False)


async def background(site, size):
    await responses(site, size, background=True)


async def chat(site, size):
    messages = [{"role": "user", "content": asking(size)}]
    data = await site.post("chat/completions", messages=messages, stream=True)
    assert data.count(b'"content":') >= size and data.endswith(b"[DONE]\n\n")


async def messages(site, size):
    said = [{"role": "user", "content": asking(size)}]
    data = await site.post("messages", messages=said, max_tokens=size + 1, stream=True)
    assert data.count(b'"text_delta"') == size


async def websocket(site, size):
    async with site.http.ws_connect(f"{site.url}/v1/responses") as connection:
        await connection.send_json({"type": "response.create", "input": asking(size)})
        frames = 0
        while '"response.completed"' not in await connection.receive_str():
            frames += 1
    assert frames > size


async def resumed(site, size):
    if size not in site.stored:  # made by the warm-up
        site.stored[size] = (await site.respond(input=asking(size)))["id"]
    url = f"{site.url}/v1/responses/{site.stored[size]}?stream=true&starting_after=2"
    async with site.http.get(url) as reply:
        assert (await reply.read()).count(b"event: response.output_text.delta") == size


async def codex(site, size):
    """40 KB of instructions and tools, and `size` turns of history, all sent again."""
    fields = {f"field_{n}": {"type": "string", "description": PROSE} for n in range(4)}
    schema = {"type": "object", "properties": fields}
    tools = [
        {"type": "function", "name": f"tool_{n}", "description": PROSE * 2, "parameters": schema}
        for n in range(30)
    ]
    items = [{"role": "developer", "content": [{"type": "input_text", "text": PROSE * 290}]}]
    for n in range(size):
        thought = [{"type": "reasoning_text", "text": PROSE * 2}]
        arguments = json.dumps({"field_1": f"ls {n}"})
        items += [
            {"role": "user", "content": [{"type": "input_text", "text": PROSE}]},
            {"type": "reasoning", "summary": [], "content": thought},
            {"type": "function_call", "call_id": f"c{n}", "name": "tool_1", "arguments": arguments},
            {"type": "function_call_output", "call_id": f"c{n}", "output": PROSE * 8},
        ]
    items.append({"role": "user", "content": asking(20)})
    await site.respond(input=items, tools=tools, store=False)


async def chain(site, size):
    link = {}
    for turn in range(1, size + 1):
        response = await site.respond(input=PROSE * 4 + asking(20, f"turn={turn}"), **link)
        link = {"previous_response_id": response["id"]}


async def conversation(site, size):
    made = json.loads(await site.post("conversations"))["id"]
    for turn in range(1, size + 1):
        await site.respond(input=PROSE * 4 + asking(20, f"turn={turn}"), conversation=made)


async def open_streams(site, size):
    async def one(index):
        await asyncio.sleep(index / size * 2)
        data = await site.post("responses", input=asking(100, "rate=10"), stream=True)
        assert data.count(b"event: response.output_text.delta") == 100

    await asyncio.gather(*map(one, range(size)))


def tool_result(engine, tools):
    async def case(site, size):
        engine.reset()
        engine.calls("big", size=size * 1000)
        engine.says("Read.")
        response = await site.respond(model="scripted", input="Go", tools=[tools.spec])
        assert len(response["output"][1]["output"]) == size * 1000

    return case


async def measure(site, case, size, repeats):
    """CPU seconds for each unit of size, and the longest stall in seconds."""
    stalls = [0]

    async def probe():
        while True:
            await asyncio.sleep(0.02)
            sent = time.monotonic()
            async with site.http.get(f"{site.url}/health/live") as reply:
                await reply.read()
            stalls.append(time.monotonic() - sent)

    if repeats > 1:
        await case(site, size)
    before, probing = cpu_seconds(site.pids), asyncio.create_task(probe())
    for _ in range(repeats):
        await case(site, size)
    probing.cancel()
    return (cpu_seconds(site.pids) - before) / repeats / size, max(stalls)


async def sdk_costs(flags, folder):
    from orchestrator import Agent

    settings = {flag[2:].replace("-", "_"): value for flag, value in flags.items()}
    async with Agent(database=f"sqlite:///{folder}/sdk.db", **settings) as agent:
        costs = []
        for size in (1000, 1000, 10_000):
            before = time.process_time()
            for _ in range(10):
                assert len([event async for event in agent.stream(asking(size))]) > 1
            costs.append((time.process_time() - before) / 10 / size)
    return costs[1:]


def command_times(flags, database, response_id):
    engine = f"--engine {flags['--engine']}"
    lines = ["--help", f"run Hi {engine}", f"doctor {engine}", "sessions", "keys list"]
    lines += [f"{name} {response_id}" for name in ("show", "replay", "verify", "export")]
    for line in [*lines, "db upgrade"]:
        times = []
        for _ in range(3):
            began, where = time.monotonic(), [] if line == "--help" else ["--database", database]
            subprocess.run(
                [*ORCHESTRATOR, *shlex.split(line), *where], check=True, capture_output=True
            )
            times.append(time.monotonic() - began)
        name = " ".join(word for word in line.split()[:2] if word.isalpha() or word == "--help")
        print(f"| `{name.removesuffix(' Hi')}` | {statistics.median(times):.2f} |", flush=True)


async def main(options, stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    cluster, engine_port = stack.enter_context(Cluster()), free_port()
    postmaster = int(Path(cluster.folder, "postmaster.pid").read_text().split()[0])
    fake = [sys.executable, GATEWAYS / "engine.py", f"--port={engine_port}"]
    stack.enter_context(process(fake, engine_port))
    flags = {"--engine": f"http://127.0.0.1:{engine_port}", "--mode": options.mode}
    if options.mode == "raw":
        flags["--chat-template"] = str(GATEWAYS / "chatml.jinja")
    scripted = stack.enter_context(ScriptedEngine(context_length=10**7))
    tools = stack.enter_context(ToolServer())
    postgres = stack.enter_context(fresh_database(cluster.url))

    @contextmanager
    def served(http, database, **other):
        port, given = free_port(), flags | other | {"--database": database}
        command = [*ORCHESTRATOR, "serve", f"--port={port}", *map("=".join, given.items())]
        with process(command, port) as server:
            yield Site(http, f"http://127.0.0.1:{port}", [server.pid, postmaster])

    def wanted(name):
        return not options.words or any(word.lower() in name.lower() for word in options.words)

    cases = [  # name, unit, case, usual size, repeats, how the server differs
        ("Responses stream", "token", responses, 1000, 20, {}),
        ("Chat Completions stream", "token", chat, 1000, 20, {}),
        ("Messages stream", "token", messages, 1000, 20, {}),
        ("WebSocket", "token", websocket, 1000, 10, {}),
        ("`store: false`", "token", unstored, 1000, 20, {}),
        ("Background stream", "token", background, 1000, 20, {}),
        ("Resumed stream", "token", resumed, 1000, 20, {}),
        ("SQLite", "token", responses, 1000, 20, {"database": f"sqlite:///{folder}/log.db"}),
        ("Codex-sized request, resent history", "turn", codex, 200, 10, {}),
        ("MCP result", "KB", tool_result(scripted, tools), 100, 10, {"--engine": scripted.url}),
        ("Chain, built turn by turn", "turn", chain, 100, 1, {}),
        ("Conversation, built turn by turn", "turn", conversation, 100, 1, {}),
        ("Open streams of 100 tokens, 10 a second", "stream", open_streams, 200, 1, {}),
    ]
    print("| Case | Sizes | CPU µs, usual | CPU µs, tenfold | Stall ms | Memory MB |")
    print("|---|---|---|---|---|---|")
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        for name, unit, case, size, repeats, other in cases:
            if wanted(name):
                with served(http, **{"database": postgres} | other) as site:
                    await case(site, 3)
                    usual, _ = await measure(site, case, size, repeats)
                    large, stall = await measure(site, case, size * 10, repeats)
                    memory = psutil.Process(site.pids[0]).memory_info().rss / 1e6
                figures = f"{usual * 1e6:,.1f} | {large * 1e6:,.1f} | {stall * 1e3:.0f}"
                print(
                    f"| {name} | {size:,} and {size * 10:,} {unit}s | {figures} | {memory:.0f} |",
                    flush=True,
                )
        if wanted("SDK"):
            usual, large = (f"{cost * 1e6:.1f}" for cost in await sdk_costs(flags, folder))
            print(f"| SDK stream, SQLite | 1,000 and 10,000 tokens | {usual} | {large} | | |")
        if wanted("Commands"):
            print("\n| Command | Seconds |\n|---|---|")
            began = time.monotonic()
            with served(http, postgres) as site:
                print(f"| `serve`, until it listens | {time.monotonic() - began:.2f} |")
                response = await site.respond(input=asking(1000))
            command_times(flags, postgres, response["id"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["raw", "chat"], default="raw")
    parser.add_argument("words", nargs="*")
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as stack:
        uvloop.run(main(parser.parse_args(), stack))
