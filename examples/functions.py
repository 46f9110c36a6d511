"""A tool is a typed function with a docstring."""

from orchestrator import Agent


def convert(celsius: float) -> float:
    """Convert a temperature to Fahrenheit.

    Args:
        celsius: The temperature in degrees Celsius.
    """
    return celsius * 1.8 + 32


agent = Agent(tools=[convert], temperature=0)

first = agent.run_sync("Convert 20 degrees Celsius to Fahrenheit.")
print(first.text)

second = agent.run_sync("And 30 degrees Celsius?", session=first.id)
print(second.text)
print([(call.name, call.arguments, call.output) for call in second.calls])
