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
supports_websockets = {websockets}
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


@pytest.mark.parametrize("websockets", [False, True], ids=["http", "websocket"])
def test_codex_does_a_tool_round_trip(serve, engine, tmp_path, websockets):
    assert shutil.which("codex"), "Install Codex as this module's docstring says."
    engine.says("<think>Run it.</think>" + call("exec_command", cmd="echo $((6 * 7))rabbits"))
    engine.says("That is many.")
    server, parents = serve(), set()
    server.runtime.worker.observers.append(lambda state, _: parents.add(state.requested.parent))
    (tmp_path / ".codex").mkdir()
    config = CODEX_CONFIG.format(url=server.url, websockets=json.dumps(websockets))
    (tmp_path / ".codex" / "config.toml").write_text(config)
    lines = output_of(
        ["codex", "exec", "--strict-config", "--skip-git-repo-check", "--json", "Count rabbits."],
        cwd=tmp_path,
        env={"HOME": str(tmp_path), "PATH": os.environ["PATH"], "LOCAL_API_KEY": "none"},
    )
    *_, said, ended = map(json.loads, lines.splitlines())
    assert (said["item"]["text"], ended["type"]) == ("That is many.", "turn.completed")
    assert engine.prompts[1].startswith(engine.prompts[0] + "<think>\nRun it.")
    assert "42rabbits" in engine.prompts[1]
    # Only over a WebSocket does Codex continue by id.
    assert any(parents) == websockets
