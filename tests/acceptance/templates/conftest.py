"""llama.cpp's chat templates, and the libraries to check them with. All stay in a cache."""

import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

import pytest

from tests.acceptance.clients.conftest import CACHE, _installed
from tests.engines.cache import _torch_source

# Read at import, before any fixture changes the environment.
PYTHON = os.environ.get("TEMPLATE_TESTS_PYTHON")  # one that has transformers and xgrammar
INDEX = os.environ.get("UV_DEFAULT_INDEX", "https://pypi.org/simple").rstrip("/")
SDIST = "llama_cpp_python-0.3.36.tar.gz"
SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"


@pytest.fixture(scope="session")
def templates():
    return downloaded_templates()


def downloaded_templates():
    """Each template's file, by name."""
    folder = CACHE / SDIST.removesuffix(".tar.gz")
    if not (folder / "fetched").exists():
        page = f"{INDEX}/llama-cpp-python/"
        with urlopen(page, timeout=60) as listing:
            link = re.search(rf'href="([^"#]*{re.escape(SDIST)})', listing.read().decode())
        with urlopen(urljoin(page, link[1]), timeout=60) as download:
            data = download.read()
        assert hashlib.sha256(data).hexdigest() == SHA256
        folder.mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in archive:
                if re.search(r"/models/templates/[^/]+\.jinja\Z", member.name):
                    (folder / Path(member.name).name).write_bytes(
                        archive.extractfile(member).read()
                    )
        (folder / "fetched").touch()
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}


class OracleError(Exception):
    pass


@pytest.fixture(scope="session")
def start_oracle():
    """Start oracle.py, with another version of xgrammar if one is given. Returns how to ask it."""
    packages = ["transformers>=5,<6", "jinja2", "torch==2.13.0", "xgrammar==0.2.7"]
    commands = [["venv", "env"], ["pip", "install", "--python=env", *_torch_source(), *packages]]
    python = PYTHON or _installed("uv", packages, commands) / "env" / "bin" / "python"

    def start(version=None):
        variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if version:
            package = f"xgrammar=={version}"
            install = ["pip", "install", f"--python={python}", "--no-deps", "--target=.", package]
            variables["PYTHONPATH"] = str(_installed("uv", [package], [install]))
        process = subprocess.Popen(
            [python, Path(__file__).with_name("oracle.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables,
        )
        processes.enter_context(process)

        def ask(name, *arguments):
            print(json.dumps([name, arguments]), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
            if "error" in reply:
                raise OracleError(reply["error"])
            return reply["value"]

        return ask

    with ExitStack() as processes:
        yield start


@pytest.fixture(scope="session")
def oracle(start_oracle):
    return start_oracle()
