import json

from orchestrator.prompting.tidy import tidy


def test_tidying_drops_titles_but_not_a_property_or_a_default_of_that_name():
    inner = {"title": "Title", "anyOf": [{"title": "A", "type": "object"}], "default": {"title": 1}}
    tidied = tidy({"properties": {"title": inner}, "title": "Arguments", "type": "object"})
    kept = {"anyOf": [{"type": "object"}], "default": {"title": 1}}
    assert json.dumps(tidied) == json.dumps({"type": "object", "properties": {"title": kept}})
