"""The OpenAI Agents SDK, with only its base URL changed."""

import agents
import openai
import pytest
from agents.models.openai_responses import OpenAIResponsesWSModel
from pydantic import BaseModel

from orchestrator.testing import Reply
from tests.support.wire import call


@agents.function_tool(strict_mode=False)
def weather(city: str) -> str:
    """The weather in a city."""
    return f"sun over {city}"


@pytest.fixture
async def sdk(server):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        yield client


@pytest.mark.parametrize(
    "kind", [agents.OpenAIResponsesModel, OpenAIResponsesWSModel, agents.OpenAIChatCompletionsModel]
)
async def test_a_streamed_run_does_a_tool_round_trip(sdk, engine, kind):
    engine.says("<think>Ask.</think>" + call("weather", city="Oslo"))
    engine.says("Sunny.")
    model = kind("scripted", sdk)
    run = agents.Runner.run_streamed(agents.Agent("a", model=model, tools=[weather]), "Weather?")
    async for _ in run.stream_events():
        pass
    await model.close()
    assert run.final_output == "Sunny." and "sun over Oslo" in engine.prompts[1]


async def test_a_handoff_ends_in_structured_output(sdk, engine):
    class Place(BaseModel):
        city: str

    def reply(_):
        handed_over = "Take over." in engine.prompts[-1]
        return Reply('{"city": "Oslo"}' if handed_over else call("transfer_to_second"))

    engine.respond(reply)
    model = agents.OpenAIResponsesModel("scripted", sdk)
    second = agents.Agent("second", instructions="Take over.", model=model, output_type=Place)
    result = await agents.Runner.run(
        agents.Agent("first", model=model, handoffs=[second]), "Where?"
    )
    assert result.final_output == Place(city="Oslo")


@pytest.mark.parametrize("approve", [True, False])
async def test_a_hosted_mcp_call_runs_only_if_it_is_approved(sdk, engine, tools, approve):
    engine.calls("pay", amount=5)
    engine.says("Noted.")
    shop = agents.HostedMCPTool(
        tool_config=tools.spec | {"require_approval": "always"},
        on_approval_request=lambda _: {"approve": approve},
    )
    agent = agents.Agent("a", model=agents.OpenAIResponsesModel("scripted", sdk), tools=[shop])
    assert (await agents.Runner.run(agent, "Pay 5")).final_output == "Noted."
    assert tools.calls == [("pay", {"amount": 5})] * approve
    assert ("paid 5" if approve else "refused") in engine.prompts[1]
