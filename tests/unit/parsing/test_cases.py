import json
from pathlib import Path

import pytest

from orchestrator.parsing import format_names, parse

LINES = (Path(__file__).parents[2] / "cases" / "parsing.jsonl").read_text("utf-8").split("\n")
CASES = [json.loads(line) for line in LINES if line]


def canonical(value):
    """JSON text, in which `true` is not `1`."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_case_parses_whole_and_at_every_cut_size(case):
    output, expect = case["output"], case["expect"]
    settings = case["format"], case["tools"], case["thinking"], case["finish"]

    whole = parse(output, *settings)

    calls = [
        {"name": call.name, "arguments": json.loads(call.arguments) if call.complete else None}
        for call in whole.calls
    ]
    assert (whole.reasoning, whole.text.strip()) == (expect["reasoning"], expect["text"])
    assert canonical(calls) == canonical(expect["calls"])
    for size in range(1, len(output)):
        chunks = [output[i : i + size] for i in range(0, len(output), size)]
        assert parse(chunks, *settings) == whole, f"cut every {size} characters"


def test_every_format_has_cases():
    assert sorted({case["format"] for case in CASES}) == format_names()
