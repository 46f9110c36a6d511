"""The program in a sandbox. It imports nothing of ours, and runs on Python 3.10 or later.

Its input and output are frames: eight bytes of length, then the data. After the configuration and
the word that it is ready, each call is

    in    the order, each file to put, and the variables to load (or an empty frame)
    out   the result; the changes and each file written; the variables
"""

from __future__ import annotations

import ast
import hashlib
import io
import json
import os
import queue
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

FOLDER = "/mnt/data"
PICTURES = (".png", ".jpg", ".jpeg")
_LONGEST_ERROR = 8000
_MOST_PLOTS = 8
_MOST_THREADS = 128
_HELD_APPENDS = 4096
_SHOW = "(lambda value: value is None or print(repr(value)))(("


class Printed(io.RawIOBase):
    """Keeps the start of what is written, and counts the rest."""

    name = "<stdout>"

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = bytearray()
        self._size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._kept += data[: self._limit - len(self._kept)]
        self._size += len(data)
        return len(data)

    def take(self) -> dict[str, Any]:
        taken = {"output": self._kept.decode(errors="ignore"), "size": self._size}
        self._kept = bytearray()
        self._size = 0
        return taken


class Spoiled(Exception):
    """The interpreter cannot be used again."""


class TooLarge(Exception):
    """The variables have been put back to those last saved, which are its argument."""


class TimeLimit(BaseException):
    """No `except Exception` in the code catches it."""


class CPython:
    def __init__(self, config: dict[str, Any], printed: Printed) -> None:
        import resource
        import types
        import warnings

        self._seconds = config["seconds"]
        self._calls = 0
        self._plots: list[bytes] = []
        self._main = types.ModuleType("__main__")
        self._kernel = sys.modules["__main__"]  # or else it would be collected
        sys.modules["__main__"] = self._main
        sys.path.append(FOLDER)
        self._text = io.TextIOWrapper(printed, "utf-8", "replace", write_through=True)
        sys.stdout = self._text
        sys.stderr = self._text
        warnings.filterwarnings("ignore", ".*non-interactive.*")  # about `plt.show()`
        signal.signal(signal.SIGALRM, self._interrupt)
        resource.setrlimit(resource.RLIMIT_AS, (config["memory"], config["memory"]))
        resource.setrlimit(resource.RLIMIT_NPROC, (_MOST_THREADS, _MOST_THREADS))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def run(self, code: str) -> str | None:
        """Returns the error, if there is one."""
        import linecache
        import traceback

        self._calls += 1
        name = f"<call {self._calls}>"
        linecache.cache[name] = (len(code), None, code.splitlines(True), name)
        try:
            signal.setitimer(signal.ITIMER_REAL, self._seconds)
            try:
                self._execute(code, name)
                self._draw()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                self._flush_open_files()
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                return None
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [f for f in report.stack if f.filename != __file__]
            return "".join(report.format()).rstrip()
        return None

    def _execute(self, code: str, name: str) -> None:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        tree = compile(code, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = tree.body[-1] if tree.body else None
        parts: list[tuple[Any, str]] = [(tree, "exec")]
        if isinstance(last, ast.Expr):
            tree.body.pop()
            parts.append((ast.Expression(last.value), "eval"))
        for part, mode in parts:
            compiled = compile(part, name, mode, flags, dont_inherit=True)
            value = eval(compiled, vars(self._main))
            if type(value).__name__ == "coroutine":
                import asyncio

                value = asyncio.run(value)
        if value is not None:
            print(repr(value))

    def _flush_open_files(self) -> None:
        """One that the code has not closed would be saved without its end."""
        for value in list(vars(self._main).values()):
            if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError):
                    value.flush()

    def _draw(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None:
            return
        try:
            for number in pyplot.get_fignums()[:_MOST_PLOTS]:
                image = io.BytesIO()
                pyplot.figure(number).savefig(image, format="png", dpi=100, bbox_inches="tight")
                self._plots.append(image.getvalue())
        finally:
            pyplot.close("all")

    def _interrupt(self, *_: object) -> None:
        raise TimeLimit(f"the code ran for more than {self._seconds:g} seconds")

    def plots(self) -> list[bytes]:
        plots = self._plots
        self._plots = []
        return plots

    def put(self, name: str, data: bytes) -> None:
        path = Path(FOLDER, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def remove(self, name: str) -> None:
        Path(FOLDER, name).unlink()

    def files(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        for path in Path(FOLDER).rglob("*"):
            if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK):
                yield str(path.relative_to(FOLDER)), path.read_bytes

    def dump(self) -> bytes:
        return b""

    def load(self, variables: bytes) -> bool:
        return False


class Monty:
    """The code runs in Monty's own worker. This process only holds its files, in memory."""

    def __init__(self, config: dict[str, Any], printed: Printed) -> None:
        sys.path[:] = config["path"]
        import pydantic_monty

        self._monty = pydantic_monty
        self._config = config
        self._printed = printed
        self._version = f"{pydantic_monty.__version__}\n".encode()
        self._saved = b""
        self._appends: list[Any] = []
        self._appending: tuple[Any, ...] = ()
        self._system = pydantic_monty.OSAccess(max_total_file_bytes=config["disk"])
        for folder in (FOLDER, "/tmp"):
            self._system.path_mkdir(PurePosixPath(folder), parents=True, exist_ok=True)
        self._pool = pydantic_monty.Monty(max_processes=1, max_checkouts_per_worker=1).__enter__()
        self._check_out()

    def _check_out(self) -> None:
        config = self._config
        self._session = self._pool.checkout(
            limits={
                "max_memory": config["memory"],
                "max_feed_duration_secs": config["seconds"],
                "max_suspensions": 2**30,  # each use of a file is one
            },
            os_policy={"sleep_system_max": float("inf")},
        ).__enter__()
        self.worker = self._session.worker_pid

    def run(self, code: str) -> str | None:
        error = self._feed(code)
        try:
            self._flush()
        except OSError as full:
            return error or f"OSError: {full}"
        return error

    def _feed(self, code: str) -> str | None:
        monty = self._monty
        try:
            self._session.feed_run(
                _printing_last_value(code),
                print_callback=self._print,
                cwd=FOLDER,
                os=self._serve,
            )
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            lines = error.display().replace(_SHOW, "").splitlines()
            text = "\n".join(line for line in lines if line.strip("~ "))
            if isinstance(error.exception(), TimeoutError | MemoryError):
                raise Spoiled(text) from None  # Monty promises nothing of its heap after these
            return text
        except monty.MontyError as error:
            raise Spoiled(str(error)) from None
        return None

    def _print(self, _stream: str, text: str) -> None:
        self._printed.write(text.encode(errors="replace"))

    def _serve(self, *, name: Any, args: tuple[Any, ...], **others: Any) -> Any:
        """Each append copies the whole file, so short ones in a row are joined."""
        is_append = name in ("Path.append_text", "Path.append_bytes")
        target = (name, str(getattr(args[0], "path", args[0]))) if is_append else ()
        if target and target == self._appending and len(args[1]) < _HELD_APPENDS:
            self._appends.append(args[1])
            if len(self._appends) == _HELD_APPENDS:
                self._flush()
            return len(args[1])
        self._flush()
        answer = self._system(name=name, args=args, **others)
        self._appending = target
        return answer

    def _flush(self) -> None:
        held = self._appends
        target = self._appending
        self._appends = []
        self._appending = ()
        if held:
            name, path = target
            self._system.dispatch(name, (PurePosixPath(path), held[0][:0].join(held)))

    def plots(self) -> list[bytes]:
        return []

    def put(self, name: str, data: bytes) -> None:
        path = PurePosixPath(FOLDER, name)
        self._system.path_mkdir(path.parent, parents=True, exist_ok=True)
        self._system.path_write_bytes(path, data)

    def remove(self, name: str) -> None:
        self._system.path_unlink(PurePosixPath(FOLDER, name))

    def files(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        system = self._system
        paths = system.path_iterdir(PurePosixPath(FOLDER))
        for path in paths:
            if system.path_is_dir(path):
                paths += system.path_iterdir(path)
            else:
                yield str(path.relative_to(FOLDER)), partial(system.path_read_bytes, path)

    def dump(self) -> bytes:
        before = self._saved
        self._saved = b""
        with suppress(self._monty.MontyError):
            dumped = self._session.dump()
            if len(dumped) <= 4 * self._config["variables"]:
                self._saved = self._version + zlib.compress(dumped, 1)
        if self._session.worker_pid is None:  # the copies that a dump makes took it over its limit
            self._start_again()
            self.load(before)
            raise TooLarge(self._saved)
        return self._saved

    def load(self, variables: bytes) -> bool:
        if not variables.startswith(self._version):  # no other is promised to load
            return False
        try:
            self._session.load_session(zlib.decompress(variables[len(self._version) :]))
        except self._monty.MontyError:  # as when they need more memory than there is now
            self._start_again()
            return False
        self._saved = variables
        return True

    def _start_again(self) -> None:
        self._session.__exit__(None, None, None)
        self._check_out()


def _printing_last_value(code: str) -> str:
    """As a notebook does. The value itself stays in the sandbox, however large it is."""
    try:
        last = ast.parse(code).body[-1]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return code
    if not isinstance(last, ast.Expr) or last.end_lineno is None:
        return code
    lines = code.encode().splitlines(True)[: last.end_lineno]
    lines[-1] = lines[-1][: last.end_col_offset]
    first = lines[last.lineno - 1]
    lines[last.lineno - 1] = first[: last.col_offset] + _SHOW.encode() + first[last.col_offset :]
    return b"".join(lines).decode() + "\n))"


def is_file_name(name: str) -> bool:
    return name.isprintable() and len(name) <= 255 and {"", ".", ".."}.isdisjoint(name.split("/"))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class Kernel:
    def __init__(self, receive: Callable[[], bytes], output: BinaryIO) -> None:
        self._receive = receive
        self._output = output
        self._config = json.loads(receive())
        self._printed = Printed(self._config["output"])
        kind = Monty if self._config["sandbox"] == "monty" else CPython
        self.interpreter = kind(self._config, self._printed)
        self._digests: dict[str, bytes] = {}
        self._send(b"")

    def call(self) -> None:
        interpreter = self.interpreter
        order = json.loads(self._receive())
        unplaced = self._place_files(order["remove"], order["put"])
        variables = self._receive()
        result = {"unplaced": unplaced, "loaded": bool(variables) and interpreter.load(variables)}
        try:
            error = interpreter.run(order["code"])
        except Spoiled as spoiled:
            error = str(spoiled)
            result["spoiled"] = True
        if error and len(error) > _LONGEST_ERROR:
            error = f"{error[: _LONGEST_ERROR // 2]}\n[...]\n{error[-_LONGEST_ERROR // 2 :]}"
        self._send_json(result | self._printed.take() | {"error": error})
        if result.get("spoiled"):
            return
        self._save_plots()
        try:
            variables = interpreter.dump()
            is_undone = False
        except TooLarge as large:
            variables = large.args[0]
            is_undone = True
        self._send_changes(is_undone)
        self._send(variables if len(variables) <= self._config["variables"] else b"")

    def _place_files(self, to_remove: list[str], to_put: list[str]) -> list[str]:
        """Returns those for which there is no room."""
        for name in to_remove:
            self._digests.pop(name, None)
            with suppress(OSError):
                self.interpreter.remove(name)
        unplaced = []
        for name in to_put:
            data = self._receive()
            try:
                self.interpreter.put(name, data)
                self._digests[name] = _digest(data)
            except OSError:
                unplaced.append(name)
                with suppress(OSError):
                    self.interpreter.remove(name)
        return unplaced

    def _save_plots(self) -> None:
        """Unless the code has saved as many itself."""
        plots = self.interpreter.plots()
        files = dict(self.interpreter.files()) if plots else {}
        pictures = [name for name in files if name.lower().endswith(PICTURES)]
        saved = [name for name in pictures if _digest(files[name]()) != self._digests.get(name)]
        names = (f"plot-{n}.png" for n in count(1) if f"plot-{n}.png" not in files)
        for plot in plots if len(plots) > len(saved) else ():
            with suppress(OSError):
                self.interpreter.put(next(names), plot)

    def _send_changes(self, is_undone: bool) -> None:
        files = dict(self.interpreter.files())
        removed = [name for name in self._digests if name not in files]
        digests = {}
        written: list[str] = []
        unkept = 0
        room = self._config["disk"]  # sparse files and hard links can add up to more
        for name, read in sorted(files.items()):
            data = read()
            digests[name] = _digest(data)
            if digests[name] == self._digests.get(name):
                continue
            fits = len(data) <= min(self._config["file"], room)
            if fits and len(written) < self._config["files"] and is_file_name(name):
                written.append(name)
                room -= len(data)
            else:
                unkept += 1
        self._digests = digests
        changes = {"written": written, "removed": removed[:4096], "unkept": unkept}
        self._send_json(changes | {"variables_undone": is_undone})
        for name in written:
            self._send(files[name]())

    def _send_json(self, value: object) -> None:
        self._send(json.dumps(value, ensure_ascii=False).encode(errors="replace"))

    def _send(self, data: bytes) -> None:
        self._output.write(len(data).to_bytes(8, "big"))
        self._output.write(data)
        self._output.flush()


def main() -> None:
    source = os.fdopen(os.dup(0), "rb")
    output = os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    frames: queue.Queue[bytes] = queue.Queue()
    kernel = None

    def read_frames() -> None:
        """The input ends when the server does, however it does, and then the code must end."""
        while header := source.read(8):
            frames.put(source.read(int.from_bytes(header, "big")))
        if kernel and isinstance(kernel.interpreter, Monty) and kernel.interpreter.worker:
            with suppress(OSError):
                os.kill(kernel.interpreter.worker, signal.SIGTERM)
        os._exit(0)

    threading.Thread(target=read_frames, daemon=True).start()
    kernel = Kernel(frames.get, output)
    os.dup2(nothing, 2)  # until here it has told why a start failed
    while True:
        kernel.call()


if __name__ == "__main__":
    main()
