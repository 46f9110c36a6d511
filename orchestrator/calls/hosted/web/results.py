"""The pages that a back end's answer names, whether it is JSON or prose.

Search servers agree on no shape. In JSON, a page is any object with a URL and a title or a text.
In prose, it is the lines around one that holds a URL.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from orchestrator.core.sources import Source

_URL_KEYS = ("url", "link", "href", "uri")
_TITLE_KEYS = ("title", "name", "infobox")
_TEXT_KEYS = ("content", "snippet", "description", "summary", "text", "body", "highlights")
_DATE_KEYS = ("publishedDate", "published_date", "published", "page_age", "date", "age")
_MOST_FALSE_STARTS = 50  # each costs a pass over the text

_JSON_START = re.compile(r"^[ \t]*(?=[{[])", re.MULTILINE)
_BULLET = r"(?:#{1,6} |[-*] |\[?\d{1,3}[.:)\]] )"
_LABELLED = re.compile(
    rf"{_BULLET}?\**(?P<label>[A-Za-z][A-Za-z ]{{0,24}})\**:\**(?: +|$)(?P<value>.*)"
)
_LINK = re.compile(
    rf"{_BULLET}{{0,2}}\**\[(?P<title>[^\]]*)\]\((?P<url>https?://\S+)\)\**:?(?P<text>.*)"
)
_URL_LINE = re.compile(rf"{_BULLET}?<?(?P<url>https?://[^\s>]+)>?")
_HEADING = re.compile(rf"{_BULLET}+(?P<title>.*)")
_NONE_FOUND = re.compile(r"\b(no|0) (\w+ ){0,2}(results|matches)|nothing (was )?found", re.I)


class SearchFailed(Exception):
    """Its message is a sentence for the model and the caller, without the back end's address."""


def pages_in_json(answer: Any) -> list[Source]:
    """Raises if there is none because SearXNG's own sources did not answer."""
    pages = list(_pages_within(answer))
    silent = answer.get("unresponsive_engines") if isinstance(answer, dict) else None
    if not pages and silent and isinstance(silent, list):
        causes = (": ".join(map(str, each)) if type(each) is list else str(each) for each in silent)
        raise SearchFailed(f"SearXNG's engines did not answer ({'; '.join(causes)[:300]}).")
    return pages


def pages_in_text(text: str) -> list[Source]:
    """Raises if it neither names a page nor says that there is none."""
    values = list(_json_values(text))
    pages = [page for value in values for page in pages_in_json(value)] or _pages_in_prose(text)
    is_empty = not text.strip() or _NONE_FOUND.search(text[:500])
    if pages or is_empty or any(map(_is_empty_list, values)):
        return pages
    # A short one is likely an error. A long one may be from a domain that is not allowed.
    said = f" It says: {text}" if len(text) <= 300 else ""
    raise SearchFailed(f"The search tool's answer names no page.{said}")


def _is_empty_list(value: Any, depth: int = 3) -> bool:
    if isinstance(value, dict) and depth and not value.get("error"):
        return any(_is_empty_list(inner, depth - 1) for inner in value.values())
    return bool(value == [])


def _json_values(text: str) -> Iterator[Any]:
    """Those that begin a line: a result's blocks, and its structured content, are joined so."""
    decode = json.JSONDecoder().raw_decode
    position = 0
    false_starts = 0
    while false_starts < _MOST_FALSE_STARTS and (start := _JSON_START.search(text, position)):
        try:
            value, position = decode(text, start.end())
        except (ValueError, RecursionError):
            false_starts += 1
            position = start.end() + 1
        else:
            yield value


def _pages_within(answer: Any) -> Iterator[Source]:
    waiting = [answer]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            page = _page(value)
            if page:
                yield page
            else:
                waiting += reversed(value.values())


def _page(fields: dict[str, Any]) -> Source | None:
    url = _first(fields, ("id",) if "infobox" in fields else _URL_KEYS)
    title = _first(fields, _TITLE_KEYS)
    text = _first(fields, _TEXT_KEYS)
    if not (url and (title or text)):
        return None
    return Source(title=title, url=url, published=_first(fields, _DATE_KEYS), text=text)


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> str:
    for key in keys:
        value = fields.get(key)
        if isinstance(value, list):
            value = " ".join(each for each in value if isinstance(each, str))
        if value and isinstance(value, str):
            return value.strip().encode(errors="replace").decode()  # it may end in half an emoji
    return ""


def _pages_in_prose(text: str) -> list[Source]:
    lines = [line.strip() for line in text.split("\n")]
    # One form for the whole answer, or a link in a page's text would count as a result.
    for read in (_labelled_url, _LINK.fullmatch, _URL_LINE.fullmatch):
        found = [(number, match) for number, match in enumerate(map(read, lines)) if match]
        if found:
            break
    starts = []
    previous = -1
    for number, match in found:
        starts.append(number if match.re is _LINK else _start(lines, previous, number))
        previous = number
    ends = [*starts[1:], len(lines)]
    return [
        _prose_page(match, lines[start:number], lines[number + 1 : end])
        for (number, match), start, end in zip(found, starts, ends, strict=False)
    ]


def _labelled_url(line: str) -> re.Match[str] | None:
    labelled = _LABELLED.fullmatch(line)
    is_url = labelled and labelled["label"].lower() in (*_URL_KEYS, "source")
    return _URL_LINE.fullmatch(labelled["value"]) if labelled and is_url else None


def _start(lines: list[str], previous: int, number: int) -> int:
    """The line with the title of the page whose URL is in line `number`, or else that line."""
    before = range(number - 1, previous, -1)
    for place in before:
        if _label_and_value(lines[place])[0] == "title":
            return place
    start = number
    for place in before:
        if _HEADING.fullmatch(lines[place]):
            return place
        if not lines[place]:
            return start
        start = place
    return start if previous < 0 else number


def _label_and_value(line: str) -> tuple[str, str]:
    labelled = _LABELLED.fullmatch(line)
    return (labelled["label"].lower(), labelled["value"]) if labelled else ("", line)


def _prose_page(url_line: re.Match[str], before: list[str], after: list[str]) -> Source:
    named = url_line.groupdict()
    title = named.get("title", "")
    texts = [named.get("text", "")]
    published = ""
    for place, line in enumerate([*before, *after]):
        label, value = _label_and_value(line)
        if label == "title" and not title:
            title = value
        elif before and place == 0:
            heading = _HEADING.fullmatch(line)
            title = (heading["title"] if heading else line).strip("*")
        elif label in ("published", "published date", "date"):
            published = value
        elif label not in ("score", "relevance score", "id"):
            texts.append(value if label in _TEXT_KEYS else line)
    text = "\n".join(filter(None, texts)).strip()
    return Source(title=title, url=named["url"], published=published, text=text)
