"""Real client programs: installed outside the checkout, and run in a home of their own."""

import os
import re
import shutil
import socketserver
import subprocess
import threading
from pathlib import Path

import pytest

# Read at import, before any fixture changes the environment.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrator-tests"


def _installed(tool, packages, commands):
    """The folder that holds these packages. They are downloaded once."""
    if not shutil.which(tool):
        pytest.skip(f"Needs {tool} on PATH.")
    folder = CACHE / re.sub(r"[^\w.]+", "-", " ".join(packages)).strip("-")
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for command in commands:
            done = subprocess.run([tool, *command], cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
        (folder / "installed").touch()
    return folder


@pytest.fixture(scope="session")
def npm_install():
    """Install npm packages without running their scripts. Returns `node_modules`."""

    def install(*packages):
        flags = ["--prefix=.", "--ignore-scripts", "--no-audit", "--no-fund"]
        return _installed("npm", packages, [["install", *flags, *packages]]) / "node_modules"

    return install


@pytest.fixture(scope="session")
def uv_install():
    """Install Python packages in an environment of their own. Returns its interpreter."""

    def install(*packages):
        commands = [["venv", "env"], ["pip", "install", "--python=env", *packages]]
        return _installed("uv", packages, commands) / "env" / "bin" / "python"

    return install


@pytest.fixture
def closed_proxy():
    """The URL of a proxy that forwards nothing. A client that turns to it fails the test."""
    asked = []

    class Refusal(socketserver.StreamRequestHandler):
        timeout = 5

        def handle(self):
            asked.append(self.rfile.readline())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refusal) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()
    assert asked == [], "The client tried to reach another host."


@pytest.fixture
def project(tmp_path):
    """The folder in which a client works."""
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    return folder


@pytest.fixture
def run_client(tmp_path, project, closed_proxy):
    """Run a program to its end, with none of the user's settings or keys. Returns its output."""
    home = tmp_path / "home"
    (home / "tmp").mkdir(parents=True)
    own = {
        "HOME": str(home),
        "TMPDIR": str(home / "tmp"),
        "PATH": os.environ["PATH"],
        "DO_NOT_TRACK": "1",
        "HTTP_PROXY": closed_proxy,
        "HTTPS_PROXY": closed_proxy,
        "NO_PROXY": "127.0.0.1",
    }

    def run(*command, status=0, **environment):
        done = subprocess.run(
            command,
            cwd=project,
            env=own | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    return run


@pytest.fixture(params=["raw", "chat"])
def server(request, serve):
    return serve() if request.param == "raw" else serve(mode="chat", chat_template=None)
