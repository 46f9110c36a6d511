"""Files, hosted tools and citations."""

import asyncio
import json
import re
from base64 import b64encode

import aiohttp

from benchmarks.wide.case import asking, case, prose, user
from tests.support.pdf import pdf
from tests.support.searxng import page


def with_file(make, name, media_type):
    async def prepare(site, size):
        async def run():
            data = f"data:{media_type};base64,{b64encode(make(size)).decode()}"
            parts = [{"type": "input_file", "filename": name, "file_data": data}]
            response = await site.respond(input=[user(parts), user(asking(20))])
            assert response["usage"]["input_tokens"] > size * 200, response["usage"]

        return run

    return prepare


def pages(size):
    next_line = ") Tj 0 -14 Td ("

    def lines():
        return (re.sub("[^a-zA-Z]+", " ", prose(70)) for _ in range(40))

    return pdf(*(next_line.join(lines()) for _ in range(size)))


case("Text file in input", 100, "KB")(
    with_file(lambda size: prose(size * 1000).encode(), "notes.txt", "text/plain")
)
case("PDF in input", 10, "page", repeats=1)(with_file(pages, "notes.pdf", "application/pdf"))


async def store_with(site, kilobytes):
    form = aiohttp.FormData({"purpose": "assistants"})
    form.add_field("file", prose(kilobytes * 1000).encode(), filename="manual.txt")
    file = json.loads(await site.request("POST", "files", data=form))
    store = json.loads(await site.post("vector_stores", file_ids=[file["id"]]))
    while store["file_counts"]["in_progress"]:
        await asyncio.sleep(0.2)
        store = json.loads(await site.get(f"vector_stores/{store['id']}"))
    assert store["file_counts"]["completed"] == 1
    return store["id"]


@case("File upload and indexing", 100, "KB", repeats=1)
async def indexing(site, size):
    return lambda: store_with(site, size)


@case("File search", 100, "KB stored")
async def file_search(site, size):
    tools = [{"type": "file_search", "vector_store_ids": [await store_with(site, size)]}]

    async def run():
        site.engine.calls("file_search", query="how are exceptions raised " + prose(40))
        site.engine.says("By a statement [S1].")
        response = await site.respond(model="scripted", input="How?", tools=tools)
        assert response["output"][-1]["content"][0]["annotations"]

    return run


def script_search(site, searches, citations):
    site.world.searxng.results = lambda query: [
        page(f"https://site{n}.example/{query}", prose(40), prose(400)) for n in range(8)
    ]
    for number in range(searches):
        site.engine.calls("web_search", query=f"topic{number}")
    statement = "The tide turns at six [S{}]. "
    site.engine.says([statement.format(n % 5 + 1) for n in range(citations)])


@case("Web search", 3, "search")
async def web_search(site, size):
    async def run():
        script_search(site, size, 1)
        response = await site.respond(model="scripted", input="?", tools=[{"type": "web_search"}])
        assert [item["type"] for item in response["output"]].count("web_search_call") == size

    return run


@case("Citations, Responses stream", 50, "citation")
async def citations(site, size):
    async def run():
        script_search(site, 1, size)
        tools = [{"type": "web_search"}]
        data = await site.post("responses", model="scripted", input="?", tools=tools, stream=True)
        assert data.count(b"event: response.output_text.annotation.added") == size

    return run


@case("Citations, Messages", 50, "citation")
async def citations_in_blocks(site, size):
    async def run():
        script_search(site, 1, size)
        tools = [{"type": "web_search_20250305", "name": "web_search"}]
        fields = {"model": "scripted", "max_tokens": 9999, "tools": tools}
        data = await site.post("messages", messages=[user("?")], **fields)
        assert data.count(b'"cited_text"') == size

    return run


@case("Code", 3, "call")
async def code(site, size):
    tools = [{"type": "code_interpreter", "container": {"type": "auto"}}]

    async def run():
        for number in range(size):
            site.engine.calls(
                "code_interpreter", code=f"v{number} = list(range(100))\nprint(sum(v0))"
            )
        site.engine.says("Added.")
        include = ["code_interpreter_call.outputs"]
        response = await site.respond(model="scripted", input="Add", tools=tools, include=include)
        assert str([item.get("outputs") for item in response["output"]]).count("4950") == size

    return run


@case("Tool search", 100, "tool")
async def tool_search(site, size):
    tools = [{"type": "tool_search"}]
    for n in range(size):
        schema = {"type": "object", "properties": {f"id_{n}": {"description": prose(60)}}}
        tool = {"name": f"tool_{n}", "description": prose(200), "parameters": schema}
        tools.append(tool | {"type": "function", "defer_loading": True})

    async def run():
        site.engine.calls("tool_search", query="exception handler")
        site.engine.says("Found.")
        response = await site.respond(model="scripted", input="Find", tools=tools)
        assert response["output"][1]["tools"]

    return run
