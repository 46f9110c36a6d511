"""Every interface, at a usual size and at ten times that: does anything outgrow its input?

    python -m benchmarks.wide [WORD...]          only the cases whose name holds a WORD
    python -m benchmarks.wide --database-ms 10   round trips to a database that is so far away

CPU is that of the server and Postgres, and of the client if it is our SDK or a command. The ratio
is of CPU for each unit, so above 1 a case outgrows its input. The stall is the most CPU that the
server's loop used while another client waited. Every reply is checked.
"""

import argparse
import asyncio
import resource
import statistics
import sys
import time
from contextlib import AsyncExitStack, ExitStack
from importlib import import_module

import aiohttp
import uvloop

from benchmarks.wide import meter
from benchmarks.wide.case import CASES
from benchmarks.wide.site import World

FAMILIES = ["streams", "sessions", "mcp_calls", "access", "agents", "hosted", "audit"]


async def prepared(site, case, size):
    site.engine.reset()
    run = await case.prepare(site, size)
    await meter.settle([site.pid, site.world.postmaster])
    return run


async def cost(site, case, size):
    """The median CPU of a run and the longest stall, in milliseconds."""

    def cpu():
        # Finding the processes takes time, which must not count as the client's.
        began = time.thread_time()
        servers = meter.cpu_of_processes([site.pid, site.world.postmaster])
        site.metering += time.thread_time() - began
        client = meter.cpu_of_client(site.world.doubles) - site.metering
        return servers + (client if case.counts_client else 0)

    run = await prepared(site, case, size)
    with meter.stalls_of(site.pid, site.port) as stalls:
        await run()
    costs = []
    for _ in range(case.repeats):
        before = cpu()
        await run()
        costs.append(cpu() - before)
    return statistics.median(costs) * 1e3, max(stalls) * 1e3


async def cost_cells(site, case, options):
    usual, _ = await cost(site, case, case.size)
    tenfold, stall = await cost(site, case, case.size * 10)
    ratio = tenfold / usual / 10
    return f"{usual:,.1f} | {tenfold:,.1f} | {ratio:.2f} | {stall:.0f}"


async def trips(site, case, size, options):
    """The fewest serial trips of a run, which leaves out chores that came by, and its time."""
    run = await prepared(site, case, size)
    await run()
    site.distance.seconds = options.database_ms / 1e3
    runs = []
    for _ in range(case.repeats):
        site.distance.trips.clear()
        began = time.monotonic()
        await run()
        ended = time.monotonic()
        runs.append((site.distance.serial_trips(began, ended), ended - began))
    site.distance.seconds = 0
    fewest = min((series for series, _ in runs), key=len)
    if options.statements:
        print(*(f"    {t.statement[:90]} … {t.statement[-130:]}" for t in fewest), sep="\n")
    return len(fewest), min(seconds for _, seconds in runs) * 1e3


async def trip_cells(site, case, options):
    usual, usual_ms = await trips(site, case, case.size, options)
    tenfold, tenfold_ms = await trips(site, case, case.size * 10, options)
    return f"{usual} | {tenfold} | {usual_ms:,.0f} | {tenfold_ms:,.0f}"


async def note_chores(distance):
    """What an idle server asks is on no user's path."""
    await asyncio.sleep(1)
    distance.trips.clear()
    await asyncio.sleep(3)
    distance.chores = {trip.statement for trip in distance.trips} - {"CONNECT", "COMMIT"}


async def run_cases(site, cases, options):
    """Return how many failed."""
    failed = 0
    if site.distance:
        await note_chores(site.distance)
    for case in cases:
        try:
            async with AsyncExitStack() as site.exits:
                cells = await (trip_cells if site.distance else cost_cells)(site, case, options)
        except Exception as error:
            failed += 1
            cells = f"FAILED: {error!r}"
        print(f"| {case.name} | {case.size:,} × {case.unit} | {cells} |", flush=True)
    return failed


async def main(options, stack):
    for family in FAMILIES:
        import_module(f"benchmarks.wide.{family}")
    words = [word.lower() for word in options.words] or [""]
    cases = [case for case in CASES if any(word in case.name.lower() for word in words)]
    if options.database_ms:
        cases = [case for case in cases if case.server != "sqlite"]
        print("| Case | Usual size | Trips | Tenfold | Milliseconds | Tenfold |")
    else:
        print("| Case | Usual size | CPU ms | Tenfold | Ratio | Stall ms |")
    print("|---|---|---|---|---|---|")
    world = World(stack, options.mode, bool(options.database_ms))
    failed = 0
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        for kind in dict.fromkeys(case.server for case in cases):
            with world.site(kind, http) as site:
                failed += await run_cases(site, [c for c in cases if c.server == kind], options)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mode", choices=["raw", "chat"], default="raw")
    parser.add_argument("--database-ms", type=float, default=0)
    parser.add_argument("--statements", action="store_true", help="print each trip's statement")
    parser.add_argument("words", nargs="*")
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as stack:
        sys.exit(1 if uvloop.run(main(parser.parse_args(), stack)) else 0)
