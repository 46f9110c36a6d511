"""How soon a killed server's responses are taken over, and how soon a cancel takes effect.

    uv run python -m benchmarks.chaos_takeover [--lease 15] [--responses 200] [--trials 5]

The kill follows a renewal at once, which is the worst moment: the whole lease is still to run.
Exits 1 if the first takeover came later than the lease plus 2 seconds, or a cancel took over 2.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from orchestrator.testing import CHATML, Reply, ScriptedEngine
from tests.support.postgres import Cluster, sql
from tests.support.processes import ServerProcess
from tests.support.server import wait_until

_TAKEOVERS = """SELECT CAST(facts ->> 'at' AS bigint) FROM events
WHERE type = 'taken_over' AND log_id = ANY($1)"""
_EXPIRY = "SELECT expires_at FROM leases JOIN responses USING (worker) WHERE id = $1"


def trial(doomed, survivor, engine, database, count, lease) -> tuple[float, float, float]:
    engine.reset()
    hold = threading.Event()
    engine.respond(lambda _: Reply("Thinking it over", hold=hold))
    create = doomed.ready().client.responses.create
    ids = [create(input="Go", background=True).id for _ in range(count + 1)]
    wait_until(lambda: len(engine.requests) == len(ids))

    asked = time.monotonic()
    survivor.client.responses.cancel(ids.pop())
    wait_until(lambda: engine.aborted)
    cancel = time.monotonic() - asked

    expiry = sql(database, _EXPIRY, ids[0])
    wait_until(lambda: sql(database, _EXPIRY, ids[0]) != expiry, lease)
    killed = time.time()
    doomed.kill()
    wait_until(lambda: len(engine.requests) == 2 * count + 1, lease + 60)
    delays = [row[0] / 1000 - killed for row in sql(database, _TAKEOVERS, ids)]
    assert len(delays) == count
    hold.set()
    doomed.start()
    return min(delays), max(delays), cancel


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--lease", type=float, default=15)
    parser.add_argument("--responses", type=int, default=200)
    parser.add_argument("--trials", type=int, default=5)
    options, late = parser.parse_args(), False
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database, engine = stack.enter_context(Cluster()).url, stack.enter_context(ScriptedEngine())
        settings = {"engine": engine.url, "chat_template": CHATML, "database": database}
        doomed, survivor = (
            stack.enter_context(
                ServerProcess(folder / name, lease_seconds=options.lease, **settings)
            )
            for name in ("doomed", "survivor")
        )
        survivor.ready()
        print("seconds until: first takeover, last takeover, engine aborted by a cancel elsewhere")
        for _ in range(options.trials):
            first, last, cancel = trial(
                doomed, survivor, engine, database, options.responses, options.lease
            )
            print(f"{first:.2f} {last:.2f} {cancel:.2f}", flush=True)
            late |= first > options.lease + 2 or cancel > 2
    return int(late)


if __name__ == "__main__":
    sys.exit(main())
