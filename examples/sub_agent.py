"""An agent as another's tool. Its session names the call that started it."""

from orchestrator import Agent

translator = Agent(instructions="Translate the text into French.", temperature=0)
translate = translator.as_tool("translate", "Translate English text into French.")
agent = Agent(tools=[translate], temperature=0)

result = agent.run_sync("Use the tool to translate 'good morning'.")
print([call.output for call in result.calls])
print(result.text)
