"""Domains, the answers of search servers, and the URLs that a person wrote."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.calls.hosted.web.domains import Domains
from orchestrator.calls.hosted.web.mcp_search import arguments_for
from orchestrator.calls.hosted.web.pages import as_named, excerpt
from orchestrator.calls.hosted.web.results import SearchFailed, pages_in_text
from orchestrator.core.items import user_message
from orchestrator.core.problems import Problem
from orchestrator.core.tools import DomainFilters
from orchestrator.safety.documents import Extracted


@pytest.mark.parametrize(
    ("entry", "covered", "others"),
    [
        (
            "bees.example",
            "https://bees.example HTTP://Docs.BEES.example:8080/a https://bees.example./",
            "https://notbees.example https://bees.example.org https://a.example/bees.example",
        ),
        (" HTTPS://Bees.Example/ ", "http://bees.example/a?b", "https://example"),
        ("*.bees.example", "https://a.bees.example", "https://abees.example"),
        (".example", "https://bees.example", "https://example.org"),
        ("a.bees.example", "https://b.a.bees.example", "https://bees.example"),
        (
            "BÜCHER.example",
            "https://xn--bcher-kva.example https://bücher.example",
            "http://b.example",
        ),
        ("xn--bcher-kva.example", "https://www.Bücher.example/", "https://bucher.example"),
        ("bees.example:81", "http://bees.example:81/", "http://bees.example/"),
        (
            "b.example/docs",
            "http://b.example/docs http://b.example/Docs/a?b http://b.example//%64ocs/ "
            "http://b.example/x/../docs http://b.example/x%2f..%2fdocs",
            "http://b.example/ http://b.example/docsets http://b.example/docs/%2e%2e/x",
        ),
        ("b.example/*", "http://b.example http://b.example/a/b", "http://c.example/a"),
        ("b.example/*/news", "http://b.example/en/news/1", "http://b.example/en/sport"),
        ("b.example/[a]", "http://b.example/%5Ba%5D", "http://b.example/a"),
    ],
)
def test_what_a_domain_covers(entry, covered, others):
    allowing = Domains(DomainFilters(allowed_domains=[entry]), "")
    blocking = Domains(DomainFilters(blocked_domains=[entry]), "")
    for url in [*covered.split(), *others.split()]:
        is_covered = url in covered.split()
        assert (allowing.permits(url), blocking.permits(url)) == (is_covered, not is_covered), url


@pytest.mark.parametrize(
    "url",
    [
        "javascript:alert(1)",
        "file:///notes",
        "https://a.example\\@b.example",
        "https://a.example@b.example",
        "https://%61.example",
        "https://a.example:port",
        "https://a.example/\nb",
    ],
)
def test_what_is_not_plainly_a_web_page_is_never_a_result(url):
    assert not Domains(None, "").permits(url)


A = "https://a.example/one_(1)"
B = "https://b.example/"


def both(form, gap="\n\n"):
    pages = [(1, "First: a page", A, "Bees dance."), (2, "Second", B, "Wasps sting.")]
    return gap.join(form.format(n=n, title=t, url=u, text=x) for n, t, u, x in pages)


AS_JSON = both('{{"url": "{url}", "title": "{title}", "description": "{text}"}}', "\n")
OBJECTS = list(map(json.loads, AS_JSON.split("\n")))


@pytest.mark.parametrize(
    "answer",
    [
        AS_JSON,
        json.dumps(OBJECTS, indent=2),
        "Two hits:\n" + json.dumps({"query": "x", "data": {"web": OBJECTS}}),
        both('{{"name": "{title}", "link": "{url}", "highlights": ["{text}"]}}'),
        both("Title: {title}\nDescription: {text}\nURL: {url}\nRelevance Score: 0.9"),
        "Detailed Results:\n\n" + both("Title: {title}\nURL: {url}\nContent: {text}", "\n"),
        "Found 2 search results:\n\n" + both("{n}. {title}\n   URL: {url}\n   Summary: {text}"),
        "-----\n" + both("{n}: {title}\n{url}\nPublished Date: 2026\n{text}"),
        both("{title}\n{url}\n{text}"),
        both("## {title}\n**URL:** {url}\n\n{text}"),
        both("{n}. **[{title}]({url})**\n{text}"),
        both("[{title}]({url}): {text}", "\n"),
    ],
)
def test_the_usual_shapes_of_an_answer_are_read(answer):
    assert [(page.title, page.url, page.text) for page in pages_in_text(answer)] == [
        ("First: a page", A, "Bees dance."),
        ("Second", B, "Wasps sting."),
    ]


@pytest.mark.parametrize("answer", ["", "[]", '{"hits": []}', '🔍 No results found for "x".'])
def test_an_answer_may_say_that_there_is_nothing(answer):
    assert pages_in_text(answer) == []


@pytest.mark.parametrize(
    "answer",
    [
        "Rate limit reached.",
        '{"error": "bad key", "results": []}',
        '{"results": [], "unresponsive_engines": [["brave", "timeout"]]}',
        "[\n" * 5000,
    ],
    ids=lambda answer: answer[:20],
)
def test_any_other_answer_without_a_page_is_a_failure(answer):
    with pytest.raises(SearchFailed):
        pages_in_text(answer)


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("properties", "required", "arguments"),
    [
        ({"lang": TEXT, "Q": TEXT}, [], {"Q": "x site:a.example"}),
        ({"n": {"type": "integer"}, "terms": {}}, [], {"terms": "x site:a.example"}),
        ({"queries": {"type": "array"}}, ["queries"], {"queries": ["x site:a.example"]}),
        (
            {"query": TEXT, "include_domains": {"type": "array"}},
            ["query"],
            {"query": "x", "include_domains": ["a.example"]},
        ),
    ],
)
def test_the_arguments_follow_from_the_schema(properties, required, arguments):
    domains = Domains(DomainFilters(["a.example"]), "")
    assert (
        arguments_for("x", domains, {"properties": properties, "required": required}) == arguments
    )


def test_an_unclear_schema_is_not_guessed_at():
    with pytest.raises(Problem, match="It has: a, b"):
        arguments_for("x", Domains(None, ""), {"properties": {"a": TEXT, "b": TEXT}})


def named(asked, said, delegated=False):
    state = SimpleNamespace(
        request=SimpleNamespace(instructions=None), requested=SimpleNamespace(delegated=delegated)
    )
    return as_named(asked, state, [user_message(said)])


@pytest.mark.parametrize("url", [A, B, "http://a.example/x?a=1&b=%2F", "https://bücher.example/ü"])
@pytest.mark.parametrize(
    "said", ["{}", "Read {}.", "(see {}), ok?", "<{}>", "[it]({})", "'{}'", "**{}**", "読む「{}」"]
)
def test_a_url_is_found_in_a_sentence(url, said):
    assert named(url, said.format(url)) == url


@pytest.mark.parametrize(
    ("said", "asked", "opened"),
    [
        ("Summarise a.example/post.", "https://a.example/post", "https://a.example/post"),
        ("Compare https://a.example/x,https://b.example/y", "b.example/y", "https://b.example/y"),
        ("https://a.example/xを読んで", "https://a.example/x", "https://a.example/x"),
        ("https://a.example/x", "http://a.example/x", "https://a.example/x"),
        ("https://a.example.org", "https://a.example", None),
        ("Write to ada@a.example", "https://a.example", None),
    ],
)
def test_only_the_persons_own_spelling_is_opened(said, asked, opened):
    assert named(asked, said) == opened


def test_a_sub_agents_task_is_not_a_persons_word():
    assert named(B, B, delegated=True) is None


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=30))
def test_passages_fit_and_begin_with_the_first_match(gaps):
    text = "".join(f"{'z' * gap} queen {number};" for number, gap in enumerate(gaps))
    shown, _ = excerpt(Extracted(text), "Queen", 4000)
    assert "queen 0;" in shown and len(shown.replace("\n[…]\n", "")) <= 4000
    assert all(passage in text for passage in shown.split("\n[…]\n"))
