"""OpenCode itself, set up as docs/clients.md says."""

import json

import pytest

from orchestrator.testing import Reply, ScriptedEngine
from tests.support.mcp_server import PNG
from tests.support.pdf import pdf
from tests.support.wire import call

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]

QUIET = {
    f"OPENCODE_DISABLE_{what}": "1"
    for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
}
QUIET["npm_config_offline"] = "true"  # or it fetches its kit for plugins at every first start
PROVIDERS = ["@ai-sdk/openai-compatible", "@ai-sdk/openai", "@ai-sdk/anthropic"]


@pytest.fixture(params=PROVIDERS, ids=["chat", "responses", "messages"])
def opencode(request, npm_install, run_client):
    """Give OpenCode one message, and return its answer."""
    program = min(npm_install("opencode-ai@1.19.5").glob("opencode-*/bin/opencode"))

    def ask(server, message, errors=()):
        model = {
            "reasoning": True,
            "limit": {"context": 131072, "output": 16384},
            "modalities": {"input": ["text", "image", "pdf"], "output": ["text"]},
        }
        provider = {
            "npm": request.param,
            "options": {"baseURL": f"{server.url}/v1", "apiKey": "none"},
            "models": {"scripted": model},
        }
        config = {
            "model": "orchestrator/scripted",
            "provider": {"orchestrator": provider},
            "share": "disabled",
        }
        # With a title given, no request for one races the script.
        command = [program, "run", "--pure", "--format=json", "--title=Test", message]
        environment = QUIET | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}
        # It ends with status 1 after any error, even one that it got over.
        output = run_client(*command, status=1 if errors else 0, **environment)
        events = [json.loads(line) for line in output.splitlines()]
        assert [event["error"]["name"] for event in events if "error" in event] == list(errors)
        return [event["part"]["text"] for event in events if event["type"] == "text"][-1]

    return ask


def test_it_edits_a_file_and_reads_a_pdf_and_an_image(opencode, serve, engine, project):
    file = project / "notes.txt"
    file.write_text("ten hives\n")
    (project / "invoice.pdf").write_bytes(pdf("Total due: 417 crowns"))
    (project / "dot.png").write_bytes(PNG)
    engine.says("<think>Read it first.</think>" + call("read", filePath=str(file)))
    engine.calls("edit", filePath=str(file), oldString="ten", newString="eleven")
    engine.calls("read", filePath=str(project / "invoice.pdf"))
    engine.calls("read", filePath=str(project / "dot.png"))
    engine.says("All done.")
    assert opencode(serve(), "Go.") == "All done."
    assert file.read_text() == "eleven hives\n"
    assert engine.prompts[1].startswith(engine.prompts[0] + "<think>\nRead it first.")
    assert "ten hives" in engine.prompts[1]
    assert "Total due: 417 crowns" in engine.prompts[3] and "%PDF" not in engine.prompts[3]
    assert "data:image/png;base64," in json.dumps(engine.requests[4]["messages"])


def test_it_compacts_when_the_prompt_is_too_long(opencode, serve, project):
    pages = [project / f"page{number}.txt" for number in range(3)]
    for page in pages:
        page.write_text(f"{page.stem} buzz buzz buzz buzz buzz buzz\n" * 500)
    steps = iter([*(call("read", filePath=str(page)) for page in pages), "All read."])
    with ScriptedEngine(context_length=20_000) as engine:
        engine.respond(lambda body: Reply(next(steps) if body.get("tools") else "We keep bees."))
        server = serve(engine=engine.url, mode="chat", chat_template=None)
        assert opencode(server, "Read every page.", ["ContextOverflowError"]) == "All read."
        assert "We keep bees." in engine.prompts[-1]
