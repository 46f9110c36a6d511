"""Ten minutes of mixed traffic, cancels and faults against a real server process on Postgres.

    python -m benchmarks.soak [--minutes 10] [--rate 10]

It lets the server come to rest after each fifth of the run and measures it. The first fifth is
warm-up. It exits with 1 if a reply was wrong, or if anything grew from then on.
"""

import argparse
import asyncio
import json
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import psutil

from orchestrator.testing import CHATML, Reply, ScriptedEngine, tool_call
from orchestrator.testing.engine.model import prompt_of
from tests.support.mcp_server import ToolServer
from tests.support.postgres import fresh_database, postgres_server
from tests.support.processes import ServerProcess

KEY = "a-key-for-the-soak"
PARTS = 5
CREDENTIALS = 3  # each has an MCP connection, which stays open for minutes
REST_SECONDS = 60  # at most, for idle connections to expire
MCP_RESTART_SECONDS = 13
MEMORY_GROWTH = 1.05
# The server as it is, but that a signal makes it count its tasks and objects.
PROGRAM = """
import asyncio, collections, gc, json, signal
from orchestrator.cli import main
def census(*_):
    gc.collect()
    objects = collections.Counter(type(each).__name__ for each in gc.get_objects())
    print(json.dumps({"tasks": len(asyncio.all_tasks()), "objects": objects}), flush=True)
signal.signal(signal.SIGUSR1, census)
main()
"""
SCRIPTS = {
    "#slow": Reply("word " * 100, delay=0.02),
    "#refuse": Reply("Overloaded.", status=500),
    "#drop": Reply("Half an ans", finish=None),
    "#cut": Reply(tool_call("pay", amount=1)[:30], finish="length"),
    "#add": Reply(tool_call("add", a=1, b=2) + tool_call("big", size=50_000)),
    "#fail": Reply(tool_call("fail")),
    "#hang": Reply(tool_call("wait")),
}


def model(body):
    prompt = prompt_of(body)
    script = next((reply for word, reply in SCRIPTS.items() if word in prompt), None)
    return script if script and "<tool_response>" not in prompt else Reply("An answer. " * 10)


class Client:
    """Each public method is one thing that a user does, and checks what came of it."""

    def __init__(self, http, shop):
        self._http, self._shop = http, shop

    async def _send(self, method, path, body=None, expect=(200,), **headers):
        async with self._http.request(method, path, json=body, headers=headers) as reply:
            text = await reply.text()
            assert reply.status in expect, f"{reply.status} {text[:200]}"
            return json.loads(text) if text.startswith("{") else text

    async def _create(self, text, expect=(200,), **body):
        body["input"] = f"{text} {random.random()} " * 20
        return await self._send("POST", "/v1/responses", body, expect)

    async def _with_tools(self, text, **body):
        shop = self._shop | {"authorization": f"token-{random.randrange(CREDENTIALS)}"}
        return await self._create(text, (200, 424), tools=[shop], **body)  # 424: it is restarting

    async def session(self):
        last = None
        for _ in range(3):
            last = (await self._create("Hi", previous_response_id=last))["id"]
        await self._send("GET", f"/v1/audit/sessions/{last}")

    async def stream(self):
        assert "response.completed" in await self._create("Hi", stream=True, store=False)

    async def other_apis(self):
        body = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}
        path = random.choice(["/v1/messages", "/v1/chat/completions"])
        assert "answer" in str(await self._send("POST", path, body | {"max_tokens": 99}))

    async def leave_a_stream(self):
        body = {"input": "#slow", "stream": True}
        async with self._http.post("/v1/responses", json=body) as reply:
            await reply.content.readany()
            reply.close()

    async def follow_and_cancel(self):
        path = "/v1/responses/" + (await self._create("#slow", background=True))["id"]
        async with self._http.get(f"{path}?stream=true") as following:
            ended = await self._send("POST", f"{path}/cancel")
            assert ended["status"] in ("cancelled", "completed")
            await following.read()

    async def cancel_a_call(self):
        key = (await self._with_tools("#hang", background=True))["id"]
        await asyncio.sleep(random.random())
        assert (await self._send("POST", f"/v1/responses/{key}/cancel"))["status"] != "in_progress"

    async def delete(self):
        path = "/v1/responses/" + (await self._create("#slow", background=True))["id"]
        await self._send("DELETE", path)
        await self._send("GET", path, expect=(404,))

    async def call_tools(self):
        reply = await self._with_tools(random.choice(["#add", "#add", "#fail", "#hang", "#cut"]))
        assert reply.get("status") in (None, "completed", "incomplete"), reply["error"]

    async def engine_fails(self):
        await self._create("#refuse", expect=(502, 503))
        assert (await self._create("#drop"))["status"] == "failed"

    async def leave_a_socket(self):
        async with self._http.ws_connect("/v1/responses") as socket:
            await socket.send_json({"type": "response.create", "input": "Hi", "store": False})
            while (kind := (await socket.receive_json())["type"]) != "response.completed":
                assert kind != "error"
            await socket.send_json({"type": "response.create", "input": "#slow"})
            await socket.receive_json()

    async def be_refused(self):
        await self._send("GET", "/v1/models", expect=(401,), authorization="Bearer wrong")
        await self._send("POST", "/v1/responses", {"input": 7}, expect=(400,))
        await self._send("GET", "/metrics")


async def drive(server, shop, seconds, rate, outcomes):
    async def attempt(name):
        try:
            await asyncio.wait_for(getattr(client, name)(), 120)
            outcomes[name] += 1
        except Exception as error:
            outcomes[f"WRONG {name}: {error!r:.300}"] += 1

    names = [name for name in vars(Client) if not name.startswith("_")]
    headers = {"authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(server.url, headers=headers) as http:
        client, end = Client(http, shop), time.monotonic() + seconds
        async with asyncio.TaskGroup() as users:
            while time.monotonic() < end:
                users.create_task(attempt(random.choice(names)))
                await asyncio.sleep(random.expovariate(rate))


async def soak(server, tools, engine, seconds, rate, outcomes):
    traffic = asyncio.create_task(drive(server, tools.spec, seconds, rate, outcomes))
    while not (await asyncio.wait([traffic], timeout=MCP_RESTART_SECONDS))[0]:
        await asyncio.to_thread(tools.__exit__)
        await asyncio.sleep(1)
        tools = await asyncio.to_thread(ToolServer(port=tools.port).__enter__)
        engine.requests.clear()
    await traffic
    return tools


def measure(server, peers):
    """Once the keep-alive connections to the engine and the MCP server have expired."""
    process = psutil.Process(server.process.pid)

    def outward():
        return sum(bool(c.raddr) and c.raddr.port in peers for c in process.net_connections())

    deadline = time.monotonic() + REST_SECONDS
    while outward() > CREDENTIALS + 1 and time.monotonic() < deadline:  # 1: the health check
        time.sleep(1)
    counts = []
    for _ in range(3):  # the least of three: a periodic chore may be under way
        start = server.log.stat().st_size
        process.send_signal(signal.SIGUSR1)
        while not (found := re.search(rb'{"tasks".*}}', server.log.read_bytes()[start:])):
            time.sleep(0.3)
        counts.append(json.loads(found[0]))
    text = server.client.with_options(api_key=KEY).get(f"{server.url}/metrics", cast_to=str)
    gauges = dict(line.rsplit(" ", 1) for line in text.splitlines())
    objects = min((Counter(each["objects"]) for each in counts), key=Counter.total)
    return objects, {
        "rss_mb": round(process.memory_info().rss / 2**20, 1),
        "objects": objects.total(),
        "tasks": min(each["tasks"] for each in counts),
        "descriptors": process.num_fds(),
        "connections": outward(),
        "threads": process.num_threads(),
        "running": float(gauges["orchestrator_running_responses"]),
        "open": float(gauges["orchestrator_open_requests"]) - 1,  # less the scrape
        "held": float(gauges["orchestrator_held_bytes"]),
    }


def grown(first, last):
    """Each fault happens hundreds of times, so a leak is far past these margins."""
    allowed = {name: first[name] * MEMORY_GROWTH for name in ("rss_mb", "objects")}
    allowed |= {"running": 0, "open": 0, "held": 0, "connections": CREDENTIALS + 1}
    # An MCP connection, with its two tasks, may or may not be open.
    allowed |= {"tasks": first["tasks"] + 2 * CREDENTIALS}
    allowed |= {"descriptors": first["descriptors"] + CREDENTIALS}
    return [name for name, most in allowed.items() if last[name] > most]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of traffic, without the rests")
    parser.add_argument("--rate", type=float, default=10, help="users a second")
    options = parser.parse_args()
    random.seed(8)
    outcomes, samples, objects = Counter(), [], []
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "server.log"
        database = stack.enter_context(fresh_database(stack.enter_context(postgres_server())))
        engine, tools = stack.enter_context(ScriptedEngine()), ToolServer().__enter__()
        stack.callback(lambda: tools.__exit__())
        engine.respond(model)
        settings = {"engine": engine.url, "chat_template": CHATML, "database": database}
        settings |= {"api_key": KEY, "allow_mcp": tools.url, "tool_timeout_seconds": 2}
        server = ServerProcess(log, ("-c", PROGRAM), retention_days=1 / 1440, **settings)
        stack.enter_context(server).ready()
        peers = {tools.port, int(engine.url.rpartition(":")[2])}
        for part in range(1, PARTS + 1):
            seconds = options.minutes * 60 / PARTS
            tools = asyncio.run(soak(server, tools, engine, seconds, options.rate, outcomes))
            by_type, sample = measure(server, peers)
            objects.append(by_type)
            samples.append(sample)
            print(f"{part * seconds / 60:4.1f} min, {outcomes.total()} users:", samples[-1])
        errors = [line for line in log.read_text().splitlines() if '"level": "error"' in line]
    for name, count in sorted(outcomes.items()):
        print(f"{count:7} {name}")
    print(f"{len(errors)} errors in the server's log", *errors[:5], sep="\n")
    print("types with the most new objects:", (objects[-1] - objects[0]).most_common(8))
    print("grew:", ", ".join(growth := grown(samples[0], samples[-1])) or "nothing")
    sys.exit(bool(growth or errors or any(name.startswith("WRONG") for name in outcomes)))


if __name__ == "__main__":
    main()
