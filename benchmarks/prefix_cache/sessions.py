"""What is said in each session, apart from any API. The same text is made on every run.

Each thought and result begins with a tag such as `[thought 12]`, by which a prompt that has lost
it is noticed.
"""

import random
from dataclasses import dataclass, field
from itertools import count

from benchmarks.storage.text import Text


@dataclass
class Call:
    name: str
    arguments: dict
    result: str
    loads: dict | None = None  # the definition of a deferred tool, which is then the result


@dataclass
class Step:
    """One generation, and the results of its calls."""

    reasoning: str
    text: str
    calls: list[Call]
    note: str = ""  # a system message after the results


@dataclass
class Turn:
    question: list[str]  # its blocks
    steps: list[Step]
    note: str = ""  # a system or developer message beside the question


@dataclass
class Session:
    instructions: list[str]
    tools: list[dict]  # each has a name, a description and parameters
    turns: list[Turn] = field(default_factory=list)
    keeps_reasoning: bool = False  # the client asks for that of all turns to be shown


class Writer:
    def __init__(self):
        self.random = random.Random(0)
        self._text = Text()
        self._numbers = count()

    def text(self, least, most=None):
        return self._text.of_size(self.random.randint(least, most or least))

    def tagged(self, kind, least, most):
        return f"[{kind} {next(self._numbers)}] {self.text(least, most)}"

    def path(self):
        return f"/home/project/src/module_{self.random.randrange(40)}.py"

    def tool(self, name, size, /, **parameters):
        """A parameter is given as its type, or as its default."""
        properties = {
            key: {"description": self.text(60)}
            | ({"type": kind} if isinstance(kind, str) else {"type": "boolean", "default": kind})
            for key, kind in parameters.items()
        }
        schema = {"type": "object", "properties": properties, "required": list(parameters)[:1]}
        return {"name": name, "description": self.text(size), "parameters": schema}

    def call(self, name, longest_result, **arguments):
        return Call(name, arguments, self.tagged("result", longest_result // 8, longest_result))

    def step(self, calls):
        remark = self.text(40, 120) if self.random.random() < 0.4 else ""
        return Step(self.tagged("thought", 100, 700), remark, calls)

    def steps(self, make_call):
        """Up to four rounds of up to three calls, and an answer."""
        rounds = self.random.choice((0, 1, 2, 2, 3, 4))
        widths = self.random.choices((1, 2, 3), (7, 2, 1), k=rounds)
        steps = [self.step([make_call() for _ in range(width)]) for width in widths]
        answer = f"{self.text(150, 600)} ({next(self._numbers)})"
        return [*steps, Step(self.tagged("thought", 100, 700), answer, [])]


def claude_code(turns):
    write = Writer()
    tools = [
        write.tool("Agent", 5000, prompt="string", description="string"),
        write.tool("Bash", 3500, command="string", timeout="integer", description="string"),
        write.tool(
            "Edit",
            500,
            file_path="string",
            old_string="string",
            new_string="string",
            replace_all=False,
        ),
        write.tool("Read", 1500, file_path="string", offset="integer", limit="integer"),
        write.tool("ToolSearch", 1200, query="string"),
        *(write.tool(f"Unused{number}", 3500, name="string") for number in range(5)),
        write.tool("Write", 400, file_path="string", content="string"),
    ]
    fetch = write.tool("WebFetch", 800, url="string", prompt="string")

    def call():
        match write.random.choice(("Read", "Read", "Bash", "Bash", "Edit", "Edit", "Write")):
            case "Read":
                return write.call("Read", 3000, file_path=write.path(), limit=80)
            case "Bash":
                command = write.text(20, 120)
                return write.call("Bash", 1200, command=command, description=write.text(30))
            case "Edit":
                old, new = write.text(80, 500), write.text(80, 700)
                return write.call(
                    "Edit", 160, file_path=write.path(), old_string=old, new_string=new
                )
            case _:
                return write.call(
                    "Write", 160, content=write.text(400, 2000), file_path=write.path()
                )

    def reminder():
        return f"<system-reminder>\n{write.text(200, 500)}\n</system-reminder>"

    session = Session([write.text(60), write.text(7400)], tools, keeps_reasoning=True)
    for number in range(turns):
        turn = Turn([write.text(60, 500)], write.steps(call))
        if number % 5 == 0:
            turn.question.insert(0, reminder())
        if number == 0:
            turn.note = write.text(9000)  # the environment
        if number % 6 == 3 and turn.steps[0].calls:
            turn.steps[-2].note = reminder()
        if number == turns // 2:
            search = Call("ToolSearch", {"query": "select:WebFetch"}, "", loads=fetch)
            page = write.call("WebFetch", 2000, url="https://example.com/", prompt=write.text(60))
            turn.steps[:0] = [write.step([search]), write.step([page])]
        session.turns.append(turn)
    return session


def codex(turns):
    write = Writer()
    tools = [
        write.tool("exec_command", 1500, cmd="string", workdir="string", yield_time_ms="integer"),
        write.tool("apply_patch", 600, input="string"),
        *(write.tool(f"unused_{number}", 2200, name="string") for number in range(6)),
    ]

    def call():
        if write.random.random() < 0.7:
            command = write.text(20, 120)
            return write.call("exec_command", 2400, cmd=command, yield_time_ms=1000)
        lines = "".join(f"+{line}\n" for line in write.text(200, 1200).splitlines())
        patch = f"*** Begin Patch\n*** Add File: {write.path()}\n{lines}*** End Patch\n"
        return write.call("apply_patch", 160, input=patch)

    session = Session([write.text(17000), write.text(3800)], tools)
    for number in range(turns):
        # Codex tells the model when the user has changed its permissions or its mode.
        note = write.text(500) if number % 20 == 10 else ""
        session.turns.append(Turn([write.text(60, 500)], write.steps(call), note))
    session.turns[0].question.insert(0, write.text(1000))  # the environment
    return session


def mcp_agent(turns):
    write = Writer()
    tools = [
        write.tool("search_tickets", 400, query="string", limit="integer"),
        write.tool("add_comment", 300, ticket="integer", body="string"),
        *(write.tool(f"unused_{number}", 400, name="string") for number in range(8)),
    ]
    tickets = count(1000)

    def call():
        if write.random.random() < 0.7:
            return write.call("search_tickets", 2400, query=write.text(20, 80), limit=5)
        return write.call("add_comment", 160, ticket=next(tickets), body=write.text(100, 600))

    session = Session([write.text(2000)], tools)
    session.turns = [Turn([write.text(60, 500)], write.steps(call)) for _ in range(turns)]
    return session
