"""Claude Code itself, set up as docs/clients.md says."""

import base64
import json
import re

import pytest

from orchestrator.testing import CHATML, Reply, ScriptedEngine
from tests.support.mcp_server import PNG
from tests.support.pdf import pdf
from tests.support.searxng import Searxng
from tests.support.searxng import page as result
from tests.support.wire import call

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]

SETTINGS = {
    "ANTHROPIC_AUTH_TOKEN": "none",
    "ANTHROPIC_MODEL": "scripted",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL": "scripted",
    "ANTHROPIC_DEFAULT_SONNET_MODEL": "scripted",
    "ANTHROPIC_DEFAULT_OPUS_MODEL": "scripted",
    "ANTHROPIC_DEFAULT_FABLE_MODEL": "scripted",
    "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
QUIET = {"DISABLE_TELEMETRY": "1", "DISABLE_ERROR_REPORTING": "1", "DISABLE_AUTOUPDATER": "1"}
SUMMARY = "<summary>The user keeps bees.</summary>"
LEVELS = """
{%- set effort = reasoning_effort | default("low") -%}
{%- if effort not in ["low", "medium", "xhigh"] -%}
  {{ raise_exception("Unknown effort") }}
{%- endif -%}
Effort: {{ effort }}
"""


@pytest.fixture
def claude(npm_install, run_client):
    """Give Claude Code one message, and return its answer."""
    modules = npm_install("@anthropic-ai/claude-code@2.1.358")
    program = min(modules.glob("@anthropic-ai/claude-code-*/claude"))

    def ask(server, message, *flags, denied=()):
        environment = SETTINGS | QUIET | {"ANTHROPIC_BASE_URL": server.url}
        command = [program, "-p", message, "--output-format=json", *flags]
        result = json.loads(run_client(*command, status=1 if denied else 0, **environment))
        assert [denial["tool_name"] for denial in result["permission_denials"]] == list(denied)
        return result["result"]

    return ask


def test_it_edits_a_file_and_each_prompt_extends_the_last(claude, server, engine, project):
    file = project / "tags.py"
    file.write_text('OPEN = "<think>"  # größer\n')
    engine.says("<think>Read it first.</think>" + call("Read", file_path=str(file)))
    # It sends these back in another order, and with `replace_all`.
    edit = call("Edit", file_path=str(file), new_string='\t"<plan>"', old_string='"<think>"')
    engine.says(edit)
    engine.says("Renamed.")
    assert claude(server, "Rename the tag.", "--permission-mode=acceptEdits") == "Renamed."
    assert file.read_text() == 'OPEN = \t"<plan>"  # größer\n'
    first, second, third = engine.prompts
    assert 'OPEN = "<think>"  # größer' in second
    assert second.startswith(first + "<think>\nRead it first.")
    assert third.startswith(second + edit.partition("<think>")[0])  # chat mode shields the tag


def test_it_reads_an_image(claude, server, engine, project):
    (project / "dot.png").write_bytes(PNG)
    engine.calls("Read", file_path=str(project / "dot.png"))
    engine.says("It is red.")
    assert claude(server, "Which colour?") == "It is red."
    image = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert image in json.dumps(engine.requests[1]["messages"])
    assert image not in engine.prompts[1]  # as an image, and not as text


def test_a_model_that_takes_no_images_gets_a_note(claude, serve, engine, project):
    (project / "dot.png").write_bytes(PNG)
    engine.calls("Read", file_path=str(project / "dot.png"))
    engine.says("I cannot see it.")
    assert claude(serve(images=False), "Which colour?") == "I cannot see it."
    assert "left out: this model takes text only" in engine.prompts[1]


def test_it_reads_a_pdf_and_the_conversation_goes_on(claude, server, engine, project):
    (project / "invoice.pdf").write_bytes(pdf("Total due: 417 crowns"))
    engine.calls("Read", file_path=str(project / "invoice.pdf"))
    engine.says("It is 417.")
    engine.says("In crowns.")
    assert claude(server, "How much?") == "It is 417."
    assert claude(server, "In what?", "--continue") == "In crowns."
    assert ["Total due: 417 crowns" in prompt for prompt in engine.prompts] == [False, True, True]
    assert "%PDF" not in engine.prompts[-1]


@pytest.mark.parametrize("model", [{}, {"model": "haiku"}], ids=["inherited", "haiku"])
def test_it_uses_a_sub_agent(claude, server, engine, project, model):
    (project / "hives.txt").write_text("eleven hives\n")
    task = {"description": "Count hives", "prompt": "Count the hives.", "run_in_background": False}
    engine.calls("Agent", subagent_type="general-purpose", **task, **model)
    engine.calls("Read", file_path=str(project / "hives.txt"))
    engine.says("I counted 11.")
    engine.says("You have 11.")
    assert claude(server, "Ask a colleague.") == "You have 11."
    _, briefed, informed, resumed = engine.prompts
    assert "Count the hives." in briefed and "Ask a colleague." not in briefed
    assert "eleven hives" in informed
    assert "I counted 11." in resumed and "eleven hives" not in resumed


def test_it_compacts_when_told_to(claude, server, engine):
    for reply in ("Noted.", SUMMARY, "Bees."):
        engine.says(reply)
    claude(server, "My hives are in Tromsø.")
    claude(server, "/compact", "--continue")
    assert claude(server, "What do I keep?", "--continue") == "Bees."
    _, summarising, after = engine.prompts
    assert "Tromsø" in summarising
    assert "The user keeps bees." in after and "Tromsø" not in after


def test_it_compacts_when_our_usage_nears_the_context_length(claude, server, engine):
    engine.says("Noted.")
    engine.says("Go on.", usage=(125_000, 5, 100_000))
    engine.says(SUMMARY)
    engine.says("Bees.")
    claude(server, "My hives are in Tromsø.")
    claude(server, "There is more.", "--continue")
    assert claude(server, "What do I keep?", "--continue") == "Bees."
    assert "The user keeps bees." in engine.prompts[-1] and "Tromsø" not in engine.prompts[-1]


@pytest.mark.parametrize("template", [CHATML, None], ids=["raw", "chat"])
def test_it_compacts_when_the_prompt_is_too_long(claude, serve, template):
    with ScriptedEngine(context_length=40_000) as engine:
        mode = "raw" if template else "chat"
        server = serve(engine=engine.url, chat_template=template, mode=mode)
        for reply in ("Noted.", "Go on.", SUMMARY, "Bees."):
            engine.says(reply)
        claude(server, "My hives are in Tromsø. " + "buzz " * 14_000)
        claude(server, "There is more.", "--continue")
        assert claude(server, "What do I keep? " + "hum " * 15_000, "--continue") == "Bees."
        assert "The user keeps bees." in engine.prompts[-1] and "Tromsø" not in engine.prompts[-1]


def test_it_compacts_in_the_middle_of_a_long_task(claude, serve, project):
    """The request for a summary is longer still, so it must be cut down until it fits."""
    pages = [project / f"page{number}.txt" for number in range(24)]
    for page in pages:
        page.write_text(f"{page.stem} buzz buzz buzz buzz buzz buzz\n" * 100)
    steps = iter([*(call("Read", file_path=str(page)) for page in pages), "All read."])

    def model(body):
        summarising = "<summary>" in body["messages"][-1]["content"]
        return Reply(SUMMARY if summarising else next(steps))

    with ScriptedEngine(context_length=32_000) as engine:
        engine.respond(model)
        server = serve(engine=engine.url, mode="chat", chat_template=None)
        assert claude(server, "Read every page.") == "All read."
        assert "The user keeps bees." in engine.prompts[-1] and "page23 buzz" in engine.prompts[-1]


def test_its_default_effort_becomes_one_that_the_template_takes(claude, serve, engine, tmp_path):
    template = tmp_path / "levels.jinja"
    template.write_text(LEVELS + CHATML.read_text())
    engine.says("Hello.")
    assert claude(serve(chat_template=template), "Hello.") == "Hello."
    assert engine.prompts[0].startswith(("Effort: medium", "Effort: xhigh"))


def test_in_auto_mode_it_works_and_runs_nothing_unchecked(claude, server, engine, project):
    """Auto mode, the default at a terminal, asks for `safeguards`, which we do not have."""
    engine.calls("Bash", command="python3 -c \"open('made', 'w')\"")
    engine.says("It needs your approval.")
    answer = claude(server, "Make it.", "--permission-mode=auto", denied=["Bash"])
    assert answer == "It needs your approval."
    assert not (project / "made").exists()


@pytest.mark.parametrize("outage", [False, True], ids=["found", "outage"])
def test_it_searches_the_web(claude, serve, engine, outage):
    engine.calls("ToolSearch", query="select:WebSearch", max_results=1)
    engine.calls("WebSearch", query="bee dance", blocked_domains=["wasps.example"])
    engine.calls("web_search", query="how bees dance")
    engine.says("They waggle [S1].")
    engine.says("In eights.")
    with Searxng() as searxng:
        bees = result("https://bees.example/dance", "Dances", "A figure of eight.")
        searxng.finds(result("https://wasps.example/"), bees)
        searxng.status = 502 if outage else 200
        server = serve(web_search={"searxng": searxng.url})
        assert claude(server, "Search.", "--allowedTools=WebSearch") == "In eights."
    assert searxng.queries == ["how bees dance"]
    told = engine.prompts[4].rpartition("<tool_response>")[2]
    if outage:
        assert "unavailable" in told
    else:
        assert "A figure of eight." in engine.prompts[3]
        assert bees["url"] in told and "They waggle" in told and "wasps" not in told


def test_its_web_search_fails_rather_than_show_what_the_model_made_up(claude, server, engine):
    engine.calls("ToolSearch", query="select:WebSearch", max_results=1)
    engine.calls("WebSearch", query="bees")
    engine.says("I cannot search.")
    assert claude(server, "Search.", "--allowedTools=WebSearch") == "I cannot search."
    assert len(engine.prompts) == 3
    assert "web_search" in engine.prompts[2].rpartition("<tool_response>")[2]


def test_it_loads_a_deferred_tool_and_raw_mode_keeps_the_prompts_head(claude, server, engine):
    engine.calls("ToolSearch", query="select:CronList", max_results=1)
    engine.calls("CronList")
    engine.says("Nothing is planned.")
    assert claude(server, "What is planned?") == "Nothing is planned."
    first, loaded, called = engine.prompts
    definition = re.compile(r'"name": ?"CronList", ?"description"')
    assert definition.search(loaded) and not definition.search(first)
    if server.settings.mode != "chat":  # there the engine reads only calls of the tools it is sent
        assert loaded.startswith(first)
    assert "No scheduled jobs" in called


def test_it_answers_in_a_schema(claude, server, engine):
    schema = {"type": "object", "properties": {"hives": {"type": "integer"}}, "required": ["hives"]}
    engine.calls("StructuredOutput", hives=11)
    engine.says("Done.")
    answer = claude(server, "Count.", "--json-schema", json.dumps(schema))
    assert json.loads(answer) == {"hives": 11}
