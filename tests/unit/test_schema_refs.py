import pytest
from jsonschema import Draft202012Validator

from orchestrator.parsing.schema import Schema
from orchestrator.safety.schemas import violation
from orchestrator.schema_refs import References, moved_to

PARTS = {
    "a/b": {"type": "string"},
    "a b": {"type": "string"},
    "listed": {"anyOf": [{"type": "string"}]},
    "anchored": {"$anchor": "text", "type": "string"},
    "identified": {"$id": "urn:text", "type": "string"},
}


@pytest.mark.parametrize(
    "reference", ["#/$defs/a~1b", "#/$defs/a%20b", "#/$defs/listed/anyOf/0", "#text", "urn:text"]
)
def test_the_parser_the_validator_and_a_grammar_read_a_reference_alike(reference):
    schema = {"properties": {"zip": {"$ref": reference}}, "$defs": PARTS}
    assert Schema(References(schema), schema).member("zip").to_json("123") == '"123"'
    assert violation(schema, {"zip": "123"}) is None
    assert violation(schema, {"zip": 123}) == "zip: 123 is not of type 'string'"
    outer = {"$ref": "#/$defs/tool", "$defs": {"tool": moved_to("#/$defs/tool", schema)}}
    assert Draft202012Validator(outer).is_valid({"zip": "123"})
    assert not Draft202012Validator(outer).is_valid({"zip": 123})


@pytest.mark.parametrize("reference", ["#/$defs/none", "#none", "other.json", "#/$defs/a b/type/0"])
def test_the_parser_ignores_a_broken_reference(reference):
    schema = {"$ref": reference, "type": "integer", "$defs": PARTS}
    assert Schema(References(schema), schema).types == {"integer"}
