"""A check's verdict is the same on a slow machine, and its work is still bounded."""

import time

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from orchestrator.safety import schema_steps
from orchestrator.safety.schemas import schema_fault, violation, without_stalling

SLOWER = 10_000
ROWS = {"items": {"properties": {"id": {"type": "integer"}}, "required": ["id"]}}


class SlowPattern:
    """The regex engine reads its clock in C. A shorter timeout is the same as a slower clock."""

    def __init__(self, compiled):
        self.compiled = compiled
        self.pattern = compiled.pattern

    def search(self, text, timeout=None, **options):
        return self.compiled.search(text, timeout=timeout and timeout / SLOWER, **options)


@pytest.fixture
def slow_machine(monkeypatch):
    read = time.process_time
    for name in ("thread_time", "process_time"):
        monkeypatch.setattr(time, name, lambda: read() * SLOWER)
    compile = regex.compile
    monkeypatch.setattr(regex, "compile", lambda *a, **k: SlowPattern(compile(*a, **k)))


def test_a_slow_machine_gives_the_true_verdict(slow_machine):
    rows = [{"id": n} for n in range(1000)]
    assert violation(ROWS, rows) is None
    assert violation(ROWS, [*rows, {}]) == "1000: 'id' is a required property"


def test_a_slow_machine_does_not_find_a_schema_too_large(slow_machine):
    assert schema_fault({"properties": {f"slow{n}": ROWS for n in range(300)}}) is None


def test_a_slow_machine_matches_honest_patterns_and_stops_a_catastrophic_one(slow_machine):
    slugs = {"items": {"pattern": "^(?!-)[a-z]+(-[a-z]+)*$"}}
    assert violation(slugs, ["ab-" * 5000 + "c"] + ["ab-cd"] * 1000) is None
    assert "does not match" in violation(slugs, ["ab-" * 5000])
    assert "too long" in violation({"pattern": "^(b|bb)+$"}, "b" * 80 + "!")


def test_many_matches_that_are_each_short_of_the_limit_are_stopped():
    assert "too long" in violation(
        {"items": {"not": {"pattern": "^(a|aa)+$"}}}, ["a" * 20 + "!"] * 9000
    )


@pytest.mark.parametrize(
    ("each", "value"),
    [
        ({"enum": [*range(9000), "x"]}, "x"),
        ({"const": list(range(2000))}, list(range(2000))),
        ({"properties": {str(n): True for n in range(9000)}}, {}),
        ({"anyOf": [{"required": [str(n) for n in range(2000)]}, True]}, {}),
        ({"dependentRequired": {"a": ["a"] * 20_000}}, {"a": 1}),
        ({"not": {"type": "null"}}, list(range(9000))),
        ({"uniqueItems": True}, list(range(2000))),
        ({"pattern": "x"}, "x" * 50_000),
        ({"items": True, "unevaluatedItems": False}, [1] * 100),
    ],
    ids=range(9),
)
def test_work_inside_one_keyword_is_counted(each, value, monkeypatch):
    monkeypatch.setattr(schema_steps, "MAX_STEPS", 100_000)
    repeated = {"allOf": [{"$ref": "#/$defs/each"}] * 200, "$defs": {"each": each}}
    assert violation(each, value) is None
    assert "too much work" in violation(repeated, value)


def test_a_schema_that_takes_too_many_steps_to_prepare_is_too_large(monkeypatch):
    monkeypatch.setattr(schema_steps, "MAX_STEPS", 100_000)
    patterns = [{"pattern": f"{n}a{{9000}}"} for n in range(100)]
    assert schema_fault({"anyOf": patterns}) == "it is too large"


async def test_the_depth_of_the_callers_stack_does_not_decide(monkeypatch):
    monkeypatch.setattr("orchestrator.safety.schemas._LOOP_SECONDS", 60)
    nested = []
    for _ in range(150):
        nested = [nested]

    async def from_depth(frames):
        if frames:
            return await from_depth(frames - 1)
        return await without_stalling(lambda: violation({"items": {"$ref": "#"}}, nested))

    assert await from_depth(600) is None


names = st.sampled_from("ab")
leaves = st.sampled_from([{}, {"type": "integer"}, {"type": "string"}, {"required": ["a"]}])


def schemas_over(inner):
    single = "items contains if then else additionalProperties"
    single += " unevaluatedItems unevaluatedProperties"
    lists = st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems"])
    maps = st.sampled_from(["properties", "dependentSchemas"])
    pairs = (
        st.tuples(st.sampled_from(single.split()), inner)
        | st.tuples(lists, st.lists(inner, min_size=1, max_size=2))
        | st.tuples(maps, st.dictionaries(names, inner))
    )
    return st.lists(pairs, max_size=3).map(dict)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(schemas_over(leaves | schemas_over(leaves)))
def test_unevaluated_members_are_those_that_the_library_finds(schema):
    schema |= {"unevaluatedItems": False, "unevaluatedProperties": False}
    for value in ([1], ["x", 1], [1, 1, "x"], {"a": 1}, {"b": "x"}, {"a": "x", "b": 1}):
        assert (violation(schema, value) is None) == Draft202012Validator(schema).is_valid(value)
