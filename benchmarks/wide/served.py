"""A team of agents and a policy. As a program it serves the team: `served PORT CONFIG`."""

import sys

from orchestrator import Agent, App, Change, Guard


async def echo(text: str) -> str:
    """Return the text."""
    return text


async def mask(ctx, text):
    return Change(text.replace("4111", "[card]")) if "4111" in text else None


async def allow_call(ctx, call):
    return None


async def mask_result(ctx, call, text):
    return await mask(ctx, text)


def mask_in_a_thread(ctx, text):
    return Change(text.replace("5500", "[card]")) if "5500" in text else None


policy = [
    Guard(input=mask, call=allow_call, result=mask_result, answer=mask),
    Guard(input=mask_in_a_thread),
]


def desk(**settings):
    """Two agents that hand off to each other."""
    billing = Agent(name="billing", description="Invoices.", handoffs=["triage"])
    return Agent(name="triage", handoffs=[billing], **settings)


if __name__ == "__main__":
    import uvicorn

    port, config = sys.argv[1:]
    agents = {"helper": Agent(tools=[echo]), "desk": desk(model="scripted")}
    app = App(config=config, agents=agents)
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")
