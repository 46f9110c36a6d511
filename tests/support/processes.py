"""`orchestrator serve` as a real process, which a test may signal."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import httpx2
import psutil

from tests.support.postgres import free_port
from tests.support.server import SECRET, openai_client, wait_until


class ServerProcess:
    """Settings become flags. What it prints goes to the file `log`."""

    def __init__(self, log, program=("-m", "orchestrator.cli"), **settings):
        settings = {"port": free_port(), "secret": SECRET} | settings
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        self.command = [sys.executable, *program, "serve", *flags]
        self.log = log
        self.url = f"http://127.0.0.1:{settings['port']}"
        self.client = openai_client(self.url)

    def start(self):
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command, stdout=output, stderr=output, start_new_session=True
            )
        return self

    def health(self, path="/health"):
        """The status, or None if nothing answers."""
        with suppress(httpx2.TransportError):
            return httpx2.get(self.url + path, verify=False, timeout=5).status_code

    def ready(self):
        wait_until(lambda: self.process.poll() is not None or self.health() == 200, 90)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def workers(self):
        """The children that hold the port."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if any(each.status == psutil.CONN_LISTEN for each in child.net_connections()):
                    found.append(child)
        return found

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.client.close()
        self.kill()
