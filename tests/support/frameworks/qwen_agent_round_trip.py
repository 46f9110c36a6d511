"""One tool round trip with Qwen-Agent. Arguments: the server's URL, and "default" or "native"."""

import json
import sys

from qwen_agent.agents import Assistant
from qwen_agent.tools.base import BaseTool

url, calling = sys.argv[1:]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Weather(BaseTool):
    name = "weather"
    description = "The weather in a city."
    parameters = CITY

    def call(self, params, **_):
        return f"sun over {json.loads(params)['city']}"


model = {"model": "scripted", "model_server": f"{url}/v1", "api_key": "none"}
if calling == "native":
    model["generate_cfg"] = {"use_raw_api": True}
agent = Assistant(llm=model, function_list=[Weather()])
*_, messages = agent.run([{"role": "user", "content": "Weather in Oslo?"}])
print(json.dumps(messages))
