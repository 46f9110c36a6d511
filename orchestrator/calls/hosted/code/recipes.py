"""How each kind of sandbox is started, and what the model is told of it."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import anyio
from msgspec import DecodeError, Struct, json

from orchestrator.calls.hosted.code import syscalls
from orchestrator.core.problems import Problem
from orchestrator.settings import CodeSettings

_KERNEL = str(Path(__file__).with_name("kernel.py"))
_PROBE_SECONDS = 30
_MONTY = (
    "It is a subset of Python, with no packages (no numpy, pandas or matplotlib). The only modules "
    "are asyncio, base64, bisect, collections, copy, csv, dataclasses, datetime, decimal, "
    "functools, hashlib, itertools, json, math, os, pathlib, random, re, statistics, sys, time, "
    "typing and unicodedata. It has no yield, del, property, classmethod or staticmethod, and a "
    "class cannot inherit from a built-in one such as Exception."
)
_PACKAGES = "numpy pandas matplotlib scipy sympy sklearn statsmodels seaborn polars PIL openpyxl"
_PROBE = """
import importlib.util, json, os, sys
packages = [name for name in sys.argv[1:] if importlib.util.find_spec(name)]
print(json.dumps({"executable": sys.executable, "binary": os.path.realpath(sys.executable),
                  "prefixes": [sys.base_prefix, sys.prefix], "packages": packages}))
"""
# Libraries, and the data that they read. Nothing else of the host is there.
_SYSTEM = (
    "/lib /lib64 /usr/lib /usr/lib64 /etc/ld.so.cache /etc/alternatives /usr/share/zoneinfo "
    "/usr/share/fonts /usr/share/matplotlib"
)
_ENVIRONMENT = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "MPLBACKEND": "agg",
    # Each further thread would reserve a good part of the limit on memory.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Recipe(Struct, frozen=True):
    command: list[str]
    environment: dict[str, str]
    description: str
    seccomp: bytes = b""

    @contextmanager
    def opened(self) -> Iterator[tuple[list[str], list[int]]]:
        """The whole command, and the descriptors that it inherits."""
        if not self.seccomp:
            yield self.command, []
            return
        reading, writing = os.pipe()
        try:
            with open(writing, "wb") as pipe:
                pipe.write(self.seccomp)
            yield [self.command[0], "--seccomp", str(reading), *self.command[1:]], [reading]
        finally:
            os.close(reading)


class _Interpreter(Struct):
    executable: str
    binary: str
    prefixes: list[str]
    packages: list[str]


def obstacle(settings: CodeSettings) -> str | None:
    if settings.sandbox == "monty":
        install = "Install it with: pip install 'responses-orchestrator[code]'."
        return None if find_spec("pydantic_monty") else f"Its sandbox is missing. {install}"
    if sys.platform != "linux" or not syscalls.is_supported():
        return 'bubblewrap needs Linux on x86-64 or ARM64. Set sandbox = "monty".'
    if not shutil.which("bwrap"):
        return "bwrap is not on the PATH. Install the system's package bubblewrap."
    return None


async def recipe_for(settings: CodeSettings) -> Recipe:
    if settings.sandbox == "monty":
        needed = ("PATH", "MONTY_BIN", "SYSTEMROOT", "LD_LIBRARY_PATH")  # its worker gets none
        environment = {name: os.environ[name] for name in needed if name in os.environ}
        return Recipe([sys.executable, "-I", "-S", _KERNEL], environment, _MONTY)
    python = await _probe(str(settings.python or sys.executable))
    description = "It has the standard library"
    description += f", {', '.join(python.packages)}" if python.packages else " and no packages"
    description += ". It cannot start other programs."
    if "matplotlib" in python.packages:
        description += " Open matplotlib figures are shown as images."
    return Recipe(_bubblewrap(python, settings), {}, description, syscalls.seccomp_program())


async def _probe(python: str) -> _Interpreter:
    try:
        with anyio.fail_after(_PROBE_SECONDS):
            command = [python, "-I", "-c", _PROBE, *_PACKAGES.split()]
            ran = await anyio.run_process(command, check=False)
        return json.decode(ran.stdout, type=_Interpreter)
    except (OSError, DecodeError):
        why = "code_interpreter.python does not name a Python that runs. Correct that setting."
        raise Problem(why, status=503, code="sandbox_unavailable") from None


def _bubblewrap(python: _Interpreter, settings: CodeSettings) -> list[str]:
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--unshare-user"]
    command += ["--die-with-parent", "--cap-drop", "ALL", "--uid", "65534", "--gid", "65534"]
    command += ["--hostname", "sandbox", "--dev", "/dev"]
    for folder in ("/tmp", "/mnt/data"):
        command += ["--size", str(settings.disk_mb * 2**20), "--tmpfs", folder]
    shown = [*_SYSTEM.split(), python.binary]
    for prefix in python.prefixes:
        shown += [os.path.join(prefix, name) for name in ("lib", "lib64", "pyvenv.cfg")]
    for path in dict.fromkeys(shown):
        command += ["--ro-bind-try", path, path]
    if python.executable != python.binary:  # a virtual environment is found from its link
        command += ["--symlink", python.binary, python.executable]
    command += ["--ro-bind", _KERNEL, "/kernel.py", "--remount-ro", "/dev", "--remount-ro", "/"]
    for name, value in _ENVIRONMENT.items():
        command += ["--setenv", name, value]
    return [*command, "--chdir", "/mnt/data", python.executable, "-I", "-B", "/kernel.py"]
