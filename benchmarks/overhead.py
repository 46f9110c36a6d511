"""The CPU time of keys, limits and metrics on the hot path, and of the worst bodies.

python -m benchmarks.overhead
"""

import asyncio
import json
import tempfile
import time
from contextlib import suppress

from starlette.requests import HTTPConnection

from orchestrator.api.access import authenticate
from orchestrator.api.body import parse_json
from orchestrator.api.responses.request import read_request
from orchestrator.core.access import Caller
from orchestrator.core.events import DeltasReceived
from orchestrator.core.problems import Problem
from orchestrator.intake.order import Order
from orchestrator.memory.budget import counting_for
from orchestrator.runtime.feed import outcome
from orchestrator.server.metrics import Metrics
from orchestrator.services import open_services
from orchestrator.settings import Settings
from orchestrator.testing import CHATML, ScriptedEngine
from tests.support.issuer import LoopbackIssuer, Signer

KEY = "a-key-for-the-benchmark"
FULL = 32 * 2**20 - 100


async def report(name, work, rounds=5000):
    """The best of five, since noise only adds."""
    times = []
    for _ in range(5):
        began = time.process_time()
        for _ in range(rounds):
            if waiting := work():
                await waiting
        times.append((time.process_time() - began) / rounds)
    figure = f"{min(times) * 1e3:8.0f} ms" if rounds == 1 else f"{min(times) * 1e6:8.2f} µs"
    print(figure, name)


def filled(value, count=None):
    return b'{"input": [%b]}' % b",".join([value] * (count or FULL // (len(value) + 1)))


def _bearing(issuer, user="ada"):
    return b"authorization", f"Bearer {issuer.token(user)}".encode()


async def measure(services, issuer):
    runtime = services.runtime
    metrics = Metrics(services.settings)
    caller = Caller()
    state = await outcome(await runtime.start(Order(read_request({"input": "Hi"})[0])))
    events = await services.reader.events(state.id)
    delta = [next(event for event in events if isinstance(event, DeltasReceived))]
    headers = [(b"x-header-%d" % n, b"value") for n in range(12)]
    headers.append((b"authorization", f"Bearer {KEY}".encode()))
    connection, capacity = HTTPConnection({"type": "http", "headers": headers}), services.capacity

    def count():
        runtime.check_room("acme")
        share = capacity.enter("acme")
        share.expect(100), share.grow(100), share.grow(100)
        capacity.leave(share)

    async def read(body):
        with counting_for(capacity.share_for("acme")) as share, suppress(Problem):
            read_request(await parse_json(body, services.settings, share))

    await report("checking a key", lambda: authenticate(connection, services, "tenant"))
    signed_in = HTTPConnection({"type": "http", "headers": [*headers[:-1], _bearing(issuer)]})
    await report("checking a known token", lambda: authenticate(signed_in, services, "tenant"))
    unseen = (_bearing(issuer, f"user-{n}") for n in range(1000))
    fresh = [HTTPConnection({"type": "http", "headers": [header]}) for header in unseen]
    await report("checking a new token", lambda: authenticate(fresh.pop(), services, "tenant"), 200)
    await report("counting a request and its bytes", count)
    await report("metrics, a response", lambda: metrics.count_events(state, events))
    await report("metrics, a commit", lambda: metrics.time_commit(0.002))
    await report("metrics, a delta", lambda: metrics.observe(state, delta, caller))
    for name, body in {
        "32 MiB of text": json.dumps({"input": "x" * FULL}).encode(),
        "32 MiB of escapes and commas": json.dumps({"input": '\\",' * (FULL // 5)}).encode(),
        "32 MiB of empty arrays": filled(b"[]"),
        "32 MiB of empty strings": filled(b'""'),
        "empty items, just under max_json_values": filled(b"{}", 249_000),
        "empty parts, just under max_json_values": filled(
            b'{"role":"user","content":[%b]}'
            % b",".join([b'{"type":"input_text","text":""}'] * 160_000),
            1,
        ),
    }.items():
        await report(f"reading or refusing {name}", lambda body=body: read(body), rounds=1)


async def main():
    with (
        ScriptedEngine() as engine,
        LoopbackIssuer() as issuer,
        tempfile.TemporaryDirectory() as folder,
    ):
        issuer.signers = [Signer("rsa", "RS256")]
        engine.says(["Hello."])
        database = f"sqlite:///{folder}/log.db"
        settings = Settings(
            engine=engine.url,
            chat_template=CHATML,
            database=database,
            api_key=KEY,
            oidc=issuer.settings,
        )
        async with open_services(settings, serves=True) as services:
            await measure(services, issuer)


if __name__ == "__main__":
    asyncio.run(main())
