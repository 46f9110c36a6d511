"""gRPC to one engine: its address, credentials and errors."""

from __future__ import annotations

import asyncio
import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import grpc
from grpc import StatusCode
from grpc.aio import AioRpcError
from yarl import URL

from orchestrator.engine import EngineError
from orchestrator_adapters import failures, tls
from orchestrator_adapters.extras import Extras, credentials
from orchestrator_adapters.proxy import HttpProxy, proxy_for
from orchestrator_adapters.retry_after import seconds_to_wait

_LOOKUP_SECONDS = 10
_SETTLE_SECONDS = 0.05
_OPTIONS: dict[str, Any] = {
    "grpc.max_receive_message_length": 64 << 20,
    "grpc.enable_retries": 0,  # ours are in the log
    "grpc.use_local_subchannel_pool": 1,
    # By default an engine that has come back could go unnoticed for two minutes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,  # despite its name, how long connecting may take
    # Servers punish frequent pings. These are set for their other effect: the kernel gives up on a
    # connection whose host has vanished.
    "grpc.keepalive_time_ms": 600_000,
    "grpc.keepalive_timeout_ms": 20_000,
}
_AS_HTTP = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,  # the output could not go on under its grammar
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 502,  # by a server that shuts down
    StatusCode.UNIMPLEMENTED: 502,  # another engine has taken the port
    StatusCode.UNAVAILABLE: 502,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_WAITS = {"retry-after": 1, "grpc-retry-pushback-ms": 0.001}  # trailers, and their units
# One status stands for several causes, which only its text tells apart.
_OVERLOADED = re.compile(r"queue|overload|too many|busy|capacity", re.IGNORECASE)
_BROKEN = re.compile(r"stream removed|rst_stream|socket closed|connection reset", re.IGNORECASE)
_NOT_CONNECTED = re.compile(r"failed to connect|resolving|dns resolution", re.IGNORECASE)
_WRONG_NAME = re.compile(r"hostname verification|not in peer certificate", re.IGNORECASE)
_PROXY_STATUS = re.compile(r"proxy returned response code (\d+)")
_METADATA = re.compile(r"(?!grpc-)[a-z0-9_.-]+(?<!-bin)")


class GrpcChannel:
    def __init__(self, url: str, api_key: str | None, timeout: float, extras: Extras) -> None:
        address = _address(url)
        secure = address.scheme == "grpcs"
        port = address.port or 443
        target = f"{address.host_subcomponent}:{port}"
        self.url = f"{address.scheme}://{target}"
        self.timeout = timeout
        if extras.body:
            raise EngineError("gRPC cannot carry engine_body. Leave it out.", param="engine_body")
        proxy = self._proxy = proxy_for(address.raw_host or "", port, tls=secure)
        headers, self.secrets = credentials(address, api_key, extras, proxy)
        self.metadata = _as_metadata(headers)
        options = list((_OPTIONS | _proxy_options(proxy)).items())
        if secure:
            trusted = grpc.ssl_channel_credentials(_authorities(extras.ca_file))
            self.raw = grpc.aio.secure_channel(f"dns:///{target}", trusted, options)
        else:
            self.raw = grpc.aio.insecure_channel(f"dns:///{target}", options)

    async def ask(self, method: Any, request: object) -> Any:
        """The reply to a call that never waits for the model. None if the server lacks it."""
        seconds = min(self.timeout, _LOOKUP_SECONDS)
        try:
            reply = await method(request, metadata=self.metadata, timeout=seconds)
        except AioRpcError as error:
            if error.code() is StatusCode.UNIMPLEMENTED:
                return None
            raise self.failure(error) from None
        except asyncio.CancelledError:
            # gRPC raises a new one, which no scope would know as its own, so it would end the task.
            await anyio.lowlevel.checkpoint_if_cancelled()
            raise
        if reply is None:
            raise self.unreadable()
        return reply

    def unreadable(self) -> EngineError:
        return failures.broken(f"{self.url} did not answer as an engine does. Check its version.")

    def failure(self, error: AioRpcError) -> EngineError:
        """The error that the same fault is over HTTP."""
        said = error.details() or error.code().name
        status = _AS_HTTP.get(error.code(), 500)
        if status == 502 and _NOT_CONNECTED.search(said):
            return self._unreachable(said)
        if status == 502 and _OVERLOADED.search(said):
            status = 429
        elif status == 500 and _BROKEN.search(said):
            status = 502
        elif status == 429 and "larger than max" in said:
            status = 413
        return failures.refusal(status, said, self.secrets, _wait_asked(error))

    def _unreachable(self, said: str) -> EngineError:
        start = f"Cannot reach the engine at {self.url}"
        proxy = self._proxy
        refused = _PROXY_STATUS.search(said)
        if proxy and refused:
            return failures.unavailable(f"{start}: {proxy.refusal(int(refused[1]))}")
        if proxy:
            start += f" through {proxy}"
        if _WRONG_NAME.search(said):
            return failures.unavailable(f"{start}: {tls.WRONG_NAME}")
        if "CERTIFICATE_VERIFY_FAILED" in said and "expired" not in said:
            return failures.unavailable(f"{start}: {tls.UNKNOWN_AUTHORITY}")
        reason = failures.redact(said.rpartition("last error: ")[2], self.secrets)
        fix = "Check that it is running, that this is its gRPC port, and whether it has TLS."
        return failures.unavailable(f"{start} ({reason}). {fix}")

    async def close(self, *, calls_ended: bool = False) -> None:
        await self.raw.close()
        if calls_ended:
            return
        # gRPC reports the end of a cancelled call a moment later, and has no way to wait for that.
        # If this event loop has closed by then, the report raises in the next one that uses gRPC.
        with anyio.CancelScope(shield=True):
            await anyio.sleep(_SETTLE_SECONDS)


def _address(url: str) -> URL:
    with suppress(ValueError):
        address = URL(url)
        has_port = address.port or address.scheme == "grpcs"
        if address.host and has_port and address.path in ("", "/") and not address.query:
            return address
    # The URL is not quoted: it may hold a password.
    raise EngineError("A gRPC engine is grpc://HOST:PORT, or grpcs://HOST:PORT with TLS.")


def _wait_asked(error: AioRpcError) -> float | None:
    for name, value in error.trailing_metadata() or ():
        seconds = seconds_to_wait(str(value)) if name in _WAITS else None
        if seconds:
            return seconds * _WAITS[name]
    return None


def _as_metadata(headers: dict[str, str]) -> tuple[tuple[str, str], ...]:
    for name, value in headers.items():
        if not (_METADATA.fullmatch(name.lower()) and value.isascii()):
            message = f"gRPC cannot carry the header {name}. Use a plain name and an ASCII value."
            raise EngineError(message, param="engine_headers")
    return tuple((name.lower(), value) for name, value in headers.items())


def _proxy_options(proxy: HttpProxy | None) -> dict[str, Any]:
    """gRPC's own reading of the environment would send even loopback through a proxy."""
    if proxy is None:
        return {"grpc.enable_http_proxy": 0}
    address = proxy.address
    if address.scheme != "http":
        raise EngineError(f"gRPC cannot use {proxy}. Give it as http://, or set NO_PROXY.")
    # As a header and not in the URL, where gRPC misreads an `@` in a password, and logs it.
    header = proxy.header.decode().strip().replace(": ", ":")
    options = {"grpc.http_proxy": f"http://{address.host_subcomponent}:{address.port}"}
    return options | {"grpc.http_connect_headers": header} if header else options


def _authorities(ca_file: Path | None) -> bytes | None:
    """Those that HTTP trusts. With None, gRPC uses its own."""
    tls.trusting(ca_file)  # to refuse a file that cannot be used
    files = (ssl.get_default_verify_paths().cafile, ca_file)
    return b"\n".join(Path(file).expanduser().read_bytes() for file in files if file) or None
