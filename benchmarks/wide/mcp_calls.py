"""Calls to MCP servers."""

import asyncio
import json
from itertools import count

from benchmarks.wide.case import asking, case
from orchestrator.testing import tool_call
from tests.support.oauth_server import sign_in

SHOP = [{"type": "mcp", "server_label": "shop", "require_approval": "never"}]
BANK = [{"type": "mcp", "server_label": "bank", "require_approval": "never"}]
_users = (f"user-{number}" for number in count())


def calls_in(response):
    return [item for item in response["output"] if item["type"] == "mcp_call"]


def approving(paused, **fields):
    asked = [item for item in paused["output"] if item["type"] == "mcp_approval_request"]
    answer = {"type": "mcp_approval_response", "approve": True} | fields
    answers = [answer | {"approval_request_id": each["id"]} for each in asked]
    return {"previous_response_id": paused["id"], "input": answers}


@case("MCP rounds, guarded", 5, "round", server="controlled")
@case("MCP rounds", 5, "round")
async def rounds(site, size):
    async def run():
        response = await site.respond(input=asking(20, f"rounds={size}"), tools=SHOP)
        assert len(calls_in(response)) == size

    return run


@case("MCP result", 100, "KB")
async def result(site, size):
    async def run():
        site.engine.calls("big", size=size * 1000)
        site.engine.says("Read.")
        response = await site.respond(model="scripted", input="Go", tools=SHOP)
        assert len(calls_in(response)[0]["output"]) == size * 1000

    return run


@case("MCP questions", 3, "question")
async def questions(site, size):
    async def run():
        site.engine.says(["".join(tool_call("book", table=f"t{n}") for n in range(size))])
        site.engine.says("Booked.")
        paused = await site.respond(model="scripted", input="Book", tools=SHOP)
        answers = approving(paused, reason='{"name": "Ada"}')
        response = await site.respond(model="scripted", tools=SHOP, **answers)
        assert ["Ada" in call["output"] for call in calls_in(response)] == [True] * size

    return run


@case("MCP tasks", 3, "task")
async def tasks(site, size):
    site.world.shop.release.set()

    async def run():
        site.engine.says([tool_call("report")] * size)
        site.engine.says("Reported.")
        response = await site.respond(model="scripted", input="Report", tools=SHOP)
        assert [call["output"] for call in calls_in(response)] == ["the report"] * size

    return run


@case("MCP progress", 50, "report")
async def progress(site, size):
    async def run():
        site.engine.calls("crawl", steps=size)
        site.engine.says("Crawled.")
        response = await site.respond(model="scripted", input="Crawl", tools=SHOP)
        assert calls_in(response)[0]["output"] == "crawled"

    return run


@case("MCP sign-in, and a call", 1, "user", repeats=1)
async def signing_in(site, size):
    async def run():
        for _ in range(size):
            fields = {"model": "scripted", "tools": BANK, "user": next(_users)}
            paused = await site.respond(input="Pay", **fields)
            await asyncio.to_thread(sign_in, json.loads(paused["output"][-1]["arguments"])["url"])
            site.engine.calls("pay")
            site.engine.says("Paid.")
            assert calls_in(await site.respond(**approving(paused), **fields))[0]["output"]

    return run
