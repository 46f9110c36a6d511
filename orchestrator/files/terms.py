"""The terms under which a chunk is indexed, and those that a question asks for.

Words are found here and not by the database, so that both databases agree, no language has to be
named, and nothing that a person types becomes part of a query. A word gives its stem, and if that
is long, its first letters too, which its other forms share in most languages. In scripts without
spaces, each character is a term, and so is each two in a row.

A term is stored as a hash that is keyed for its store. So no search reads another store's part of
the index, and the index holds no text. One digit follows the hash, the *level*: how often the
chunk has the term. One chunk in `SAMPLED` has each term at level 0 too, so that counting those
tells cheaply how common a term is.
"""

from __future__ import annotations

import re
from base64 import b32encode
from collections import Counter
from collections.abc import Iterator
from functools import cache
from hashlib import blake2b
from itertools import pairwise
from zlib import crc32

from orchestrator.core.words import UNSPACED, words_of

SAMPLED = 32
SAMPLE_LEVEL = "0"
TIMES = {"1": 1.0, "2": 2.3, "3": 6.0}  # about how often, by level
_LEVELS = "0122"  # by count. Any more is level 3
_PREFIX = 6
_MOST_REMEMBERED = 100_000
_MOST_ASKED = 128
# In a store of a few chunks even these may be rare, and would outweigh what is asked about.
_FUNCTION_WORDS = """a about an and are as at be by can did do does for from has have how i if in is
    it me much my of on or our that the there this to was we were what when where which who why will
    with you your das der die ein eine ich ist und wie de des du est et la le les que un une como el
    en es los una che di il em os het een van в и как на что 的 是 了 吗 の は を に が"""
_WEAK = frozenset(words_of(_FUNCTION_WORDS))
_WEAK_SHARE = 0.15
_HYPHENATED = re.compile(r"\b([^\W\d_]{1,32}+)-\n?([^\W\d_]{2,32}+)\b")
_ARTICLE = re.compile("^[وبفك]?ال(?=...)")  # Arabic joins it to its noun
_ENDING = re.compile(
    "(?:ings?|i?ed|e[nr]s?|[aeiouy]*s?|[аеиоуыэюяь]+(?:ми?|х|в|го)?|[αεηιουω]+[σν]?|ات|ة)$"
)


@cache  # slow to compile
def _unspaced() -> re.Pattern[str]:
    return re.compile(f"[{UNSPACED}]")


def _forms(word: str) -> list[str]:
    if len(word) <= 3 or len(word) > 64 or not word.isalpha() or _unspaced().match(word):
        return [word]
    word = _ARTICLE.sub("", word)
    ending = _ENDING.search(word, 3)
    stem = word[: ending.start()] if ending else word
    if len(stem) > 3 and stem[-1] == stem[-2]:  # as in "shipping"
        stem = stem[:-1]
    return [stem, stem[:_PREFIX]] if len(stem) > _PREFIX else [stem]


def _words(text: str) -> Iterator[str]:
    words = words_of(text)
    yield from words
    # A PDF divides words at the ends of its lines, and "e-mail" is also written "email".
    if "-" in text:
        yield from words_of(" ".join(a + b for a, b in _HYPHENATED.findall(text)))
    if not text.isascii() and _unspaced().search("".join(words)):
        is_unspaced = _unspaced().match
        yield from (a + b for a, b in pairwise(words) if is_unspaced(a) and is_unspaced(b))


class Terms:
    """Those of one store."""

    def __init__(self, salt: bytes) -> None:
        self._salt = salt
        self._known: dict[str, list[str]] = {}

    def _of_word(self, word: str) -> list[str]:
        if len(self._known) > _MOST_REMEMBERED:
            self._known.clear()
        digests = (blake2b(form.encode(), digest_size=5, key=self._salt) for form in _forms(word))
        self._known[word] = [b32encode(each.digest()).decode().lower() for each in digests]
        return self._known[word]

    def of_chunk(self, text: str) -> str:
        counts: dict[str, int] = {}
        for word, count in Counter(_words(text)).items():
            for term in self._known.get(word) or self._of_word(word):
                counts[term] = counts.get(term, 0) + count
        terms = [term + (_LEVELS[count] if count < 4 else "3") for term, count in counts.items()]
        if crc32(text.encode()) % SAMPLED == 0:
            terms += [term + SAMPLE_LEVEL for term in counts]
        return " ".join(terms)

    def of_question(self, text: str) -> dict[str, float]:
        """With each term's share of its word. A long question keeps its longest words."""
        shares: dict[str, float] = {}
        for word in sorted(dict.fromkeys(_words(text)), key=len, reverse=True)[:_MOST_ASKED]:
            terms = self._of_word(word)
            share = (_WEAK_SHARE if word in _WEAK else 1) / len(terms)
            for term in terms:
                shares[term] = max(shares.get(term, 0), share)
        return shares
