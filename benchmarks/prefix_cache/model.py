"""A model's template and tokens, and the prefix cache of an engine that runs it."""

import json
import re
from array import array
from bisect import bisect_left
from dataclasses import dataclass
from datetime import date
from functools import cache
from zlib import crc32

from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

BLOCK = 16
VOCABULARY = "HuggingFaceTB/SmolLM3-3B"  # one for every template, so that their figures compare
_MARKER = re.compile(
    r"(<\|\w+\|>|</?(?:seed:\w+|think|tool_call|tool_response|arg_key|arg_value)>)"
)
_END_OF_TURN = re.compile(r"(<\|im_end\|>|<seed:eos>)?\s*\Z")
_TAG = re.compile(r"\[(?:thought|result) \d+\]")
_ENDING = len("</tool_call>")


class Model:
    """Renders with stock Jinja, and shares no code with the server."""

    def __init__(self, path):
        self.path = path
        self.source = path.read_text()
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = date.today().strftime
        self._template = environment.from_string(self.source)
        try:
            self.render([{"role": role, "content": "Hi"} for role in ("system", "user") * 2], [])
            self.takes_late_system = True
        except TemplateError:
            self.takes_late_system = False

    def render(self, messages, tools, variables=None):
        given = {"add_generation_prompt": True} | (variables or {})
        return self._template.render(messages=messages, tools=tools, **given)

    def writes(self, message):
        """The text that the model generates for a message: what its template taught it."""
        asked = [{"role": "user", "content": "Hi"}]
        prompt = self.render(asked, [])
        whole = self.render([*asked, message], [], {"add_generation_prompt": False})
        assert whole.startswith(prompt), f"{self.path.stem} does not go on from its own prompt."
        return _END_OF_TURN.sub("", whole[len(prompt) :])


def assistant_message(step, names=None):
    """`names` are those by which the model knows the tools of the step's calls."""
    message = {"role": "assistant", "content": step.text, "reasoning_content": step.reasoning}
    names = names or [call.name for call in step.calls]
    if step.calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": name, "arguments": call.arguments}}
            for name, call in zip(names, step.calls, strict=True)
        ]
    return message


@dataclass
class Prefill:
    """What one prompt cost, in tokens."""

    new: int  # all that follows the model's last output
    rewritten: int  # before that, and after the first token that differs from what is cached
    part_block: int  # unchanged, but in a block that is not
    tags: set[str]

    @property
    def again(self):
        return self.rewritten + self.part_block


class PrefixCache:
    """Holds every prompt with its output, and evicts nothing."""

    def __init__(self):
        self.prefills = []
        self._held = []
        self._ending = ""

    def generate(self, prompt, output):
        tokens = tokens_of(prompt)
        shared = 0
        for held in reversed(self._held):
            if held[: shared + 1] == tokens[: shared + 1]:
                shared = _common_length(held, tokens)
        if self._ending not in prompt:
            raise ValueError("The prompt lacks the model's last output.")
        start = prompt.rindex(self._ending) + len(self._ending) if self._ending else 0
        new = min(len(tokens_of(prompt[start:])), len(tokens) - shared)
        tags = set(_TAG.findall(prompt))
        self.prefills.append(Prefill(new, len(tokens) - shared - new, shared % BLOCK, tags))
        self._held.append(tokens + tokens_of(output))
        self._ending = output[-_ENDING:]


def tokens_of(text):
    tokens = array("I")
    for piece in _MARKER.split(text):
        tokens += _tokens_of_piece(piece)
    return tokens


@cache
def _tokens_of_piece(piece):
    if _MARKER.fullmatch(piece):
        return array("I", [crc32(piece.encode()) | 1 << 31])
    return array("I", _tokenizer().encode(piece, add_special_tokens=False).ids)


@cache
def _tokenizer():
    return Tokenizer.from_file(hf_hub_download(VOCABULARY, "tokenizer.json"))


def _common_length(one, other):
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


def _tojson(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message):
    raise TemplateError(message)
