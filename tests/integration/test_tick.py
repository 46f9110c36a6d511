"""The tick, on real connections. Where the order of things matters, the test rings it by hand."""

import asyncio
import ssl
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
import trustme

from orchestrator.engine import ChatRequest
from orchestrator.generation import pacer as pacer_module
from orchestrator.generation.pacer import Pacer, tick_seconds
from orchestrator_adapters import connect
from tests.support.generating import Run, catalog_of
from tests.support.manual_engine import CHUNKED, CLOSING, ManualEngine
from tests.support.streams import closing

QUIET = 2  # up to this many streams, nothing waits
CHAT = ChatRequest(model="manual", request_id="0" * 32, max_tokens=9, messages=[])


@pytest.fixture
def tls(monkeypatch, tmp_path):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


@pytest.fixture(params=["uvloop", "asyncio"])
def run_on_loop(request):
    if request.param == "uvloop":
        pytest.importorskip("uvloop")
    options = {"use_uvloop": request.param == "uvloop"}
    return lambda work: anyio.run(work, backend_options=options)


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.002)


async def rest_of(stream):
    text = ""
    while stream.ending is None:
        text += "".join(chunk for part in await stream.read() for chunk in part.texts)
    return text, stream.ending.finish


@pytest.mark.parametrize("headers", [CHUNKED, CLOSING], ids=["chunked", "until closed"])
def test_paused_https_streams_keep_their_end_without_close_notify(run_on_loop, tls, headers):
    async def read_forty():
        async with closing(await connect(server.url)) as engine:
            streams = [await engine.generate(CHAT) for _ in range(40)]
            for stream in streams:
                stream.pause()
            for written in server.streams:
                written.finish("The end.")
                written.close()
            return [await rest_of(stream) for stream in streams]

    with ManualEngine(headers, tls) as server:
        assert run_on_loop(read_forty) == [("The end.", "stop")] * 40


def test_a_paused_https_stream_that_is_cut_keeps_its_text_and_fails(run_on_loop, tls):
    async def read_cut():
        async with closing(await connect(server.url, timeout=20)) as engine:
            stream = await engine.generate(CHAT)
            stream.pause()
            server.streams[0].say("Half")
            server.streams[0].close()
            await anyio.sleep(0.02)
            assert stream.poll() is None
            return await rest_of(stream), stream.ending.error.status

    with ManualEngine(tls=tls) as server:
        assert run_on_loop(read_cut) == (("Half", "error"), 503)


def test_an_https_stream_that_is_read_late_keeps_its_end(run_on_loop, tls):
    """It is just over what is buffered for a slow reader, so the connection pauses by itself."""

    def write(stream):
        for _ in range(1100):
            stream.say("x" * 950)
        stream.finish()
        stream.close()

    async def read_late():
        async with closing(await connect(server.url)) as engine:
            stream = await engine.generate(CHAT)
            await anyio.sleep(0.3)
            text, finish = await rest_of(stream)
            return len(text), finish

    with ManualEngine(tls=tls, on_stream=write) as server:
        assert run_on_loop(read_late) == (1100 * 950, "stop")


class Crowd:
    """Generations that share a pacer. `due` holds the ticks that wait to be rung."""

    def __init__(self, server, model, group, pacer):
        self.written = server.streams
        self.runs = []
        self.scopes = []
        self.due = []
        self.stopping = set()  # each of these is cancelled by its next event
        self._model = model
        self._group = group
        self._pacer = pacer

    async def add(self, count, lead=()):
        """Start generations, and see each take its first word."""
        for _ in range(count):
            await self._add_one(lead)

    async def _add_one(self, lead):
        run = Run(self._model, pacer=self._pacer)
        run.job.append = partial(self._append, run)
        self.runs.append(run)
        self.scopes.append(anyio.CancelScope())
        self._group.start_soon(self._generate, run, self.scopes[-1])
        await until(lambda: run.accepted)
        for chunk in lead:
            self.written[-1].say(chunk)
            await anyio.sleep(0.01)  # so that it is a read of its own
        self.written[-1].say("a")
        await until(lambda: run.text == "a")

    def _append(self, run, event):
        run.events.append(event)
        if run in self.stopping:
            self.scopes[self.runs.index(run)].cancel()

    async def _generate(self, run, scope):
        with scope:
            await run

    def call_later(self, seconds, tick, context):
        self.due.append((seconds, tick))

    def create_future(self):
        return asyncio.get_running_loop().create_future()

    def ring(self):
        _, tick = self.due.pop()
        tick()

    async def ring_until(self, condition):
        """What was written may take a moment to arrive."""
        with anyio.fail_after(20):
            while not condition():
                if self.due:
                    self.ring()
                await anyio.sleep(0.002)

    @property
    def texts(self):
        return [run.text for run in self.runs]


@pytest.fixture
def crowd_of(monkeypatch):
    @asynccontextmanager
    async def crowd_of(count, max_tick=1, tls=None):
        with ManualEngine(tls=tls) as server:
            async with catalog_of(server) as catalog, anyio.create_task_group() as group:
                crowd = Crowd(server, await catalog.model(None), group, Pacer(max_tick))
                timers = SimpleNamespace(get_running_loop=lambda: crowd)
                monkeypatch.setattr(pacer_module, "asyncio", timers)
                await crowd.add(count)
                yield crowd
                group.cancel_scope.cancel()

    return crowd_of


@pytest.mark.parametrize(
    ("streams", "most", "seconds"),
    [
        (QUIET, 0.1, 0),
        (QUIET + 1, 0.1, 0.024),
        (30, 0.1, 0.024),
        (100, 0.1, 0.08),
        (5000, 0.1, 0.1),
        (10, 0.01, 0.01),
        (5000, 0, 0),
    ],
)
def test_the_tick_grows_with_the_streams_up_to_its_limit(streams, most, seconds):
    assert tick_seconds(streams, most) == pytest.approx(seconds)


@pytest.mark.parametrize(("count", "max_tick"), [(QUIET, 1), (QUIET + 4, 0)])
async def test_nothing_waits_with_few_streams_or_with_the_tick_off(crowd_of, count, max_tick):
    async with crowd_of(count, max_tick) as crowd:
        for stream in crowd.written:
            stream.say("b")
        await until(lambda: crowd.texts == ["ab"] * count)
        assert not crowd.due


@pytest.mark.parametrize("lead", [(), ("\n", "\n")], ids=["at once", "after what is not shown"])
async def test_a_first_word_never_waits(crowd_of, lead):
    async with crowd_of(QUIET + 1) as crowd:
        assert crowd.due
        await crowd.add(3, lead)
        assert crowd.texts == ["a"] * (QUIET + 4)


async def test_paused_streams_are_read_together_with_all_that_came_meanwhile(crowd_of):
    async with crowd_of(QUIET + 4, max_tick=0.005) as crowd:
        for word in "bc":
            for stream in crowd.written[QUIET:]:
                stream.say(word)
        crowd.written[0].say("b")  # it was last read while all was quiet, so it is not paused
        await until(lambda: crowd.texts[0] == "ab")
        assert crowd.texts[QUIET:] == ["a"] * 4
        assert [seconds for seconds, _ in crowd.due] == [0.005]
        await crowd.ring_until(lambda: crowd.texts[QUIET:] == ["abc"] * 4)
        assert len(crowd.due) == 1


async def test_a_stream_that_ends_while_paused_loses_nothing_and_leaves_the_crowd(crowd_of):
    async with crowd_of(QUIET + 2) as crowd:
        for stream in crowd.written[QUIET:]:
            stream.finish("z")
            stream.close()
        await crowd.ring_until(lambda: all(run.ended for run in crowd.runs[QUIET:]))
        assert [(run.text, run.finished.finish) for run in crowd.runs[QUIET:]] == [
            ("az", "stop")
        ] * 2
        crowd.written[0].say("b")
        await until(lambda: crowd.texts[0] == "ab")
        assert not crowd.due


async def test_a_paused_stream_is_cancelled_at_once_and_the_others_go_on(crowd_of):
    async with crowd_of(QUIET + 2) as crowd:
        crowd.scopes[QUIET].cancel()
        crowd.scopes[0].cancel()
        await until(lambda: crowd.runs[QUIET].ended and crowd.runs[0].ended)
        assert crowd.runs[QUIET].finished.finish == "cancelled"
        assert await anyio.to_thread.run_sync(crowd.written[QUIET].peer.recv, 1) == b""
        crowd.written[-1].say("b")
        crowd.ring()
        await until(lambda: crowd.texts[-1] == "ab")
        assert not crowd.due


async def test_a_stream_stays_in_the_tick_through_a_short_silence_but_not_a_long_one(crowd_of):
    async with crowd_of(QUIET + 1) as crowd:
        crowd.ring()
        crowd.ring()
        crowd.written[-1].say("b")
        await anyio.sleep(0.02)
        assert crowd.texts[-1] == "a"
        await crowd.ring_until(lambda: crowd.texts[-1] == "ab")
        await crowd.ring_until(lambda: not crowd.due)
        crowd.written[-1].say("c")
        await until(lambda: crowd.texts[-1] == "abc")


async def test_https_streams_wait_for_the_tick_too(crowd_of, tls):
    async with crowd_of(QUIET + 1, tls=tls) as crowd:
        crowd.written[-1].say("b")
        await anyio.sleep(0.02)
        assert crowd.texts[-1] == "a"
        crowd.ring()
        await until(lambda: crowd.texts[-1] == "ab")
        assert len(crowd.due) == 1


async def test_a_stream_that_is_cut_while_paused_keeps_its_text_and_fails(crowd_of):
    async with crowd_of(QUIET + 1) as crowd:
        crowd.written[-1].say("b")
        crowd.written[-1].close()
        await crowd.ring_until(lambda: crowd.runs[-1].ended)
        assert (crowd.texts[-1], crowd.runs[-1].finished.finish) == ("ab", "error")


@pytest.mark.parametrize("error", [LookupError, StopIteration])
async def test_output_is_taken_in_its_own_context_and_an_error_stays_with_its_own_task(error):
    owner = ContextVar("owner")
    taken = []
    outcomes = {}

    async def follow(name, stream):
        def take(parts):
            if name == "failing":
                raise error
            taken.append((owner.get(), parts[0].texts))
            return True

        owner.set(name)
        try:
            outcomes[name] = await pacer.pace(stream, take)
        except (LookupError, RuntimeError):  # the latter is what a coroutine makes of StopIteration
            outcomes[name] = "raised"

    pacer = Pacer(0.02)
    names = ["first", "second", "failing", "last"]
    with ManualEngine() as server:
        async with closing(await connect(server.url)) as engine:
            streams = [await engine.generate(CHAT) for _ in names]
            for written in server.streams:
                written.say("a")
            async with anyio.create_task_group() as group:
                for name, stream in zip(names, streams, strict=True):
                    group.start_soon(follow, name, stream)
    assert outcomes == {"first": False, "second": False, "failing": "raised", "last": True}
    assert taken == [("last", ["a"])]


async def test_output_that_stops_its_own_generation_at_a_tick_spares_the_others(crowd_of):
    """As when it uses up a quota."""
    async with crowd_of(QUIET + 2) as crowd:
        stopped = crowd.runs[QUIET]
        crowd.stopping.add(stopped)
        for stream in crowd.written[QUIET:]:
            stream.say("b")
        await crowd.ring_until(lambda: stopped.ended and crowd.texts[-1] == "ab")
        assert (stopped.text, stopped.finished.finish) == ("ab", "cancelled")
