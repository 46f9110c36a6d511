"""Codex itself, set up as docs/clients.md says."""

import json

import pytest

from tests.support.searxng import Searxng, page
from tests.support.wire import call

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]

CONFIG = """
model = "scripted"
model_provider = "local"
check_for_update_on_startup = false
approval_policy = "never"
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false, daemon_auto_start = false, daemon_updates = false }}

[model_providers.local]
name = "local"
base_url = "{url}/v1"
env_key = "LOCAL_API_KEY"
wire_api = "responses"
{setting}
"""


@pytest.fixture
def codex(npm_install, run_client, tmp_path):
    """Run Codex to its end, and return the items that it showed."""
    program = npm_install("@openai/codex@0.177.4") / ".bin" / "codex"
    home = tmp_path / "codex"
    home.mkdir()

    def run(server, setting, *flags, message="Go."):
        (home / "config.toml").write_text(CONFIG.format(url=server.url, setting=setting))
        command = [program, "exec", "--strict-config", "--skip-git-repo-check", "--json", *flags]
        lines = run_client(*command, message, CODEX_HOME=str(home), LOCAL_API_KEY="none")
        *events, ended = map(json.loads, lines.splitlines())
        assert ended["type"] == "turn.completed"
        return [event["item"] for event in events if event["type"] == "item.completed"]

    return run


@pytest.fixture(params=[False, True], ids=["http", "websocket"])
def websockets(request):
    return request.param


def test_it_does_a_tool_round_trip(codex, serve, engine, websockets):
    engine.says("<think>Run it.</think>" + call("exec_command", cmd="echo $((6 * 7))rabbits"))
    engine.says("That is many.")
    server, parents = serve(), set()
    server.runtime._launcher.observers.append(lambda state, *_: parents.add(state.requested.parent))
    shown = codex(server, f"supports_websockets = {json.dumps(websockets)}")
    assert shown[-1]["text"] == "That is many."
    assert engine.prompts[1].startswith(engine.prompts[0] + "<think>\nRun it.")
    assert "42rabbits" in engine.prompts[1]
    assert any(parents) == websockets  # only over a WebSocket does Codex continue by id


def test_with_our_catalog_it_patches_a_file(codex, serve, engine, project):
    engine.calls("apply_patch", input="*** Begin Patch\n*** Add File: a.txt\n+hi\n*** End Patch\n")
    engine.says("Written.")
    server = serve()
    setting = f'model_catalog_url = "{server.url}/v1/models"'
    assert codex(server, setting, "--sandbox", "workspace-write")[-1]["text"] == "Written."
    assert (project / "a.txt").read_text() == "hi\n"


@pytest.mark.parametrize("catalog", [False, True], ids=["plain", "catalog"])
def test_it_searches_and_the_results_outlast_a_command_and_a_turn(
    codex, serve, engine, websockets, catalog
):
    engine.says("<think>Look.</think>" + call("web_search", query="bee dance"))
    engine.calls("exec_command", cmd="echo done")
    engine.says("They waggle.")
    engine.says("As I said.")
    with Searxng() as searxng:
        searxng.finds(page("https://bees.example/dance", "Dances", "A figure of eight."))
        server = serve(web_search={"searxng": searxng.url})
        setting = f"supports_websockets = {json.dumps(websockets)}"
        setting += f'\nmodel_catalog_url = "{server.url}/v1/models"' * catalog
        shown = codex(server, setting)
        assert codex(server, setting, "resume", "--last")[-1]["text"] == "As I said."
    assert searxng.queries == ["bee dance"]
    kinds = [item["type"] for item in shown if item["type"] != "error"]
    assert kinds[-3:] == ["web_search", "command_execution", "agent_message"]
    first, searched, commanded, resumed = engine.prompts
    assert "Search the web" in first and "open_page" not in first
    assert commanded.startswith(searched)
    assert all("A figure of eight." in each for each in (searched, commanded, resumed))


def test_its_search_can_be_switched_off(codex, serve, engine):
    engine.says("Hello.")
    with Searxng() as searxng:
        codex(serve(web_search={"searxng": searxng.url}), "", "-c", 'web_search="disabled"')
    assert "Search the web" not in engine.prompts[0]


def test_with_live_search_it_opens_a_page(codex, serve, engine, monkeypatch):
    with Searxng() as searxng:
        url = f"{searxng.as_public_site(monkeypatch)}/hives"
        searxng.serves("/hives", "<p>Eleven hives.</p>")
        engine.calls("open_page", url=url)
        engine.calls("exec_command", cmd="echo done")
        engine.says("Eleven.")
        server = serve(web_search={"searxng": searxng.url})
        shown = codex(server, "", "-c", 'web_search="live"', message=f"Read {url}.")
    assert shown[-1]["text"] == "Eleven." and "Eleven hives." in engine.prompts[2]
