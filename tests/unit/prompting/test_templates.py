import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core.problems import Problem
from orchestrator.prompting.control import BREAK, ControlTokens
from orchestrator.prompting.dialect import Dialect, fit_fields, fit_roles
from orchestrator.prompting.effort import switches
from orchestrator.prompting.files import read_model_files
from orchestrator.prompting.probe import Probe, sample_round
from orchestrator.prompting.template import Template


def render(source, messages=(), tools=(), at=0, **variables):
    return Template(source).render(messages, tools, variables, at)


def dialect_of(body):
    source = "{% for m in messages %}" + body + "{% endfor %}"
    return Probe(Template(source), {}).dialect("user")


def messages_of(*lines):
    return [dict(zip(("role", "content"), line.split(":"), strict=True)) for line in lines]


def test_tojson_keeps_order_and_escapes_nothing():
    value = {"z": "é<", "a": 1}
    assert render("{{ v | tojson }}", v=value) == '{"z": "é<", "a": 1}'
    assert render("{{ v | tojson(ensure_ascii=True) }}", v=value) == '{"z": "\\u00e9<", "a": 1}'


def test_templates_have_the_extensions_and_the_clock_of_transformers():
    source = "{% for n in [1, 2] %}\n  {% generation %}{{ n }}{% endgeneration %}{% break %}"
    assert render(source + "{% endfor %} {{ strftime_now('%Y') }}", at=10**12) == "1 2001"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__name__.x }}",
        "{{ messages[0].__class__.__name__.x }}",
        "{{ ''.__class__.__mro__ }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(a=1) }}",
        "{{ namespace().__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{% include 'other' %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(Problem, match="cannot render"):
        render(source, messages_of("user:Hi"))


def test_a_templates_own_refusal_and_bad_syntax_are_clear_errors():
    with pytest.raises(Problem, match="No pirates"):
        render("{{ raise_exception('No pirates') }}")
    with pytest.raises(Problem, match="line 2"):
        Template("\n{% if %}")


def test_instructions_become_one_system_turn_unless_the_template_knows_developer():
    messages = messages_of("system:A", "developer:B", "user:C")
    plain = dialect_of("{{ m.role }}{{ m.content }}")
    assert fit_roles(messages, plain) == messages_of("system:A\n\nB", "user:C")
    knowing = dialect_of("{{ 'D' if m.role == 'developer' }}{{ m.content }}")
    assert fit_roles(messages, knowing) == messages


def test_a_late_system_message_stays_in_place_as_far_as_the_template_allows():
    messages = messages_of("system:A", "user:B", "system:C")
    assert fit_roles(messages, dialect_of("{{ m.content }}")) == messages
    strict = dialect_of("{{ m.content if m.role != 'system' or loop.first }}")
    assert fit_roles(messages, strict) == messages_of("system:A", "user:B", "user:C")
    merging = Dialect(late_system="merge")
    assert fit_roles(messages, merging) == messages_of("system:A\n\nC", "user:B")


def test_a_template_that_demands_alternation_gets_it():
    check = "{{ raise_exception('!') if (m.role == 'user') != loop.index0 is even }}"
    messages = messages_of("system:A", "user:B", "user:C", "assistant:D")
    fitted = fit_roles(messages, dialect_of(check + "{{ m.content }}"))
    assert fitted == messages_of("user:A\n\nB\n\nC", "assistant:D")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("c.function.arguments | tojson", {"zz_key": "zzvalue0"}),
        ("'=' + c.function.arguments", '{"zz_key": "zzvalue0"}'),
        ("c.function.arguments", '{"zz_key": "zzvalue0"}'),
    ],
)
def test_arguments_are_an_object_unless_the_template_expects_the_string(expression, expected):
    dialect = dialect_of("{% for c in m.tool_calls %}{{ " + expression + " }}{% endfor %}")
    turn = fit_fields(sample_round(), dialect)[1]
    assert turn["tool_calls"][0]["function"]["arguments"] == expected


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_goes_under_the_key_that_the_template_reads(key):
    turn = fit_fields(sample_round(reasoning="Hm"), dialect_of("{{ m." + key + " }}"))[1]
    assert turn[key] == "Hm"


def test_a_template_that_shows_one_call_a_turn_gets_a_turn_for_each():
    dialect = dialect_of("{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}")
    roles = [m["role"] for m in fit_roles(sample_round(calls=2), dialect)]
    assert roles == ["user", "assistant", "tool", "assistant", "tool"]


def test_kimi_gets_its_numbered_ids_on_calls_and_results():
    fitted = fit_roles(sample_round() + sample_round(), Dialect(numbered_ids=True))
    assert fitted[4]["tool_calls"][0]["id"] == fitted[5]["tool_call_id"] == "functions.zz_tool:1"


def test_effort_sets_only_the_switches_that_a_template_reads():
    assert switches("none", "qwen", {"enable_thinking"}) == {"enable_thinking": False}
    assert switches("none", "harmony", {"reasoning_effort"}) == {"reasoning_effort": "low"}
    assert switches("none", "hy_v4", {"reasoning_effort"}) == {"reasoning_effort": "no_think"}
    assert switches("high", "minimax_m3", {"thinking_mode"}) == {"thinking_mode": "enabled"}


KNOWN = ["<think>", "[INST]", "[e~[", "｜DSML｜", "]<]minimax[>[", "<|tool_call>"]
TOKENS = [*KNOWN, "<|im_end|>", "<｜end▁of▁sentence｜>", '<|"|>']


@given(st.lists(st.sampled_from([*TOKENS, *'<>|[]"\\ x', "<b>"]), max_size=12).map("".join))
def test_no_control_token_survives_shielding_and_nothing_else_changes(text):
    data = msgspec.json.encode({text: [text]})
    shielded, found = ControlTokens(KNOWN).shield(data)
    [(key, [value])] = msgspec.json.decode(shielded).items()
    assert not any(token in key or token in value for token in TOKENS)
    assert key.replace(BREAK, "") == value.replace(BREAK, "") == text
    assert ControlTokens(found).shield(data)[0] == shielded


def test_a_folder_with_a_template_for_tools_uses_it_only_with_tools(tmp_path):
    templates = [{"name": "default", "template": "D"}, {"name": "tool_use", "template": "T\n"}]
    config = {"chat_template": templates, "bos_token": {"content": "<s>"}, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    files = read_model_files(str(tmp_path))
    assert (render(files.template), render(files.template, tools=[{}])) == ("D", "T")
    assert files.special_tokens == {"bos_token": "<s>"}
