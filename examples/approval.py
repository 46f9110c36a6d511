"""Run it once to pause before a payment, then again with the printed id and `yes` or `no`.

To be asked at once instead, pass a callback: Agent(approve=lambda call: input(f"{call}? ") == "y")
"""

import sys

from orchestrator import Agent, Tool


def pay(amount: int) -> str:
    """Pay an amount of euros."""
    print(f"Paying {amount}.")
    return "Paid."


agent = Agent(tools=[Tool(pay, needs_approval=True)], temperature=0)

if sys.argv[1:]:
    result = agent.resume_sync(sys.argv[1], approve=sys.argv[2:] == ["yes"])
else:
    result = agent.run_sync("Pay 120 euros.")

if result.approvals:
    print("Waiting for approval:", [(call.name, call.arguments) for call in result.approvals])
    print(f"python {sys.argv[0]} {result.id} yes")
else:
    print(result.text)
