"""The notations that arguments come in, and how each is written as JSON. Nothing is repaired."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import msgspec

# A fixed limit, because how deep a decoder can go depends on the stack of whoever calls it.
MAX_DEPTH = 128

quote = json.JSONEncoder(ensure_ascii=False).encode

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def is_json(text: str) -> bool:
    """Whether `text` is strict JSON: no NaN, lone surrogate or nesting past `MAX_DEPTH`."""
    try:
        level: list[Any] = [msgspec.json.decode(text)]
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return True
    for _ in range(MAX_DEPTH + 1):
        nested = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not nested:
            return True
        level = [value for values in nested for value in values]
    return False


class Notation:
    """JSON, and what the other notations share with it: strings, brackets and commas."""

    markers: tuple[str, ...] = ()
    opening_quote = '"'
    string = r'"(?:[^"\\]++|\\.)*+"'

    def __init__(self) -> None:
        self.strings = re.compile(self.string, re.S)
        self._quote = re.compile(self.opening_quote)
        self._closed = re.compile(
            rf"(?:[^\"'<]++|{self.string}|(?!{self.opening_quote}).)*+",
            re.S,
        )
        self._structure = re.compile(
            rf"{self.string}|(?:{self.opening_quote}).*|([\[{{(])|([\]}})])|(,)", re.S
        )

    def open_string(self, text: str) -> re.Match[str] | None:
        """The opening quote of the string that `text` ends in, if it ends in one."""
        closed = self._closed.match(text)
        assert closed
        return self._quote.match(text, closed.end())

    def items(self, text: str, start: int = 0) -> tuple[list[str], int | None]:
        """Split what the bracket at `start` holds at its commas. Also its end, if it has one."""
        items = []
        depth = 0
        begin = start + 1
        for token in self._structure.finditer(text, start):
            kind = token.lastindex
            if kind == 1:
                depth += 1
            elif kind == 2:
                depth -= 1
                if depth == 0:
                    items.append(text[begin : token.start()].strip())
                    return items, token.end()
            elif kind == 3 and depth == 1:
                items.append(text[begin : token.start()].strip())
                begin = token.end()
        return [*items, text[begin:].strip()], None

    def to_json(self, text: str) -> str | None:
        """The value in `text` as JSON, or None if it is not a value."""
        return text if is_json(text) else None


class _Literal(Notation):
    """A notation that is rewritten token by token. What it does not know then fails as JSON."""

    key: str
    other_string = "(?!)"  # in quotes that the notation does not have, but that leave no doubt

    def __init__(self) -> None:
        super().__init__()
        self._tokens = re.compile(
            rf"(?P<string>{self.string})|(?:{self.opening_quote}).*|(?<=[{{,])\s*+{self.key}"
            rf"|(?P<other_string>{self.other_string})"
            r"|(?P<word>[\w.+-]+)|(?P<open>[\[{(])|(?P<close>[\]})])|[^\s]",
            re.S,
        )

    def unquote(self, string: str) -> str:
        raise NotImplementedError

    def to_json(self, text: str) -> str | None:
        try:
            return super().to_json("".join(self._rewrite(self._tokens.finditer(text))))
        except (ValueError, LookupError):
            return None

    def _rewrite(self, tokens: Iterator[re.Match[str]]) -> list[str]:
        out: list[str] = []
        opened: list[int] = []  # where in `out` each open bracket is
        with_comma: set[int] = set()
        previous = None
        for token in tokens:
            kind = token.lastgroup
            text = token[0]
            if kind == "string":
                text = quote(self.unquote(text))
            elif kind == "other_string":
                text = quote(text[1:-1])
            elif text[0] == '"':
                raise ValueError("what follows would be rewritten, and then read as a string")
            elif kind == "key":
                text = quote(token["key"].rstrip()) + ": "
            elif kind == "word":
                gap = " " if previous == "word" else ""  # or `1 2` would become 12
                text = gap + (_PYTHON_WORDS.get(text) or _number(text))
            elif kind == "open":
                opened.append(len(out))
            elif kind == "close":
                start = opened.pop()
                if out[-1] == ", " and len(out) > start + 2:
                    out.pop()
                if out[start] + text == "()":
                    is_tuple = start in with_comma or len(out) == start + 1
                    out[start], text = ("[", "]") if is_tuple else (" ", " ")
            elif text == ",":
                with_comma.add(opened[-1])
                text = ", "
            elif text == ":":
                text = ": "
            out.append(text)
            previous = kind
        return out


_LOOSE_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?[0-9])([0-9_]*+)(\.[0-9_]*+)?([eE][+-]?[0-9]+)?")


def _number(word: str) -> str:
    """Spell `+1`, `.5`, `5.` and `1_000` as JSON does, digit for digit."""
    if word.isdigit() or not (match := _LOOSE_NUMBER.fullmatch(word)):
        return word
    sign, whole, fraction, exponent = match.groups("")
    return f"{sign}{whole or 0}{'.0' if fraction == '.' else fraction}{exponent}".replace("_", "")


_ESCAPE = re.compile(r"\\(?:([0-7]{1,3})|(x\w\w|u\w{4}|U\w{8})|N\{([\w -]+)\}|(.))", re.S)
_ESCAPED = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}


def _unescape(match: re.Match[str]) -> str:
    octal, hexadecimal, name, character = match.groups()
    if character:
        if character in "xuUN":
            raise ValueError("a broken escape")
        return _ESCAPED.get(character, match[0])
    if name:
        return unicodedata.lookup(name)
    return chr(int(octal, 8) if octal else min(int(hexadecimal[1:], 16), 0x110000))


class _Python(_Literal):
    opening_quote = "\"\"\"|'''|\"|'"
    string = "|".join(
        rf"{q * 3}(?:[^{q}\\]++|\\.|{q}(?!{q * 2}))*+{q * 3}|{q}(?!{q * 2})(?:[^{q}\\]++|\\.)*+{q}"
        for q in "\"'"
    )
    key = r"(?P<key>[\w$.-]++)\s*+="

    def unquote(self, string: str) -> str:
        width = 3 if string[:3] in ('"""', "'''") else 1
        text = _ESCAPE.sub(_unescape, string[width:-width])
        # Models write an emoji as JSON does, as two escapes.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")


class _Gemma(_Literal):
    markers = ('<|"|>',)
    opening_quote = r'<\|"\|>'
    string = r'<\|"\|>(?:[^<]++|<(?!\|"\|>))*+<\|"\|>'
    key = r"(?!')(?P<key>[^{}\[\],:<\"]++):"
    # Gemma has no escapes and JSON has, so a backslash could mean either.
    other_string = "|".join(rf'{q}(?:(?!<\|"\|>)[^{q}\\])*+{q}' for q in "\"'")

    def unquote(self, string: str) -> str:
        return string[5:-5]


JSON = Notation()
PYTHON: Notation = _Python()
GEMMA: Notation = _Gemma()


def printed_by_python(text: str) -> str | None:
    """A list or dict as JSON. Not with a backslash, which may be an escape or part of a path."""
    if not text.startswith(("[", "{", "(")) or "\\" in text:
        return None
    value = PYTHON.to_json(text)
    return value if value and value[0] in "[{" else None
