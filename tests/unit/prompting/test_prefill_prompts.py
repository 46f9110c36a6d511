"""A prompt is cut inside its last message, and every format's parser goes on from there."""

import pytest

from orchestrator.core.problems import Problem
from orchestrator.parsing import format_names, parse
from orchestrator.prompting.control import ControlTokens
from orchestrator.prompting.prefill import LEAD
from orchestrator.prompting.prompt import PromptOptions, arrange, render
from orchestrator.prompting.template import Template

TRIMS = Template("{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}<|end|>{% endfor %}")


def prompt(prefill, template=TRIMS, **last):
    options = PromptOptions(prefill=prefill, opener="<think>")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", **last}]
    arranged = arrange(messages, [], options, ControlTokens(), local=True, chat=False)
    return "".join(render(arranged, template, options, 0).texts())


def test_the_last_space_is_kept_and_control_tokens_are_shielded():
    expected = "<|user|>Hi<|end|><|assistant|>Hi<\u200b|end|> it is "
    assert prompt("text", content="Hi<|end|> it is ") == expected


def test_a_template_that_hides_the_open_part_is_a_refusal():
    with pytest.raises(Problem, match="cannot be continued"):
        prompt("text", Template("{{ messages[0].content }}"), content="It is")


@pytest.mark.parametrize(
    ("turn", "end"), [("A:", "A:<think>So"), ("A:<think>\n\n", "A:<think>\nSo")]
)
def test_reasoning_is_opened_once_whether_or_not_the_template_shows_it(turn, end):
    template = Template("{{ messages[-1].content }} " + turn)
    assert prompt("reasoning", template, content="", reasoning_content="So") == "Hi " + end


@pytest.mark.parametrize("format", format_names())
@pytest.mark.parametrize("text", [" cold.", '"a": 1}', "\n\nNext"])
def test_what_follows_is_the_answer_unchanged(format, text):
    parsed = parse(list(text), format, [{"name": "pay"}], lead=LEAD)
    assert (parsed.reasoning, parsed.text, parsed.calls) == ("", text, [])
