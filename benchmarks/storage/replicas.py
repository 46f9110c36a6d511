"""The CPU of a late turn on another replica, against one on the replica that ran the last."""

import asyncio
from collections import defaultdict
from statistics import median

from benchmarks.storage.clients import TURNS, Application
from benchmarks.storage.deployment import deploy
from benchmarks.storage.table import Figure
from benchmarks.storage.text import Text

REPLICAS = 4
SESSIONS = 5  # the first pays for each replica's first use of its queries
SETTLE_SECONDS = 0.05  # for what a server does just after its reply
SAME = "the same replica"
# The last turns of a session that has stayed on replica 0. SAME comes first and last, so that
# neither the growing history nor a change in the machine's load favours one side.
LATE_TURNS = [
    (SAME, [0] * 6),
    ("new to the session", [1, 2, 3]),
    ("round-robin over 4", [0, 1, 2, 3] * 3),
    (None, [0, 1]),
    ("round-robin over 2", [0, 1] * 4),
    (SAME, [1] * 6),
]


async def measure(kind, setup):
    text = Text()
    application = Application.of_an_agent(text)
    spent = defaultdict(list)
    async with deploy(setup, REPLICAS) as deployment:

        async def cpu_of_a_turn(dialogue, replica):
            before = deployment.cpu_seconds(replica)
            await dialogue.take_turn(text, replica)
            await asyncio.sleep(SETTLE_SECONDS)
            after = deployment.cpu_seconds(replica)
            return sum(seconds - before.get(pid, 0) for pid, seconds in after.items())

        warm_up = kind(deployment, application)
        for turn in range(12 * REPLICAS):
            await warm_up.take_turn(text, turn // 2 % REPLICAS)

        for _ in range(max(1, round(SESSIONS * setup.scale))):
            dialogue = kind(deployment, application)
            for _ in range(TURNS - sum(len(replicas) for _, replicas in LATE_TURNS)):
                await dialogue.take_turn(text)
            for name, replicas in LATE_TURNS:
                spent[name] += [await cpu_of_a_turn(dialogue, replica) for replica in replicas]

    del spent[None]
    same = median(spent.pop(SAME))
    return [
        Figure(
            f"times the CPU, {name}",
            median(turns) / same,
            must=2,
            goal=1.2,
            notes=f"{median(turns) * 1e3:.1f} ms against {same * 1e3:.1f}, median of {len(turns)}",
        )
        for name, turns in spent.items()
    ]
