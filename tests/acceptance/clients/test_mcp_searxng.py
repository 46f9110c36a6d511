"""The MCP server `mcp-searxng` as the back end of web search, as in docs/web-search.md."""

import pytest

from tests.support.searxng import Searxng, page
from tests.support.wire import call

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]


def test_it_finds_pages_and_its_outages_are_failures(npm_install, serve, engine):
    program = npm_install("mcp-searxng@2.4.0") / ".bin" / "mcp-searxng"

    def search(query):
        engine.says(call("web_search", query=query))
        engine.says("Done.")
        tool = {"type": "web_search", "filters": {"blocked_domains": ["wasps.example"]}}
        include = ["web_search_call.results"]
        return client.responses.create(input="Go.", tools=[tool], include=include).output[0]

    with Searxng() as searxng:
        env = {"SEARXNG_URL": f"http://ada:hunter2hunter2@127.0.0.1:{searxng.port}"}
        client = serve(
            mcp_servers={"search": {"command": str(program), "env": env, "scope": "tenant"}},
            web_search={"server": "search", "tool": "searxng_web_search"},
        ).client
        nothing = search("a")
        searxng.unresponsive = [["brave", "CAPTCHA"]]
        blocked = search("b")
        searxng.finds(page("https://wasps.example/"), page("https://bees.example/", "Bees", "Hum."))
        [found] = search("c").to_dict()["results"]
        searxng.status = 403
        refused = search("d")
    down = search("e")
    assert (nothing.status, nothing.to_dict()["results"]) == ("completed", [])
    assert (found["url"], found["title"], found["snippet"]) == (
        "https://bees.example/",
        "Bees",
        "Hum.",
    )
    assert "brave: CAPTCHA" in blocked.to_json()
    for failed in (blocked, refused, down):
        assert failed.status == "failed"
        assert "hunter2" not in failed.to_json() and "127.0.0.1" not in failed.to_json()
