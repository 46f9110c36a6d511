"""Opening a page.

A URL can carry data out. So the model may open only one that it did not make up: a search returned
it, or a person wrote it. What is fetched is that URL as it stands there.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from yarl import URL

from orchestrator.calls.hosted.web.domains import Domains, host_of, web_url
from orchestrator.core.items import Item, Message
from orchestrator.core.sources import sources_in
from orchestrator.core.state import State
from orchestrator.memory.budget import briefly
from orchestrator.safety.documents import Extracted, extract
from orchestrator.safety.downloads import NotFetched, fetch

MAX_PAGE_BYTES = 16 * 1024 * 1024
PAGE_SECONDS = 20.0
_ACCEPT = "text/html, application/pdf, text/*;q=0.9, */*;q=0.5"
_MOST_PASSAGES = 8
_WORD = re.compile(r"[^\s<>\"`\u3000-\u3002\u300c-\u300f\uff01\uff08\uff09\uff0c\u201c\u201d]+")
# A link in Markdown, a list, and writing that puts no space after a URL.
_WITHIN_A_WORD = re.compile(r"\]\(|[,;](?=https?://)|[\u2e80-\uffef]+")
_SCHEME = re.compile(r"https?://", re.IGNORECASE)
_AROUND_A_URL = ".,;:!?'*_()[]{}"
_MOST_MARKS = 6  # after a URL


def as_named(asked: str, state: State, history: list[Item]) -> str | None:
    """The session's own spelling of the URL that the model asks for, if the session has it."""
    url = web_url(_with_scheme(asked.strip()))
    if url is None:
        return None
    # A sub-agent's task is a user's message, but a model wrote it.
    people = ("system", "developer") + (() if state.requested.delegated else ("user",))
    said = (item.text for item in history if type(item) is Message and item.role in people)
    found = (source.url for source in sources_in(history))
    for named in chain(found, _urls_written([state.request.instructions or "", *said], url)):
        candidate = web_url(named)
        if candidate and _page_of(candidate) == _page_of(url):
            return named
    return None


async def read_page(url: str, domains: Domains) -> Extracted:
    """Raises `NotFetched` or `Unreadable`."""

    def check(each: str) -> None:
        if not domains.permits(each):
            raise NotFetched("it leads outside the domains that this request allows")

    with briefly():
        page = await fetch(url, _ACCEPT, MAX_PAGE_BYTES, PAGE_SECONDS, check)
        return await extract(bytes(page.content), media_type=page.media_type, web_page=True)


def excerpt(page: Extracted, find: str, room: int) -> tuple[str, str | None]:
    """At most `room` characters of the page, and a notice if that is not what was asked for."""
    text = page.text
    words = _comparable(" ".join(find.split()))
    places = _places(words, text, room) if words else []
    notices = [f"Only the start of the page was read: {page.cut}."] if page.cut else []
    if words and not places:
        notices.append("The page does not have the text in `find`.")
    if len(text) > room and places:
        each = room // len(places)
        starts = [max(place - each // 5, 0) for place in places]
        ends = [*starts[1:], len(text)]
        passages = (text[a : min(a + each, b)] for a, b in zip(starts, ends, strict=True))
        text = "\n[…]\n".join(passages)
        notices.append("These are the first passages that have the text in `find`.")
    elif len(text) > room:
        notices.append(
            f"These are the first {room} of {len(text)} characters. Use `find` for more."
        )
        text = text[:room]
    return text, " ".join(notices) or None


def _places(words: str, text: str, room: int) -> list[int]:
    """Where they first occur, so far apart that their passages do not overlap."""
    plain = _comparable(text)
    places: list[int] = []
    place = plain.find(words)
    while place >= 0 and len(places) < _MOST_PASSAGES:
        places.append(place)
        place = plain.find(words, place + room // _MOST_PASSAGES * 4 // 5)
    return places


def _comparable(text: str) -> str:
    """Of the same length: only a dotted capital I would grow in lower case."""
    return text.replace("İ", "i").lower().replace("\n", " ").replace("\xa0", " ")


def _with_scheme(text: str) -> str:
    return text if _SCHEME.match(text) else f"https://{text}"


def _page_of(url: URL) -> tuple[object, ...]:
    return host_of(url), url.is_default_port() or url.port, url.path.rstrip("/"), url.query_string


def _urls_written(texts: Iterable[str], like: URL) -> Iterator[str]:
    """Those with its host, each with and without the punctuation that follows it."""
    hosts = {host_of(like), _readable_host(like)}
    for text in texts:
        lowered = text.lower()
        if not any(host in lowered for host in hosts):
            continue
        for word in dict.fromkeys(_WORD.findall(text)):
            if not any(host in word.lower() for host in hosts):
                continue
            for part in (word, *_WITHIN_A_WORD.split(word)):
                scheme = _SCHEME.search(part)
                url = part[scheme.start() :] if scheme else _with_scheme(part.lstrip(_AROUND_A_URL))
                marks = min(len(url) - len(url.rstrip(_AROUND_A_URL)), _MOST_MARKS)
                yield from (url[: len(url) - dropped] for dropped in range(marks, -1, -1))


def _readable_host(url: URL) -> str:
    try:
        return (url.host or "").lower()
    except UnicodeError:
        return host_of(url)
