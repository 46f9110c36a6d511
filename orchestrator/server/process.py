"""Serving the app with uvicorn, and draining it on SIGTERM."""

from __future__ import annotations

import gc
import socket

import structlog
import uvicorn

from orchestrator.core.problems import Problem
from orchestrator.server.app import create_app
from orchestrator.settings import Settings

logger = structlog.get_logger()


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.app = create_app(settings)
        super().__init__(
            uvicorn.Config(
                self.app,
                lifespan="off",  # `serve` enters it, so that a Problem reaches the caller as it is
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
        # Signals are captured first and raised again last, once the runtime has closed.
        with self.capture_signals():
            async with self.app.router.lifespan_context(self.app):
                await self._serve(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Keep listening meanwhile: probes must see that we are not ready, and callers why.
        await self.app.state.runtime.drain()
        await super().shutdown(sockets)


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


def serve(settings: Settings) -> None:
    if not settings.engine and not settings.models:
        raise Problem("No model is configured. Pass --engine URL, or list [models] in the config.")
    with bind(settings) as listener:
        server = Server(settings)
        logger.info("starting", url=f"http://{settings.host}:{listener.getsockname()[1]}/v1")
        # Little here forms cycles, so collecting as often as Python would is wasted CPU.
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        server.run([listener])
