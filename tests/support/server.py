"""Our real server, on loopback, in a thread."""

import asyncio
import signal
import threading
import time

import httpx2
import openai

from orchestrator.server.process import Server, bind
from orchestrator.settings import Settings

SECRET = "a secret for tests"
_TLS = httpx2.create_ssl_context()  # building one for each client would dominate the tests


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def openai_client(url, api_key="none"):
    http = openai.DefaultHttpxClient(verify=_TLS)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=http)


class Served:
    def __init__(self, **settings):
        self.settings = Settings(**{"port": 0, "secret": SECRET, "drain_seconds": 2} | settings)
        self._listener = bind(self.settings)
        self._server = Server(self.settings)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._error = None
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.client = openai_client(self.url)
        self.http = httpx2.Client(base_url=self.url, verify=_TLS, timeout=60)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._server.started or self._error)
        if self._error:
            raise self._error
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.stop()

    def stop(self):
        """As SIGTERM does."""
        self._server.handle_exit(signal.SIGTERM, None)
        self._thread.join(30)
        assert not self._thread.is_alive()

    @property
    def services(self):
        return self._server.app.state.services

    @property
    def runtime(self):
        return self.services.runtime

    @property
    def writer(self):
        return self.runtime._launcher.writer

    def call(self, coroutine):
        """Run a coroutine on the server's own loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def events(self, response_id):
        """What the log holds of a response."""
        return self.call(self.services.reader.events(response_id))

    def _run(self):
        try:
            with asyncio.Runner(loop_factory=self._server.config.get_loop_factory()) as runner:
                self._loop = runner.get_loop()
                runner.run(self._server.serve([self._listener]))
        except Exception as error:
            self._error = error
        finally:
            self._listener.close()
