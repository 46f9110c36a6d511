# /// script
# requires-python = ">=3.12"
# dependencies = [
#   "aiohttp>=3.10", "orjson>=3.10", "psutil>=6", "psycopg[binary]>=3.2", "uvloop>=0.21",
# ]
# ///
"""Compare two versions of our server, also on a machine whose speed changes from second to second.

    uv run versus.py NEW/bin/orchestrator OLD/bin/orchestrator [--runs 20] [--json FIGURES.json]

The workloads are run.py's, each on a new process and a new database. But all the servers are up at
once and take turns, in up to ten parts, so that a slow spell falls on all of them. `paced` and
`burst` are not split, and stay noisier. What a server spends idling in the others' turns is taken
off its CPU.

A cell is the median of new over old, with its 95% interval. Above 1 is worse. The old version also
runs twice in chat mode, which shows the noise that is left.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import random
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import aiohttp
import orjson
import uvloop

import peers
import run
from engine import Json

CHAT = "--mode chat"
RAW = f"--mode raw --chat-template {shlex.quote(str(peers.HERE / 'chatml.jinja'))}"
SERVERS = {
    "new-chat": ("new", CHAT),
    "old-chat": ("old", CHAT),
    "new-raw": ("new", RAW),
    "old-raw": ("old", RAW),
    "old-again": ("old", CHAT),
}
RATIOS = {
    "Chat": ("new-chat", "old-chat"),
    "Raw": ("new-raw", "old-raw"),
    "Old to old": ("old-again", "old-chat"),
}
ALSO_COMPARED = {"delay_p50_ms", "delay_p99_ms", "db_rss_mb"}  # run.py gives them no ratio
PARTS = 10
PORTS_EACH = 5
SECONDS_EACH = 240
IDLE_SECONDS = 5


@dataclass(kw_only=True)
class LoadInTurns(run.Load):
    """It runs only while it holds `turn`, except that all wait together for idle servers."""

    turn: asyncio.Lock
    together: asyncio.Barrier
    chained: int = 0
    is_metered: bool = False
    seconds_waited: float = 0

    async def wait_for(self, others: Awaitable[object]) -> None:
        start = time.monotonic()
        await others
        self.seconds_waited += time.monotonic() - start

    async def give_way(self) -> None:
        self.turn.release()
        await self.wait_for(self.turn.acquire())  # behind those that wait already

    async def ask(self, *arguments: Any, **fields: Any) -> run.Reply:
        if "previous_response_id" in fields:
            self.chained += 1
            if self.chained % (run.TURNS // PARTS) == 0:
                await self.give_way()
        return await super().ask(*arguments, **fields)

    async def repeat(
        self, ask: Callable[[], Awaitable[run.Reply]], most: int, clients: int
    ) -> list[run.Reply]:
        part = max(most // PARTS, 4 * clients)  # in a smaller one, the clients would seldom overlap
        replies: list[run.Reply] = []
        for done in range(0, most, part):
            replies += await super().repeat(ask, min(part, most - done), clients)
            await self.give_way()
        return replies

    async def settle(self) -> Counter[str]:
        """Called as the meter starts, and as it stops."""
        self.turn.release()
        await self.wait_for(self.together.wait())
        usage = await super().settle()
        if self.is_metered:
            await asyncio.sleep(IDLE_SECONDS)
            idling = (self.target.usage()["cpu"] - usage["cpu"]) / IDLE_SECONDS
            usage["cpu"] -= round(idling * self.seconds_waited)
        self.is_metered, self.seconds_waited = not self.is_metered, 0
        await self.wait_for(self.together.wait())
        await self.wait_for(self.turn.acquire())
        return usage


async def in_turns(work: str, servers: list[tuple[run.Target, argparse.Namespace]]) -> Json:
    turn, together = asyncio.Lock(), asyncio.Barrier(len(servers))

    async def measure(target: run.Target, site: argparse.Namespace) -> tuple[str, Json]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
            headers={"authorization": f"Bearer {run.API_KEY}", "accept-encoding": "identity"},
        ) as http:
            load = LoadInTurns(target, site, http, {}, turn=turn, together=together)
            await turn.acquire()
            try:
                figures = await run.WORKLOADS[work](load)
                if not load.result["stored"]:
                    raise run.Wrong("its replies could not be read back")
            except Exception as error:
                raise RuntimeError(f"{target.name} failed {work}") from error
            turn.release()
            del load.result["wall_s"]  # it includes the others' turns
            return target.name, figures | load.result

    async with asyncio.timeout(SECONDS_EACH * len(servers)):
        return dict(await asyncio.gather(*(measure(*server) for server in servers)))


def measure(work: str, sites: dict[str, argparse.Namespace]) -> Json:
    with contextlib.ExitStack() as stack:

        def start(name: str) -> tuple[run.Target, argparse.Namespace]:
            return stack.enter_context(peers.target(name, sites[name])), sites[name]

        with ThreadPoolExecutor(len(sites)) as pool:
            servers = list(pool.map(start, random.sample(list(sites), len(sites))))
        return uvloop.run(in_turns(work, servers))


def start_sites(
    stack: contextlib.ExitStack, options: argparse.Namespace
) -> dict[str, argparse.Namespace]:
    """Each server gets a Postgres and an MCP server of its own, since both are metered whole."""

    def start_fake(name: str, port: int) -> str:
        command = [sys.executable, str(peers.HERE / f"{name}.py"), f"--port={port}"]
        stack.enter_context(peers.started(name, command, port))
        return f"http://{peers.HOST}:{port}"

    engine, sites = start_fake("engine", options.base_port), {}
    for index, (name, (version, mode)) in enumerate(SERVERS.items()):
        port, program = options.base_port + index * PORTS_EACH, vars(options)[version]
        serve = "serve --port {port} --engine {engine} --database {postgres}"
        sites[name] = argparse.Namespace(
            base_port=port,
            own=[(name, f"{shlex.quote(program)} {serve} {mode}")],
            engine=engine,
            mcp=start_fake("mcp_server", port + 1) + "/mcp",
            postgres=stack.enter_context(peers.throwaway_postgres(port + 2)),
            scale=1,
            seconds=10,
        )
    return sites


def median_and_interval(ratios: list[float]) -> str:
    draw = random.Random(0)
    resampled = [median(draw.choices(ratios, k=len(ratios))) for _ in range(2000)]
    low, *_, high = quantiles(resampled, n=40)
    return f"{median(ratios):.2f} ({low:.2f} to {high:.2f})"


def table(runs: list[Json]) -> str:
    lines = [["", *RATIOS], ["---"] * (len(RATIOS) + 1)]
    for work, key, label, best in run.ROWS:
        results = [each[work] for each in runs if work in each]
        if results and (best or key in ALSO_COMPARED):
            power = -1 if best is max else 1
            cells = [
                median_and_interval([(r[new][key] / r[old][key]) ** power for r in results])
                for new, old in RATIOS.values()
            ]
            lines.append([f"{work}: {label}{', inverted' * (best is max)}", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("new", help="the path of one version's `orchestrator` program")
    parser.add_argument("old", help="the path of the other's")
    parser.add_argument("--runs", type=int, default=20, help="the table gives their median ratios")
    parser.add_argument("--workloads", nargs="+", choices=run.WORKLOADS, default=run.WORKLOADS)
    parser.add_argument("--base-port", type=int, default=18400, help="25 ports are used")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    peers.CACHE.mkdir(parents=True, exist_ok=True)
    runs: list[Json] = []
    with contextlib.ExitStack() as stack:
        sites = start_sites(stack, options)
        for number in range(1, options.runs + 1):
            print(f"run {number}", file=sys.stderr)
            runs.append({work: measure(work, sites) for work in options.workloads})
            if options.json:
                options.json.write_bytes(orjson.dumps(runs))
    print(table(runs))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
