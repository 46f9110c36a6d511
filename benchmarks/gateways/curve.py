# /// script
# requires-python = ">=3.12"
# dependencies = [
#   "aiohttp>=3.10", "matplotlib>=3.8", "orjson>=3.10", "psutil>=6", "psycopg[binary]>=3.2",
#   "uvloop>=0.21",
# ]
# ///
"""CPU and delay against the number of streams, beside the peers, as a table and a chart.

    uv run curve.py ../../.venv/bin/orchestrator CHART.svg [--json FIGURES.json]

Each point is one run of the workload `paced`. The servers take turns at each number of streams, so
that a drift in the machine's speed falls on all of them. Each has a Postgres of its own, since the
others' chores would be counted with it otherwise.
"""

from __future__ import annotations

import argparse
import contextlib
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import orjson

import peers
import run
from engine import Json

OURS = {
    "ours, chat": "--mode chat",
    "ours, raw": f"--mode raw --chat-template {shlex.quote(str(peers.HERE / 'chatml.jinja'))}",
}
COLOURS = {
    "ours, chat": "#3b4fd8",
    "ours, raw": "#7c8cf0",
    "smg": "#5f646d",
    "agentic-api": "#aeb3ba",
}
FIGURES = {
    "cpu_us_per_token": "CPU a token, µs",
    "delay_p50_ms": "Delay p50, ms",
    "delay_p99_ms": "Delay p99, ms",
}
PORTS_EACH = 5

Curves = dict[str, dict[int, Json]]  # by server, and by the number of streams


@contextlib.contextmanager
def server(name: str, base_port: int, options: argparse.Namespace) -> Iterator[run.Target]:
    serve = f"{options.program} serve --port {{port}} --engine {{engine}} --database {{postgres}}"
    own = [(each, f"{serve} {mode}") for each, mode in OURS.items()]
    with peers.throwaway_postgres(base_port + 2) as postgres:
        site = vars(options) | {"base_port": base_port, "postgres": postgres, "own": own}
        with peers.target(name, argparse.Namespace(**site)) as target:
            yield target


def point(target: run.Target, streams: int, options: argparse.Namespace) -> Json:
    with patch.object(run.Load, "scaled", return_value=streams):  # a scale gives two at least
        result = run.measure(target, "paced", options)
    if "error" in result or not result["stored"]:
        sys.exit(
            f"{target.name} failed with {streams} streams: {result.get('error', 'not stored')}"
        )
    return result


def measure(options: argparse.Namespace) -> Curves:
    port = options.base_port
    options.engine = f"http://{peers.HOST}:{port}"
    engine = [sys.executable, str(peers.HERE / "engine.py"), f"--port={port}"]
    peers.CACHE.mkdir(parents=True, exist_ok=True)
    with peers.started("engine", engine, port), contextlib.ExitStack() as stack:
        targets = [
            stack.enter_context(server(name, port + number * PORTS_EACH, options))
            for number, name in enumerate(COLOURS)
        ]
        curves: Curves = {name: {} for name in COLOURS}
        for streams in options.streams:
            for target in targets:
                curves[target.name][streams] = point(target, streams, options)
    return curves


def table(curves: Curves, counts: list[int]) -> str:
    lines = [["Streams", *map(str, counts)], ["---"] * (len(counts) + 1)]
    for key, label in FIGURES.items():
        for name, points in curves.items():
            values = [points[streams][key] for streams in counts]
            cells = [f"{value:,.0f}" if value >= 100 else f"{value:.1f}" for value in values]
            lines.append([f"{label}: {name}", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(curves: Curves, counts: list[int], file: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "curve", "font.size": 9})
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (key, label) in zip(figure.subplots(1, len(FIGURES)), FIGURES.items(), strict=True):
        for name, points in curves.items():
            values = [points[streams][key] for streams in counts]
            axes.plot(counts, values, marker=".", color=COLOURS[name], label=name)
        axes.set(title=label, xlabel="Streams at once", xscale="log", yscale="log")
        axes.set_xticks(counts, map(str, counts))
        axes.yaxis.set_major_locator(mpl.ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(color="#e6e8eb")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("program", help="the path of `orchestrator`")
    parser.add_argument("chart", type=Path, help="an .svg or .png file to write")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 3, 10, 30, 70, 200, 400])
    parser.add_argument("--base-port", type=int, default=18400, help="twenty ports are used")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    parser.set_defaults(mcp="", seconds=10, limit=120)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    curves = measure(options)
    print(table(curves, options.streams))
    if options.json:
        options.json.write_bytes(orjson.dumps(curves, option=orjson.OPT_NON_STR_KEYS))
    draw(curves, options.streams, options.chart)


if __name__ == "__main__":
    main()
