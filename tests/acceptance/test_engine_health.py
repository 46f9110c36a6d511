"""Frontends with no workers, proxies, engines with no list of models, and Retry-After."""

import time
from email.utils import formatdate

import pytest

from tests.support.fronted_engine import FrontedEngine
from tests.support.server import wait_until


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr("orchestrator.models.replica_group._CHECK_SECONDS", 0.02)


@pytest.fixture
def no_checks(monkeypatch):
    monkeypatch.setattr("orchestrator.models.replica_group._CHECK_SECONDS", 600)


def post(server, **body):
    return server.http.post("/v1/responses", json={"input": "Hi"} | body)


def answers(server, count=12, **body):
    replies = [post(server, input=f"Question {n}", **body).json() for n in range(count)]
    return {reply["error"]["message"] if reply["error"] else text_of(reply) for reply in replies}


def text_of(reply):
    return reply["output"][0]["content"][0]["text"]


def health(server):
    return server.http.get("/health").status_code


def test_a_frontend_that_has_lost_its_workers_costs_no_request(serve, no_checks):
    with FrontedEngine("dynamo") as good, FrontedEngine("dynamo", answer="Other") as bare:
        server = serve(engine=[good.url, bare.url])
        wait_until(lambda: len(answers(server)) == 2)
        bare.lose_workers()
        bare.paths.clear()
        assert answers(server) == {"Hello"}
        assert bare.paths == ["/v1/completions"]


@pytest.mark.parametrize("loss", ["every worker", "this model's"])
def test_a_model_that_is_lost_between_checks_is_unavailable_and_tried_again(serve, no_checks, loss):
    with FrontedEngine("dynamo") as front:
        server = serve(engine=front.url, engine_retries=1)
        if loss == "every worker":
            front.lose_workers()
        front.model = "another"
        refused = post(server, model="scripted")
        assert (refused.status_code, front.paths.count("/v1/completions")) == (503, 2)


def test_a_frontend_with_no_workers_is_down_until_they_are_back(serve, quick_checks):
    with FrontedEngine("dynamo") as front:
        server = serve(engine=front.url)
        front.lose_workers()
        assert post(server, model="scripted").status_code == 503
        wait_until(lambda: health(server) == 503, 5)
        assert "serves no model" in post(server, model="scripted").json()["error"]["message"]
        front.listing = None
        front.statuses = {}
        wait_until(lambda: health(server) == 200)
        assert text_of(post(server).json()) == "Hello"


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])  # the second answers to any name
@pytest.mark.parametrize("in_section", [False, True])
def test_a_replica_that_lacks_the_model_gets_none_of_its_requests(
    serve, quick_checks, kind, in_section
):
    with FrontedEngine(kind, "big") as good, FrontedEngine(kind, "other", "Wrong") as wrong:
        urls = [wrong.url, good.url]
        server = serve(engine=urls, models={"big": {}} if in_section else {})
        wait_until(lambda: all(each.paths.count("/v1/models") > 6 for each in (good, wrong)), 5)
        assert answers(server, model="big") == {"Hello"}
        assert wrong.requests == []
        assert answers(server, 3, model="other") == {"Wrong"}


def test_llama_cpp_replicas_that_list_their_files_paths_serve_one_model(serve):
    with (
        FrontedEngine("llamacpp", "/a/model.gguf") as first,
        FrontedEngine("llamacpp", "/b/model.gguf", "Other") as second,
    ):
        server = serve(engine=[], models={"mine": {"engine": [first.url, second.url]}})
        wait_until(lambda: answers(server) == {"Hello", "Other"})


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_a_health_route_that_waits_behind_generations_does_not_take_an_engine_down(serve, kind):
    with FrontedEngine(kind) as front:
        front.statuses["/health"] = None
        server = serve(engine=front.url)
        assert health(server) == 200
        assert ("/health" in front.paths) == (kind != "sglang")  # there it costs a generation


@pytest.mark.parametrize("status", [403, 404, 503])
def test_an_engine_is_ready_behind_a_proxy_that_passes_only_v1(serve, status):
    with FrontedEngine() as front:
        front.beyond_v1 = status
        server = serve(engine=front.url)
        assert (health(server), text_of(post(server).json())) == (200, "Hello")


def test_an_engine_that_fails_its_own_health_route_is_down(serve, quick_checks):
    with FrontedEngine() as front:
        server = serve(engine=front.url)
        front.statuses["/health"] = 503
        wait_until(lambda: health(server) == 503)


def test_a_model_that_its_engine_lacks_is_down_and_the_rest_serve(serve, no_checks):
    with FrontedEngine() as front:
        server = serve(engine=front.url, models={"late": {"engine_model": "unloaded"}})
        assert (health(server), answers(server, 1, model="scripted")) == (200, {"Hello"})
        refused = post(server, model="late")
        assert refused.status_code == 503 and "does not serve 'unloaded'" in refused.text
        assert [model.id for model in server.client.models.list()] == ["scripted"]
        front.model = "unloaded"
        assert answers(server, 1, model="late") == {"Hello"}


@pytest.mark.parametrize("listed", ["granite:latest", "models/granite"])
@pytest.mark.parametrize("models", [{}, {"granite": {}}], ids=["top level", "section"])
def test_a_model_is_found_under_the_engines_longer_name(serve, listed, models):
    with FrontedEngine("ollama", listed) as front:
        front.listing = {"data": [{"id": "other:7b"}, {"id": listed}]}
        server = serve(engine=front.url, models=models)
        assert answers(server, 1, model="granite") == {"Hello"}
        assert front.requests[0]["model"] == listed


@pytest.mark.parametrize(
    ("kind", "status", "own"),
    [("generic", 404, {}), ("generic", 403, {}), ("trtllm", 404, {"engine_kind": "trtllm"})],
)
def test_an_engine_with_no_list_of_models_has_the_one_that_is_named(
    serve, quick_checks, kind, status, own
):
    with FrontedEngine(kind) as front:
        front.statuses["/v1/models"] = status
        section = {"engine": front.url, "engine_model": "scripted"} | own
        server = serve(engine=[], models={"hosted": section})
        assert (health(server), post(server).json().get("model")) == (200, "hosted")
    wait_until(lambda: health(server) == 503)


def test_at_the_top_level_that_is_the_default_model(serve):
    with FrontedEngine("generic") as front:
        front.statuses["/v1/models"] = 404
        assert "--default-model" in post(serve(engine=front.url)).json()["error"]["message"]
        assert answers(serve(engine=front.url, default_model="scripted"), 1) == {"Hello"}


def test_an_engine_whose_proxy_came_up_first_is_recognised_later(serve, quick_checks):
    with FrontedEngine() as front:
        front.statuses["/v1/models"] = 404
        server = serve(engine=front.url, default_model="scripted")
        front.statuses.clear()
        wait_until(lambda: server.services.catalog.find("scripted").mode == "raw")
        assert answers(server, 1) == {"Hello"} and "prompt" in front.requests[0]


def test_a_list_of_models_may_be_a_bare_array(serve):
    with FrontedEngine("generic") as front:
        front.listing = [{"id": "scripted"}]
        assert answers(serve(engine=front.url), 1) == {"Hello"}


@pytest.mark.parametrize("retries", [2, 0], ids=["its own retry", "the next request"])
def test_nothing_is_sent_before_retry_after_is_over(serve, retries):
    with FrontedEngine("generic") as front:
        server = serve(engine=front.url, engine_retries=retries)
        front.retry_after = "1"
        front.fails(429)
        began = time.monotonic()
        if not retries:
            assert post(server).status_code == 503
        assert answers(server, 1) == {"Hello"}
        assert time.monotonic() - began >= 1 and len(front.requests) == 2


@pytest.mark.parametrize("as_date", [False, True])
def test_a_wait_that_is_too_long_is_passed_to_the_caller(serve, as_date):
    with FrontedEngine("generic") as front:
        server = serve(engine=front.url)
        front.retry_after = formatdate(time.time() + 200, usegmt=True) if as_date else "200"
        front.fails(429, "Slow down.")
        first, second = post(server), post(server)
        assert "Slow down" in first.text and len(front.requests) == 1
        for reply in (first, second):
            assert reply.status_code == 503 and 150 < int(reply.headers["retry-after"]) <= 200
