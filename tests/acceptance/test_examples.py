import ast
import asyncio
import inspect
import json
import re
import runpy
import shutil
import sys
from importlib.metadata import version

import openai
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from typer.testing import CliRunner

from orchestrator import App, cli
from orchestrator.sdk.arguments import AppArguments
from orchestrator.settings import Settings
from orchestrator.testing import Reply, tool_call
from tests.support.programs import ROOT, Programs

EXAMPLES = ROOT / "examples"


@pytest.fixture
def programs(engine, tmp_path, monkeypatch):
    programs = Programs(engine, tmp_path)
    for name, value in programs.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return programs


@pytest.fixture
def example(programs, monkeypatch, capfd):
    """Run one in this process, which is quicker, and return what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capfd.readouterr().out

    return run


def test_every_example_is_listed_and_tested():
    listed, tests = (EXAMPLES / "README.md").read_text(), inspect.getsource(inspect.getmodule(run))
    tests += (ROOT / "tests/acceptance/test_long_job.py").read_text()
    for path in EXAMPLES.glob("*.py"):
        assert f"({path.name})" in listed and f'"{path.name}"' in tests


def test_functions_prints_only_its_own_lines_and_exits_cleanly(programs, engine):
    for celsius in (20, 30):
        engine.calls("convert", celsius=celsius)
        engine.says(f"Converted {celsius}.")
    done = programs.run("-W", "error", EXAMPLES / "functions.py")
    assert done.stdout == "Converted 20.\nConverted 30.\n[('convert', {'celsius': 30}, '86.0')]\n"
    assert done.stderr == ""
    assert not (programs.folder / "log.db-wal").exists()  # SQLite was closed


def test_policy(example, engine):
    engine.calls("query", sql="SELECT * FROM customers")
    engine.calls("query", sql="DROP TABLE customers")
    engine.says("I listed them.")
    assert example("policy.py").splitlines() == [
        "completed Ada, [hidden], [hidden]",
        "denied Not run. The guard 'deny_drops' denied this call. "
        "Tables may not be dropped or emptied.",
    ]
    assert "ada@example.com" not in engine.prompts[-1]


def test_mcp_tools(example, engine, tools):
    engine.calls("add", a=1, b=2)
    engine.says("Three.")
    assert example("mcp_tools.py", tools.url) == "add {'a': 1, 'b': 2} -> 3\nThree.\n"


def test_streaming(example, engine):
    engine.calls("temperature", city="Oslo")
    engine.says("Cold.")
    assert "[temperature: It is 3 degrees in Oslo.]\nCold.\ncompleted" in example("streaming.py")


def test_typed_output(example, engine):
    engine.says('{"name": "Ada", "age": 36}')
    engine.says('{"name": "Grace", "age": 85}')
    assert example("typed_output.py") == """Ada 37\nincomplete '{"name": "Gr'\n"""


def test_sub_agent(example, engine):
    engine.calls("translate", input="good morning")
    engine.says("bonjour")
    engine.says("It is bonjour.")
    assert example("sub_agent.py") == "['bonjour']\nIt is bonjour.\n"


def test_approval_is_given_by_another_process(example, programs, engine):
    engine.calls("pay", amount=120)
    engine.says("Done.")
    paused = example("approval.py")
    assert "Paying" not in paused
    done = programs.run(EXAMPLES / "approval.py", *paused.split()[-2:])
    assert done.stdout == "Paying 120.\nDone.\n"


def test_a_crash_in_a_call_is_resumed_without_a_second_call(programs, engine, database):
    engine.calls("pay", amount=120)
    engine.says("Please check your account.")
    done = programs.run(EXAMPLES / "crash_and_resume.py", ORCHESTRATOR_DATABASE=database)
    assert done.stderr == "Paying 120.\n"
    assert re.fullmatch("pay failed Outcome unknown.*\nPlease check your account.\n", done.stdout)
    assert "Pay 120 euros." in engine.prompts[1] and "Outcome unknown" in engine.prompts[1]


def test_the_example_tests_pass(programs, tmp_path_factory):
    module = runpy.run_path(str(EXAMPLES / "testing_an_agent.py"))
    tests = [test for name, test in module.items() if name.startswith("test_")]
    assert len(tests) == 2
    for test in tests:
        test(tmp_path_factory.mktemp("example"))


def test_the_server_mounts_in_fastapi(programs, engine):
    app = runpy.run_path(str(EXAMPLES / "mounted.py"))["app"]
    engine.says("Hello.")
    with TestClient(app, base_url="http://localhost") as http:
        client = openai.OpenAI(base_url="http://localhost/llm/v1", api_key="-", http_client=http)
        with client.responses.stream(model="scripted", input="Hi") as stream:
            response = stream.get_final_response()
        assert client.responses.retrieve(response.id).output_text == "Hello."
        assert http.get("/hello").json() == "Hello."
        assert http.get("/llm/health").status_code == 200


def test_the_support_desk_hands_off_and_asks_about_large_refunds(programs, engine):
    desk = runpy.run_path(str(EXAMPLES / "support.py"))
    engine.calls("transfer_to_billing")
    engine.calls("refund", amount=20)
    engine.says("Refunded 20.")
    engine.calls("refund", amount=500)
    engine.says("Refunded 500.")
    with TestClient(desk["app"], headers={"user": "ada"}) as http:

        def post(path, **given):
            lines = http.post(path, **given).text.split("\n\n")[:-1]
            return [json.loads(line.removeprefix("data: ")) for line in lines]

        events = post("/chat", json={"text": "Refund 20."})
        assert [each["agent"] for each in events if each["type"] == "handed_off"] == ["billing"]
        assert "".join(each.get("text", "") for each in events) == "Refunded 20."
        session = {"session": events[-1]["result"]["id"]}
        paused = post("/chat", json={"text": "And 500."}, params=session)[-1]["result"]
        assert paused["approvals"][0]["arguments"] == {"amount": 500}
        assert desk["balances"] == {"ada": 20}
        done = http.post(f"/staff/approvals/{paused['id']}", params={"approve": True})
    assert done.json()["text"] == "Refunded 500."
    assert desk["balances"] == {"ada": 520} and "refunds of ada" in engine.prompts[-1]


def test_a_mounted_server_says_when_its_lifespan_was_forgotten(programs):
    llm = App()
    with TestClient(Starlette(routes=[Mount("/llm", llm)])) as http:
        reply = http.get("/llm/v1/models")
    assert reply.status_code == 503 and "lifespan" in reply.json()["error"]["message"]
    with TestClient(llm, base_url="http://localhost") as http:
        assert http.get("/v1/models").json()["data"][0]["id"] == "scripted"


def obliging(body):
    """A model that uses the first function once for each question, and then answers."""
    arguments = {"convert": {"celsius": 20}, "pay": {"amount": 120}, "translate": {"input": "Hi"}}
    offered = [tool["function"]["name"] for tool in body.get("tools", ())]
    if offered and offered[0] in arguments and body["messages"][-1]["role"] == "user":
        return Reply(tool_call(offered[0], **arguments[offered[0]]))
    return Reply('{"name": "Ada", "age": 36}' if "response_format" in body else "It is 68.")


@pytest.mark.parametrize("page", ["README.md", "docs/sdk.md"])
def test_every_python_block_of_the_manual_runs(page, programs, engine, tools, capfd):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    engine.respond(obliging)
    names = {"__name__": "__main__"}
    for block in blocks:
        block = block.replace("http://localhost:8000", engine.url)
        run(block.replace("http://localhost:9000/mcp", tools.url), page, names)
    assert re.search(r"It is 68\. resp_\w+ completed", capfd.readouterr().out)
    assert "68.0" in engine.prompts[1] and "Answer pong." in engine.prompts[1]


def test_the_page_on_teams_runs(programs, engine, capfd):
    engine.calls("clerk", input="The rent.")
    engine.calls("pay", amount=120)
    engine.respond(lambda _: Reply("Done."))
    names = {}
    page = (ROOT / "docs/teams.md").read_text()
    for block in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
        run(block.replace("http://localhost:8000", engine.url), "docs/teams.md", names)
    assert "'amount': 120" in capfd.readouterr().out and "Paid." in engine.prompts[2]
    assert names["result"].text == "Done."


def run(source, page, names):
    """As a notebook would: later blocks see earlier names, and may await."""
    outcome = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(outcome):
        asyncio.run(outcome)


def test_importing_the_package_loads_nothing_heavy(programs):
    code = """if True:
        import sys, orchestrator
        assert not {"pydantic", "asyncio", "msgspec"} & sys.modules.keys()
        from orchestrator import Agent, MCPServer
        import orchestrator.cli
        print(*{"sqlalchemy", "aiohttp", "mcp", "starlette", "jinja2", "rich"} & sys.modules.keys())
        import orchestrator.server.process
        unused = "aiohttp mcp json5 jwt opentelemetry httpx2 jsonschema regex structlog"
        print(*sys.modules.keys() & unused.split())
    """
    assert programs.run("-c", code).stdout == "\n\n"


def test_every_public_name_resolves():
    import orchestrator

    assert all(getattr(orchestrator, name) for name in orchestrator.__all__)
    assert not hasattr(orchestrator, "Agnet")


MISUSE = """
from typing import assert_type
from orchestrator import Agent, App, Context, Finished
from orchestrator import Agnet  # type: ignore[attr-defined]

def instructions(ctx: Context[int]) -> str:
    return str(assert_type(ctx.deps, int))

async def main() -> None:
    assert_type((await Agent().run("Hi")).output, str)
    assert_type(Agent(output_type=list[int]).run_sync("Hi").output, list[int])
    assert_type(Agent(output_type=int | list[int]).run_sync("Hi").output, int | list[int])
    async for event in Agent(output_type=int).stream("Hi"):
        if isinstance(event, Finished):
            assert_type(event.result.output, int)
    billing = Agent(name="billing", output_type=int, temperature=0, max_iterations=3)
    triage: Agent[str | int] = Agent(name="triage", handoffs=[billing])
    App(agents={"support": triage}, database="sqlite:///log.db")
    await Agent(instructions=instructions).run("Hi", deps=7)
    await Agent(instructions=instructions).run("Hi", deps="7")  # type: ignore[arg-type]
    await Agent().run("Hi", temprature=0)  # type: ignore[call-arg]
    Agent(temprature=0)  # type: ignore[call-arg]
    Agent(mode="fast")  # type: ignore[arg-type]
    App(prot=80)  # type: ignore[call-arg]
    Agent(tools=["convert"])  # type: ignore[list-item]
"""


def test_users_programs_pass_strict_mypy_and_pyright_and_their_mistakes_do_not(programs):
    """Both report an `ignore` that is not needed."""
    (programs.folder / "misuse.py").write_text(MISUSE)
    files = ["misuse.py", *(shutil.copy(path, programs.folder) for path in EXAMPLES.glob("*.py"))]
    strict = {"typeCheckingMode": "strict", "reportUnnecessaryTypeIgnoreComment": True}
    (programs.folder / "pyrightconfig.json").write_text(json.dumps(strict))
    done = programs.run(
        *("-m", "pyright", "--pythonpath", sys.executable, *files),
        PYRIGHT_PYTHON_IGNORE_WARNINGS="1",  # or it asks PyPI for a newer version
    )
    assert done.stdout.startswith("0 errors, 0 warnings")
    options = ["--strict", "--follow-imports=silent", "--cache-dir", ROOT / ".mypy_cache/examples"]
    done = programs.run("-m", "mypy", *options, "misuse.py", *EXAMPLES.glob("*.py"))
    assert "Success" in done.stdout


def test_every_setting_is_a_typed_argument():
    assert AppArguments.__optional_keys__ | {"engine"} == Settings.model_fields.keys()


def test_the_command_knows_its_version():
    printed = CliRunner().invoke(cli.app, ["--version"]).stdout
    assert printed == f"orchestrator {version('responses-orchestrator')}\n"
