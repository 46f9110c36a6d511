"""Serving the app with uvicorn, and draining it on SIGTERM.

This and protocol.py override methods of uvicorn's that are not public. So its version is capped,
and tests/unit/test_dependencies.py checks what we rely on.
"""

from __future__ import annotations

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from types import FrameType

import anyio
import uvicorn

from orchestrator.api.access import MAKE_A_KEY, is_loopback
from orchestrator.concurrency.beat import until_beat
from orchestrator.concurrency.waiting import together, until_first_ends
from orchestrator.config import require_engine
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import configure, get_logger
from orchestrator.server import workers
from orchestrator.server.allocator import keep_trimming, tune_allocator
from orchestrator.server.app import create_app
from orchestrator.server.hangup import survive_hangups
from orchestrator.server.protocol import BoundedHttp, BoundedSocket
from orchestrator.server.reloading import Reloader
from orchestrator.settings import Settings

logger = get_logger(__name__)

_TICKS_A_SECOND = 4


class Server(uvicorn.Server):
    def __init__(
        self,
        settings: Settings,
        on_serving: Callable[[Settings], None] = lambda _: None,
        reread: Callable[[], Settings] | None = None,
    ) -> None:
        """With `reread`, SIGHUP reloads, and `on_serving` is told the new settings."""
        self._reread = reread
        self.settings = settings
        self._on_serving = on_serving
        self._tick = asyncio.Event()
        self._exiting = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.app = create_app(settings)
        super().__init__(
            uvicorn.Config(
                self.app,
                lifespan="off",  # `serve` enters it, so that a Problem reaches the caller as it is
                http=BoundedHttp,
                ws=BoundedSocket,
                ws_per_message_deflate=False,  # one read could inflate to many full messages
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,  # longer than clients and load balancers keep connections
                timeout_graceful_shutdown=1,
                ws_max_size=settings.max_body_bytes,
            )
        )

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self.capture_signals():
            async with self.app.router.lifespan_context(self.app):
                for host in (listener.getsockname()[0] for listener in sockets or []):
                    if not is_loopback(host) and not self.app.state.services.keys.required:
                        raise Problem(f"Listening on {host} needs an API key. {MAKE_A_KEY}")
                services = self.app.state.services
                trim = partial(keep_trimming, services.capacity.bytes, self._tick.wait)
                services.tasks.start_chore("trim the heap", trim, vital=False)
                await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.collect(0)  # or the first streams would stall for what starting has made
        self._listeners = sockets or []
        self._on_serving(self.settings)
        if self._reread:
            reloader = Reloader(self.app.state, self._reread, self._on_serving)
            watch = partial(reloader.watch, self._tick.wait)
            self.app.state.services.tasks.start_chore("reload", watch, vital=False)

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second, to see whether it should exit."""
        self._loop = asyncio.get_running_loop()
        for counter in cycle(range(_TICKS_A_SECOND)):  # at 0, uvicorn renews the Date header
            if await self.on_tick(counter) or workers.orphaned():
                return
            self._tick.set()
            self._tick.clear()
            await self._accept_backlog()
            with anyio.move_on_after(until_beat(1 / _TICKS_A_SECOND)):
                await self._exiting.wait()

    async def _accept_backlog(self) -> None:
        """uvloop accepts one connection a turn, so on a busy loop a queue waits for seconds."""
        waiting = []
        for listener in self._listeners:
            with suppress(OSError):  # none is left, or no descriptor is
                for _ in range(self.config.backlog):
                    waiting.append(listener.accept()[0])
        await together(partial(self._adopt, accepted) for accepted in waiting)

    async def _adopt(self, accepted: socket.socket) -> None:
        protocol = partial(BoundedHttp, self.config, self.server_state, self.lifespan.state)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, accepted)
        except Exception:  # its caller may have left already, and one connection stops no server
            accepted.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn, do not raise the signal again at the end: a drain is a clean exit."""
        self.force_exit |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True
        if self._loop and self._loop.is_running():
            self._loop.call_soon_threadsafe(self._exiting.set)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Keep listening meanwhile: probes must see that we are not ready, and callers why.
        logger.info("draining", seconds=self.settings.drain_seconds)
        drain = partial(self.app.state.services.runtime.drain, self.settings.drain_seconds)
        await until_first_ends(drain, self._second_signal)
        await super().shutdown(sockets)

    async def _second_signal(self) -> None:
        while not self.force_exit:
            await anyio.sleep(0.1)


def bind(settings: Settings) -> socket.socket:
    """Bound, and not yet listening: nothing connects until the server is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        where = f"{settings.host}:{settings.port}"
        raise Problem(
            f"Cannot listen on {where}: {error.strerror}. Check --host and --port."
        ) from None
    return listener


def storage_policy(settings: Settings) -> str:
    unstored = (
        "Everything is logged in full: `store: false` and DELETE only hide a response."
        if settings.keep_unstored
        else "`store: false` keeps no content, and DELETE erases."
    )
    days = settings.retention_days
    if days:
        return f"{unstored} A session is erased {days:g} days after its newest response."
    return f"{unstored} Nothing is pruned."


def serve(settings: Settings, reread: Callable[[], Settings] | None = None) -> None:
    """`reread` gives the settings as they are written now. Workers get it pickled."""
    require_engine(settings)
    configure(settings.log_level)
    _allow_open_files()
    with bind(settings) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        logger.info("starting", url=f"http://{host}:{listener.getsockname()[1]}/v1")
        logger.info("storage", policy=storage_policy(settings))
        if settings.workers == 1:
            _serve_here(settings, listener, lambda _: None, reread)
        else:
            workers.supervise(partial(_serve_here, reread=reread), settings, listener)


def _allow_open_files() -> None:
    """A stream takes two sockets, so the usual soft limit of 1,024 would be met before ours."""
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # macOS reports a hard limit that it may not grant
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _serve_here(
    settings: Settings,
    listener: socket.socket,
    on_serving: Callable[[Settings], None],
    reread: Callable[[], Settings] | None,
) -> None:
    """What each serving process runs. A worker is spawned: it inherits only the environment."""
    survive_hangups()
    configure(settings.log_level)
    tune_allocator()
    server = Server(settings, on_serving, reread)
    # Little here forms cycles, so collecting as often as Python would is wasted CPU.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    server.run([listener])
