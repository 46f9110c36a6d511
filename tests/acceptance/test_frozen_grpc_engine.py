"""A gRPC engine that stops answering, and breaks no connection."""

import threading
import time

import anyio
import pytest

from orchestrator.concurrency.tasks import open_tasks
from orchestrator_adapters import connect
from tests.support.faults import final
from tests.support.fronted_engine import FrontedEngine
from tests.support.grpc_engine import GrpcDouble
from tests.support.routing import all_up, ask, tries
from tests.support.server import wait_until


class Freezing(GrpcDouble):
    frozen = ""  # the method that does not answer

    def __init__(self):
        super().__init__("vllm")
        self.waiting = threading.Event()

    def _stall(self, method, context):
        while self.frozen == method and context.is_active():
            self.waiting.set()
            time.sleep(0.01)

    def _model_info(self, request, context):
        self._stall("info", context)
        return super()._model_info(request, context)

    def _tokenizer(self, request, context):
        self._stall("tokenizer", context)
        yield from super()._tokenizer(request, context)


@pytest.mark.parametrize("method", ["info", "tokenizer"])
async def test_a_wait_for_it_that_is_given_up_ends_only_that_wait(method):
    with Freezing() as double:
        double.frozen = method
        async with open_tasks() as tasks, anyio.create_task_group() as group:

            async def give_up():
                while not double.waiting.is_set():
                    await anyio.sleep(0.01)
                scope.cancel()

            with anyio.CancelScope() as scope:
                group.start_soon(give_up)
                await connect(double.url, tasks=tasks)
    assert scope.cancelled_caught


def test_it_is_left_by_requests_with_no_output_and_used_again_once_it_answers(serve, monkeypatch):
    monkeypatch.setattr("orchestrator.models.replica_group._CHECK_SECONDS", 0.02)
    with Freezing() as double, FrontedEngine() as spare:
        models = {"m": {"engine": double.url, "fallback": "n"}, "n": {"engine": spare.url}}
        server = serve(engine=[], models=models, default_model="m")
        all_up(server, 1, "m")
        double.says([], hold=threading.Event(), finish="length")
        waiting = ask(server, background=True)
        wait_until(lambda: double.requests)
        with monkeypatch.context() as hurried:
            hurried.setattr("orchestrator.models.replica_group._ANSWER_SECONDS", 0.3)
            double.frozen = "info"
            wait_until(double.aborted.is_set, 30)
        assert final(server, waiting.id)["status"] == "completed"
        assert tries(server, waiting) == [double.url, spare.url]
        double.frozen = ""
        all_up(server, 1, "m")
