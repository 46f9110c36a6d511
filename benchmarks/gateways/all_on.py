# /// script
# requires-python = ">=3.12"
# dependencies = [
#   "aiohttp>=3.10", "orjson>=3.10", "psutil>=6", "psycopg[binary]>=3.2", "uvloop>=0.21",
#   "pyjwt[crypto]>=2.16",
# ]
# ///
"""The CPU of `short` with a company's controls all on, against the same server with none.

    uv run all_on.py ../../.venv/bin/orchestrator [--sign-in token]

Both servers are loaded at the same time, each with a Postgres of its own, whose CPU counts too. So
whatever else the machine does slows both alike. Usage is summed on both, as it has no switch.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import aiohttp
import jwt
import orjson
import uvloop
from cryptography.hazmat.primitives.asymmetric import rsa

import peers
import run

ORIGIN = "https://app.example"
LIMITS = "rpm = 10_000_000\ntpm = 10_000_000_000\ntokens_per_day = 100_000_000_000"
CONFIG = """
cors_origins = ["{origin}"]
guards = {guards}
[oidc]
issuer = "{issuer}"
audience = "bench"
[mcp_servers.tools]
url = "{mcp}"
allowed_tools = ["look*"]
blocked_tools = ["drop*"]
[quotas.tenant]
{limits}
[quotas.key]
{limits}
[quotas.user]
{limits}
"""
# `short` calls no tool, so only a guard of input or answers runs in it.
GUARDS = ["policy:no_drops", "policy:mask_personal_data", "bench_policy:no_secrets"]
INPUT_GUARD = """
from orchestrator import Deny, Guard

async def check(ctx, text):
    return Deny("No keys, please.") if "PRIVATE KEY" in text else None

no_secrets = Guard(input=check)
"""


@contextlib.contextmanager
def issuer(port: int) -> Iterator[tuple[str, str]]:
    """Its URL, and a user's token."""
    url = f"http://{peers.HOST}:{port}"
    key = rsa.generate_private_key(65537, 2048)
    public = jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "1"}
    document = orjson.dumps({"issuer": url, "jwks_uri": f"{url}/keys", "keys": [public]})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("content-length", str(len(document)))
            self.end_headers()
            self.wfile.write(document)

        def log_message(self, *_: object) -> None:
            pass

    claims = {"iss": url, "aud": "bench", "sub": "ada", "exp": int(time.time()) + 3600}
    with ThreadingHTTPServer((peers.HOST, port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield url, jwt.encode(claims, jwt.Key.load(key, "RS256"), "RS256", {"kid": "1"})
        server.shutdown()


def users_key(program: str, postgres: str) -> str:
    with peers.psycopg.connect(postgres) as admin:
        [(name,)] = admin.execute("SELECT datname FROM pg_database WHERE oid >= 16384")
    database = peers.urlsplit(postgres)._replace(path=f"/{name}").geturl()
    terms = ["--tenant=acme", "--user=ada", "--model=bench", "--expires=30d", "--rpm=10000000"]
    command = [program, "keys", "create", *terms, f"--database={database}"]
    return re.findall(r"orch_\S+", subprocess.check_output(command, text=True))[0]


class PairedLoad(run.Load):
    barrier: asyncio.Barrier

    async def settle(self) -> Counter[str]:
        await super().settle()
        await self.barrier.wait()
        return self.target.usage()


async def compare(sides: list[tuple[run.Target, dict[str, str]]], rounds: int) -> None:
    options = argparse.Namespace(scale=1, seconds=20)
    costs = []
    async with contextlib.AsyncExitStack() as stack:
        sessions = [
            await stack.enter_async_context(aiohttp.ClientSession(headers=headers))
            for _, headers in sides
        ]
        for number in range(rounds):
            barrier = asyncio.Barrier(2)
            pairs = zip(sides, sessions, strict=True)
            loads = [PairedLoad(target, options, http, {}) for (target, _), http in pairs]
            for load in loads:
                load.barrier = barrier
            step = -1 if number % 2 else 1  # neither always goes first
            results = await asyncio.gather(*map(run.short, loads[::step]))
            costs.append([result["cpu_ms"] for result in results[::step]])
    off, on = map(median, zip(*costs, strict=True))
    ratios = sorted(round(pair[1] / pair[0], 3) for pair in costs)
    print(f"off {off:.3f} ms, on {on:.3f} ms, median ratio {median(ratios):.3f} of {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of `orchestrator`")
    parser.add_argument("--sign-in", choices=["key", "token"], default="key")
    parser.add_argument("--guard", action="append", help="in place of the usual three")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--base-port", type=int, default=18400, help="twenty ports are used")
    given = parser.parse_args()
    base = given.base_port
    engine = f"http://{peers.HOST}:{base}"
    mcp = f"http://{peers.HOST}:{base + 1}/mcp"
    peers.CACHE.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name, port in (("engine", base), ("mcp_server", base + 1)):
            command = [sys.executable, str(peers.HERE / f"{name}.py"), f"--port={port}"]
            stack.enter_context(peers.started(name, command, port))
        url, token = stack.enter_context(issuer(base + 5))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        guards = given.guard or GUARDS
        config = CONFIG.format(origin=ORIGIN, guards=guards, issuer=url, mcp=mcp, limits=LIMITS)
        (folder / "on.toml").write_text(config)
        (folder / "off.toml").write_text("")
        (folder / "bench_policy.py").write_text(INPUT_GUARD)
        os.environ["PYTHONPATH"] = f"{folder}{os.pathsep}{peers.HERE.parents[1] / 'examples'}"
        sides = []
        for name, first_port in (("off", base), ("on", base + 10)):
            postgres = stack.enter_context(peers.throwaway_postgres(first_port + 2))
            serve = (
                f"{given.program} serve --config {folder / name}.toml --mode chat "
                "--port {port} --engine {engine} --database {postgres}"
            )
            options = argparse.Namespace(
                base_port=first_port, own=[(name, serve)], postgres=postgres, engine=engine, mcp=mcp
            )
            target = stack.enter_context(peers.target(name, options))
            headers = {"accept-encoding": "identity"}
            if name == "on":
                secret = token if given.sign_in == "token" else users_key(given.program, postgres)
                headers |= {"authorization": f"Bearer {secret}", "origin": ORIGIN}
            sides.append((target, headers))
        uvloop.run(compare(sides, given.rounds))


if __name__ == "__main__":
    main()
