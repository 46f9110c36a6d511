"""The prompt tokens that an engine's prefix cache must compute again, in long agent sessions.

    uv run python -m benchmarks.prefix_cache
    uv run python -m benchmarks.prefix_cache --targets raw --sessions codex --each-turn

It downloads the templates, a tokenizer and the peers. docs/performance.md has the method.
"""

import argparse
import asyncio
import contextlib
import shlex
import signal
import sys
import threading
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from benchmarks.prefix_cache import clients, ideal, sessions
from benchmarks.prefix_cache.engine import Engine
from benchmarks.prefix_cache.model import Model
from tests.acceptance.templates.conftest import downloaded_templates

sys.path.append(str(Path(__file__).parents[1] / "gateways"))  # its files import each other by name
import peers

TEMPLATES = ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "GLM-4.7-Flash", "ByteDance-Seed-OSS"]
TARGETS = ["raw", "chat", "smg", "agentic-api"]
SESSIONS = {
    "claude-code": (sessions.claude_code, clients.claude_code),
    "codex": (sessions.codex, clients.codex),
    "mcp-agent": (sessions.mcp_agent, clients.mcp_agent),
}
ALLOWANCE = 0.05


@dataclass
class TurnCost:
    new: int
    again: int
    floor: int
    over: bool  # by more than the allowance, wherever the edges of blocks happen to fall


def turn_costs(session, prefills, floors):
    pairs = zip(prefills, floors, strict=True)
    for turn in session.turns:
        steps = list(islice(pairs, len(turn.steps)))
        steps = [(cost, floor) for cost, floor in steps if cost is not prefills[0]]
        new = sum(floor.new for _, floor in steps)
        excess = sum(cost.rewritten - floor.rewritten for cost, floor in steps)
        again = sum(cost.again for cost, _ in steps)
        yield TurnCost(new, again, sum(floor.again for _, floor in steps), excess > ALLOWANCE * new)


def losses(prefills, floors):
    """Leaving things out is one way to compute less, so it is reported too."""
    lost = set()
    for cost, floor in zip(prefills, floors, strict=True):
        lost |= floor.tags - cost.tags
    counts = {kind: sum(kind in tag for tag in lost) for kind in ("thought", "result")}
    return ", ".join(f"{number} {kind}s" for kind, number in counts.items() if number)


def report(label, session, prefills, floors, each_turn):
    turns = list(turn_costs(session, prefills, floors))
    new = sum(turn.new for turn in turns)
    again = sum(turn.again for turn in turns)
    floor = sum(turn.floor for turn in turns)
    over = sum(turn.over for turn in turns)
    figures = f"{new:,} | {floor:,} | {again:,} | {(again - floor) / new:+.1%} | {over}"
    print(f"| {label} | {figures} | {losses(prefills, floors)} |", flush=True)
    for number, turn in enumerate(turns if each_turn else (), 1):
        figures = f"{turn.new:,} | {turn.floor:,} | {turn.again:,}"
        print(f"| | | turn {number} | {figures} | | {'yes' * turn.over} | |")


@contextlib.contextmanager
def serving(app, port):
    """In a thread, since starting a server blocks this one."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, access_log=None)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, peers.HOST, port).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


def our_commands(model):
    serve = shlex.join([sys.executable, "-m", "orchestrator.cli", "serve"])
    serve += " --port {port} --engine {engine} --database {postgres}"
    template = shlex.quote(str(model.path))
    return [(mode, f"{serve} --mode {mode} --chat-template {template}") for mode in ("raw", "chat")]


def check_loopback(server):
    process = psutil.Process(server.pids[0])
    for each in (process, *process.children(recursive=True)):
        for socket in each.net_connections():
            if socket.status == psutil.CONN_LISTEN and socket.laddr.ip != peers.HOST:
                raise RuntimeError(f"{server.name} listens on {socket.laddr.ip}.")


async def play(client, session, server, mcp_url):
    headers = {"authorization": f"Bearer {peers.run.API_KEY}", "anthropic-version": "2023-06-01"}
    async with aiohttp.ClientSession(server.url, headers=headers) as http:
        await client(http, session, mcp_url)


def measure(engine, options):
    model = engine.model
    scripts = {name: SESSIONS[name][0](options.turns) for name in options.sessions}
    floors = {name: ideal.play(script, model, name == "codex") for name, script in scripts.items()}
    options.own = our_commands(model)
    for target in options.targets:
        with peers.target(target, options) as server:
            check_loopback(server)
            for name, script in scripts.items():
                label = f"{model.path.stem} | {name} | {target}"
                engine.begin(script)
                try:
                    asyncio.run(play(SESSIONS[name][1], script, server, options.mcp))
                except (clients.SessionError, aiohttp.ClientError) as error:
                    done = len(engine.cache.prefills)
                    print(f"| {label} | failed after {done} generations: {error} |", flush=True)
                else:
                    report(label, script, engine.cache.prefills, floors[name], options.each_turn)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--templates", nargs="+", default=TEMPLATES, choices=TEMPLATES)
    parser.add_argument("--sessions", nargs="+", default=list(SESSIONS), choices=SESSIONS)
    parser.add_argument("--targets", nargs="+", default=TARGETS, choices=TARGETS)
    parser.add_argument("--turns", type=int, default=50)
    parser.add_argument("--each-turn", action="store_true", help="print a row for each turn")
    parser.add_argument("--postgres", help="URL of a local Postgres (default: a throwaway one)")
    parser.add_argument("--base-port", type=int, default=18400, help="five ports are used")
    options = parser.parse_args()
    options.engine = f"http://{peers.HOST}:{options.base_port}"
    options.mcp = f"{options.engine}/mcp"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    peers.CACHE.mkdir(parents=True, exist_ok=True)
    paths = downloaded_templates()
    engine = Engine()
    with serving(engine.app(), options.base_port), contextlib.ExitStack() as stack:
        if not options.postgres:
            options.postgres = stack.enter_context(peers.throwaway_postgres(options.base_port + 2))
        print(
            "| Template | Session | Through | New | Floor | Again | Excess | Turns over | Loses |"
        )
        print("|---" * 9 + "|")
        for name in options.templates:
            engine.model = Model(paths[name])
            measure(engine, options)


main()
