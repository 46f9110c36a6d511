"""CPU time of the parser for each 4-character delta, in every format.

    uv run python -m benchmarks.parsing [FORMAT ...]

Each figure is the best of several runs, and includes making and closing the parser. Exits with 1 if
a delta costs more than 3 µs, or if a large argument costs much more for each byte than a small one.
"""

import json
import sys
import time
import timeit

from orchestrator.parsing import Parser, format_names, get_format
from tests.support.spelling import schema_of, write_calls

DELTA = 4
BUDGET_MICROSECONDS = 3.0
MAX_GROWTH = 1.5  # leaves room for a noisy machine; quadratic time would give 100

PROSE = "The ferry leaves at 06:40 if the draft is < 4 m [1], and an hour later otherwise.\n"
CODE = (
    'def fits(a, b):\n    if a < b and b > 0:\n        return {"ok": [a, "}"]}\n    print("no")\n'
)


def repeated(text: str, size: int) -> str:
    return (text * (size // len(text) + 1))[:size]


def microseconds_per_delta(name: str, output: str, arguments: dict | None, thinking: bool) -> float:
    tools = [{"name": "write", "parameters": schema_of(arguments or {})}]
    deltas = [output[i : i + DELTA] for i in range(0, len(output), DELTA)]

    def run() -> Parser:
        parser = Parser(name, tools, thinking)
        for delta in deltas:
            parser.feed(delta)
        parser.close("stop")
        return parser

    parsed = [json.loads(call.arguments) for call in run().calls]
    assert parsed == ([arguments] if arguments else []), f"{name} misread its input"
    repeat = 3 if len(output) > 500_000 else 15
    best = min(timeit.repeat(run, timer=time.process_time, number=1, repeat=repeat))
    return best / len(deltas) * 1e6


def in_prose(name: str, thinking: bool) -> float:
    start = "" if thinking else get_format(name).answer_start
    return microseconds_per_delta(name, start + repeated(PROSE, 10_000), None, thinking)


def in_arguments(name: str, arguments: dict) -> float:
    return microseconds_per_delta(name, write_calls(name, [("write", arguments)]), arguments, False)


def main(names: list[str]) -> int:
    rows = [{"id": n, "port": "Brest", "open": True, "tides": [6.4, 18.9]} for n in range(150)]
    print("| µs per delta | text | reasoning | 10 KB of code | 1 MB of code | 150 objects |")
    print("| --- | --- | --- | --- | --- | --- |")
    failed = []
    for name in names:
        small, large = (in_arguments(name, {"body": repeated(CODE, n)}) for n in (10**4, 10**6))
        figures = [in_prose(name, False), in_prose(name, True), small, large]
        figures.append(in_arguments(name, {"rows": rows}))
        print(f"| {name} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |")
        if max(figures) > BUDGET_MICROSECONDS or large > small * MAX_GROWTH:
            failed.append(name)

    def cost(job) -> str:
        best = min(timeit.repeat(job, timer=time.process_time, number=2000, repeat=5))
        return f"{best / 2000 * 1e6:.1f} µs"

    parser, batch = Parser("qwen"), repeated(PROSE, 1000)
    parser.feed("Well. ")
    assert parser.passes(batch) == "text"
    print(f"\nA new parser: {cost(lambda: Parser('qwen'))}")
    print(f"passes() on 1 KB of text: {cost(lambda: parser.passes(batch))}")
    if failed:
        print(f"Over the budget: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or format_names()))
