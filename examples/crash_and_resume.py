"""A process dies in the middle of a call. Another carries its run on, and does not pay twice."""

import asyncio
import os
import subprocess
import sys

from orchestrator import Agent, Started


def pay(amount: int) -> str:
    """Pay an amount of euros."""
    print(f"Paying {amount}.", file=sys.stderr, flush=True)
    if "--crash" in sys.argv:
        os._exit(1)
    return "Paid."


# The second process waits out the first one's lease, which is 15 seconds by default.
agent = Agent(tools=[pay], temperature=0, lease_seconds=2)


async def begin() -> None:
    async for event in agent.stream("Pay 120 euros."):
        if isinstance(event, Started):
            print(event.id, flush=True)


if "--crash" in sys.argv:
    asyncio.run(begin())
else:
    crashed = subprocess.run([sys.executable, __file__, "--crash"], stdout=subprocess.PIPE)
    result = agent.resume_sync(crashed.stdout.decode().strip())
    for call in result.calls:
        print(call.name, call.status, call.error or call.output)
    print(result.text)
