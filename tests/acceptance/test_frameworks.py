"""A tool round trip with each client that is too large to be a dependency.

uv installs the Python ones, each in an environment of its own. Codex must be on PATH:
`npm install -g @openai/codex@0.177.4`.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.wire import call

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]

SCRIPTS = Path(__file__).parents[1] / "support" / "frameworks"
CODEX_CONFIG = """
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


def output_of(command, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("framework", "api"),
    [
        ("pydantic_ai", "responses"),
        ("pydantic_ai", "chat"),
        ("pydantic_ai", "messages"),
        ("langchain", "responses"),
        ("langchain", "chat"),
    ],
)
def test_a_framework_does_a_tool_round_trip(serve, engine, framework, api):
    engine.says("<think>Ask first.</think>" + call("weather", city="Oslo"))
    engine.says("Sunny.")
    server = serve(mode="chat", chat_template=None)
    command = ["uv", "run", "--script", SCRIPTS / f"{framework}_round_trip.py", server.url, api]
    quiet = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    assert output_of(command, env=os.environ | quiet).splitlines()[-1] == "Sunny."
    assert "sun over Oslo" in engine.prompts[1]
    # LangChain's Chat Completions messages have no place for reasoning.
    assert ("Ask first." in engine.prompts[1]) == ((framework, api) != ("langchain", "chat"))


def codex(server, home, setting, *flags):
    """Run Codex to its end, and return its answer."""
    assert shutil.which("codex"), "Install Codex as this module's docstring says."
    (home / ".codex").mkdir()
    config = CODEX_CONFIG.format(url=server.url, setting=setting)
    (home / ".codex" / "config.toml").write_text(config)
    lines = output_of(
        ["codex", "exec", "--strict-config", "--skip-git-repo-check", "--json", *flags, "Go."],
        cwd=home,
        env={"HOME": str(home), "PATH": os.environ["PATH"], "LOCAL_API_KEY": "none"},
    )
    *_, said, ended = map(json.loads, lines.splitlines())
    assert ended["type"] == "turn.completed"
    return said["item"]["text"]


@pytest.mark.parametrize("websockets", [False, True], ids=["http", "websocket"])
def test_codex_does_a_tool_round_trip(serve, engine, tmp_path, websockets):
    engine.says("<think>Run it.</think>" + call("exec_command", cmd="echo $((6 * 7))rabbits"))
    engine.says("That is many.")
    server, parents = serve(), set()
    server.runtime._launcher.observers.append(lambda state, *_: parents.add(state.requested.parent))
    assert (
        codex(server, tmp_path, f"supports_websockets = {json.dumps(websockets)}")
        == "That is many."
    )
    assert engine.prompts[1].startswith(engine.prompts[0] + "<think>\nRun it.")
    assert "42rabbits" in engine.prompts[1]
    assert any(parents) == websockets  # only over a WebSocket does Codex continue by id


def test_with_our_catalog_codex_patches_a_file(serve, engine, tmp_path):
    engine.calls("apply_patch", input="*** Begin Patch\n*** Add File: a.txt\n+hi\n*** End Patch\n")
    engine.says("Written.")
    server = serve()
    setting = f'model_catalog_url = "{server.url}/v1/models"'
    assert codex(server, tmp_path, setting, "--sandbox", "workspace-write") == "Written."
    assert (tmp_path / "a.txt").read_text() == "hi\n"
