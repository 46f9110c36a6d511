"""How long a response takes that runs code, and how long it stalls the server's event loop.

    python -m benchmarks.code_interpreter [--database URL]

Each case is a response with one call, from a scripted engine. Its time is the least of five
tries, since a busy machine only adds. A stall is the loop's most CPU time without a pause.
"""

import argparse
import asyncio
import gc
import tempfile
import time

from orchestrator.testing import CHATML, ScriptedEngine
from tests.support.server import Served

TRIES = 5
TOOLS = [{"type": "code_interpreter", "container": {"type": "auto"}}]
WRITING = "open('out', 'wb').write(b'a' * {})"
CASES = {  # the code that a session begins with, if any, and the code that is timed
    "first call of a session": (None, "1"),
    "later call": ("1", "1"),
    "later, 100,000 numbers kept": ("kept = list(range(100_000))", "1"),
    "later, 1,000,000 numbers kept": ("kept = list(range(1_000_000))", "1"),
    "later, writes 3 MB": ("1", WRITING.format(3_000_000)),
    "later, writes 30 MB": ("1", WRITING.format(30_000_000)),
}


async def watch(stalls):
    while True:
        before = time.thread_time()
        await asyncio.sleep(0.001)
        stalls.append(time.thread_time() - before)


async def start_watching(stalls):
    return asyncio.create_task(watch(stalls))


def respond(server, engine, code, after=None):
    engine.calls("code_interpreter", code=code)
    engine.says("Done.")
    body = {"input": "Go.", "tools": TOOLS, "previous_response_id": after}
    response = server.http.post("/v1/responses", json=body).json()
    assert response["output"][0]["status"] == "completed", response
    return response["id"]


def measure(server, engine):
    gc.freeze()  # as `orchestrator serve` does
    stalls = []
    _watching = server.call(start_watching(stalls))
    for name, (first, timed) in CASES.items():
        seconds = []
        longest = []
        for _ in range(TRIES):
            after = first and respond(server, engine, first)
            stalls.clear()
            start = time.perf_counter()
            made = respond(server, engine, timed, after)
            seconds.append(time.perf_counter() - start)
            longest.append(max(stalls))
            server.client.responses.delete(made)
        print(f"  {name:32}{min(seconds) * 1000:6.0f} ms, stall {max(longest) * 1000:4.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", help="a temporary SQLite file, if left out")
    options = parser.parse_args()
    for sandbox in ("monty", "bubblewrap"):
        with tempfile.TemporaryDirectory() as folder, ScriptedEngine() as engine:
            settings = {"engine": engine.url, "chat_template": CHATML}
            settings["database"] = options.database or f"sqlite:///{folder}/log.db"
            with Served(code_interpreter={"sandbox": sandbox}, **settings) as server:
                print(sandbox)
                measure(server, engine)


if __name__ == "__main__":
    main()
