"""The answer as a pydantic model. A run that falls short of one raises; it never looks like one."""

from pydantic import BaseModel

from orchestrator import Agent, NoAnswer


class Person(BaseModel):
    name: str
    age: int


agent = Agent(instructions="Extract the person.", output_type=Person, temperature=0)

person = agent.run_sync("Ada is 36 years old.").output
print(person.name, person.age + 1)

try:
    print(agent.run_sync("Grace is 85 years old.", max_output_tokens=3).output)
except NoAnswer as error:
    print(error.result.status, repr(error.result.partial_text))
