"""What a search means: how text divides into words, and where a phrase stands in it.

A word is a run of letters and digits, whatever their case and accents. In scripts that put no
spaces between words, each character is one. Whatever a person types without a space is a phrase,
so `ada@example.com`, `ORD-8841` and `退款` need no rules of their own. A word that is typed
alone and without quotation marks also stands for its regular English forms.
"""

from __future__ import annotations

import re
import unicodedata
from functools import cache
from itertools import islice

Phrase = tuple[str, ...]
Forms = tuple[Phrase, ...]  # any of them will do. The first is what was typed

UNSPACED = (
    "\u0e00-\u0eff\u0f40-\u0fbc\u1000-\u109f\u1780-\u17d3"  # Thai, Lao, Tibetan, Burmese, Khmer
    "\u1100-\u11ff\u3005-\u3007\u3041-\u30fa\u30fc-\u312f"  # Hangul, kana and Bopomofo
    "\u3400-\u9fff\U00020000-\U000323af"  # Han
    "\u2600-\u27bf\U0001f000-\U0001faff"  # emoji
)
_HANGUL_SYLLABLE = "[\u1100-\u115f][\u1160-\u11ff]+"
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # its vowel signs are not letters to `re`
_ACCENTS = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u065f\xad\u200b-\u200d]"
)
_ASCII_WORD = re.compile("[a-z0-9]+")
_TYPED = re.compile(r'["“”„]([^"“”„]*)["“”„]|([^\s"“”„]+)')
_STRIDE = 1024
_ENGLISH = re.compile("(?=.*[aeiouy])[a-z]{3,24}")
_SHORT_END = re.compile("(?:qu|[^aeiou])[aeiou][^aeiouwxy]$")  # as in ship and cancel
_ONE_SYLLABLE = re.compile("[^aeiou]*[aeiou][^aeiou]")


@cache  # slow to compile
def _any_word() -> re.Pattern[str]:
    spaced = f"(?:[^\\W_{UNSPACED}]++|[{_INDIC}])++"
    return re.compile(f"{spaced}|{_HANGUL_SYLLABLE}|[{UNSPACED}][\u3099\u309a]?")


def _pattern_for(plain: str) -> re.Pattern[str]:
    return _ASCII_WORD if plain.isascii() else _any_word()


def _plain(text: str) -> str:
    if text.isascii():
        return text.lower()
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold()


def words_of(text: str) -> list[str]:
    plain = _plain(text)
    return _pattern_for(plain).findall(plain)


def sought_in(typed: str) -> list[Forms]:
    """All of them must be found. Only quotation marks have a meaning."""
    sought: list[Forms] = []
    for quoted, bare in _TYPED.findall(typed):
        words = tuple(words_of(quoted or bare))
        if bare and len(words) == 1:
            sought.append(tuple((form,) for form in _forms_of(words[0])))
        elif words:
            sought.append((words,))
    return list(dict.fromkeys(sought))


def _forms_of(word: str) -> list[str]:
    """Some are no words, which does no harm. A stemmer would take `note` for `not`."""
    forms = [word]
    if _ENGLISH.fullmatch(word):
        cut = [word[:-length] + end for length in (1, 2, 3, 4) for end in ("", "e", "y")]
        bases = [base for base in cut if _ENGLISH.fullmatch(base) and word in _inflected(base)]
        for base in (*bases, word):
            forms += [base, *_inflected(base)]
    return list(dict.fromkeys(forms))


def _inflected(base: str) -> list[str]:
    if base.endswith("e"):
        return [f"{base}s", f"{base}d", f"{base}ing" if base.endswith("ee") else f"{base[:-1]}ing"]
    if base.endswith("y") and base[-2] not in "aeiou":
        return [f"{base[:-1]}ies", f"{base[:-1]}ied", f"{base}ing"]
    stems = [] if _ONE_SYLLABLE.fullmatch(base) and _SHORT_END.search(base) else [base]
    stems += [base + base[-1]] if _SHORT_END.search(base) else []
    plural = f"{base}es" if base.endswith(("s", "x", "z", "ch", "sh")) else f"{base}s"
    return [plural, *(stem + ending for stem in stems for ending in ("ed", "ing"))]


def find_any(forms: Forms, text: str) -> tuple[int, int] | None:
    """Where the first of them that is there begins and ends."""
    plain = _plain(text)
    for phrase in forms:
        span = _find(phrase, plain)
        if span:
            return _place_in(text, span[0]), _place_in(text, span[1])
    return None


def _find(phrase: Phrase, plain: str) -> tuple[int, int] | None:
    pattern = _pattern_for(plain)
    start = plain.find(phrase[0])
    while start >= 0:
        around = pattern.match(plain, start - 1) if start else None
        if around and around.end() > start:  # inside a longer word
            start = plain.find(phrase[0], around.end())
            continue
        found = list(islice(pattern.finditer(plain, start), len(phrase)))
        if tuple(word[0] for word in found) == phrase:
            return start, found[-1].end()
        start = plain.find(phrase[0], start + 1)
    return None


def _place_in(text: str, plain_place: int) -> int:
    """Taking off accents and case changes a text's length."""
    if text.isascii():
        return plain_place
    place = 0
    for stride in (_STRIDE, 1):
        while place < len(text):
            length = len(_plain(text[place : place + stride]))
            if length > plain_place:
                break
            plain_place -= length
            place += stride
    return min(place, len(text))
