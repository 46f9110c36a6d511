# /// script
# dependencies = ["langchain-openai==1.8.11"]
# ///
"""One streamed tool round trip with LangChain. Arguments: the server's URL, and the API."""

import sys

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"sun over {city}"


url, api = sys.argv[1:]
model = ChatOpenAI(
    model="scripted",
    base_url=f"{url}/v1",
    api_key="none",
    use_responses_api=api == "responses",
    streaming=True,
).bind_tools([weather])
messages = [HumanMessage("Weather in Oslo?")]
messages.append(asked := model.invoke(messages))
messages += map(weather.invoke, asked.tool_calls)
print(model.invoke(messages).text)
