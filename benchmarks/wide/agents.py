"""The SDK: in this process on Postgres, on a server, and served."""

import json
from uuid import uuid4

from benchmarks.wide.case import asking, case, prose, user
from benchmarks.wide.served import desk, echo, policy
from benchmarks.wide.sessions import after_turns, question
from orchestrator import Agent, TextDelta
from orchestrator.testing import tool_call


def in_both_places(name, size, unit):
    """The case gets the settings that put an agent in this process, or on the server."""

    def register(prepare):
        case(f"SDK {name}", size, unit, counts_client=True)(
            lambda site, size: prepare(site, size, {"config": site.config})
        )
        case(f"Remote SDK {name}", size, unit, counts_client=True)(
            lambda site, size: prepare(site, size, {"server": site.url})
        )

    return register


async def opened(site, agent):
    return await site.exits.enter_async_context(agent)


@in_both_places("stream", 1000, "token")
async def stream(site, size, place):
    agent = await opened(site, Agent(**place))

    async def run():
        events = [event async for event in agent.stream(asking(size))]
        assert "".join(e.text for e in events if isinstance(e, TextDelta)) == events[-1].result.text

    return run


@in_both_places("rounds with guards", 5, "round")
async def rounds(site, size, place):
    agent = await opened(site, Agent(tools=[echo], guards=policy, **place))

    async def run():
        result = await agent.run(asking(20, f"rounds={size}"))
        assert len(result.calls) == size and result.ok

    return run


@in_both_places("session turn", 15, "earlier turn")
async def session(site, size, place):
    agent = await opened(site, Agent(**place))
    last = {}

    async def take_turn(turn):
        result = await agent.run(question(turn), **last)
        assert result.text.startswith("Answer:")
        last["session"] = result.id

    return await after_turns(take_turn, size)


@in_both_places("durable run, and its repeat", 5, "round")
async def durable(site, size, place):
    agent = await opened(site, Agent(tools=[echo], **place))

    async def run():
        key = uuid4().hex
        said = asking(20, f"rounds={size}")
        first = await agent.run(said, key=key)
        again = await agent.run(said, key=key)
        assert (again.id, len(again.calls)) == (first.id, size)

    return run


def script_handoffs(engine, size):
    for _ in range(size // 2):
        engine.says([tool_call("transfer_to_billing")])
        engine.says([tool_call("transfer_to_triage")])
    engine.says("Settled.")


@in_both_places("handoffs", 4, "handoff")
async def handoffs(site, size, place):
    agent = await opened(site, desk(model="scripted", **place))

    async def run():
        script_handoffs(site.engine, size)
        assert (await agent.run(prose(300))).text == "Settled."

    return run


@in_both_places("sub-agents", 5, "sub-agent")
async def sub_agents(site, size, place):
    clerk = Agent(name="clerk", model="bench", **place).as_tool("clerk", "Does one job.")
    lead = await opened(site, Agent(model="scripted", tools=[clerk], **place))

    async def run():
        site.engine.says([tool_call("clerk", input=asking(20)) for _ in range(size)])
        site.engine.says("All done.")
        result = await lead.run(prose(300), max_total_tokens=10**7)
        assert [call.output[:7] for call in result.calls] == ["Answer:"] * size

    return run


@case("Served agent's rounds", 5, "round", server="agents")
async def served_rounds(site, size):
    async def run():
        response = await site.respond(model="helper", input=asking(20, f"rounds={size}"))
        assert len(response["output"]) > size

    return run


@case("Served handoffs, on Messages", 4, "handoff", server="agents")
async def served_handoffs(site, size):
    async def run():
        script_handoffs(site.engine, size)
        said = [user(prose(300))]
        reply = await site.post("messages", model="desk", messages=said, max_tokens=9999)
        assert json.loads(reply)["content"][-1]["text"] == "Settled."

    return run
