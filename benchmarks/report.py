"""Medians of several runs of gateways/peers.py, as a table and a chart.

    python benchmarks/report.py CHART.svg RUN.json...

The runs must hold the targets chat, raw, smg and agentic-api. A ratio is taken within each run,
against the better peer of that run.
"""

import json
import sys
from pathlib import Path
from statistics import median

OURS, PEERS = ("chat", "raw"), ("smg", "agentic-api")
ROWS = [  # workload, key, label, in the chart
    ("burst", "us_per_token", "CPU µs a token", True),
    ("paced", "cpu_us_per_token", "CPU µs a token", True),
    ("paced", "added_p50_ms", "added delay p50, ms", False),
    ("paced", "added_p99_ms", "added delay p99, ms", False),
    ("paced", "rss_mb", "memory, MB", False),
    ("short", "cpu_ms", "CPU ms a request", True),
    ("short", "p50_ms", "latency, ms", False),
    ("agent", "cpu_ms", "CPU ms a run", True),
    ("agent", "p50_ms", "latency, ms", False),
    ("chain", "cpu_ms", "CPU ms a turn", True),
    ("chain", "turn100_ms", "latency of turn 100, ms", False),
    ("chain", "db_growth_kb", "database growth, KB", False),
]
COLOURS = {"chat": "#3b4fd8", "raw": "#7c8cf0", "smg": "#8a8f98", "agentic-api": "#c2c6cc"}


def figure(run, target, work, key):
    result = run[target][work]
    return 1e6 / result["tokens_per_cpu_s"] if key == "us_per_token" else result[key]


def shown(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(runs):
    print("| | Ours, chat | Ours, raw | smg | agentic-api |\n|---|---|---|---|---|")
    for work, key, label, _ in ROWS:
        cells = []
        for target in (*OURS, *PEERS):
            cell = shown(median(figure(run, target, work, key) for run in runs))
            if target in OURS and "delay" not in label:
                ratios = (
                    figure(run, target, work, key) / min(figure(run, p, work, key) for p in PEERS)
                    for run in runs
                )
                cell += f" ({median(ratios):.2f}×)"
            cells.append(cell)
        print(f"| `{work}`: {label} | {' | '.join(cells)} |")


def chart(runs):
    parts, y = [], 12
    for work, key, label, _ in (row for row in ROWS if row[3]):
        values = {t: median(figure(run, t, work, key) for run in runs) for t in COLOURS}
        parts.append(f'<text x="12" y="{y + 12}" font-weight="bold">{work}: {label}</text>')
        y += 20
        for target, value in values.items():
            width, name = 440 * value / max(values.values()), target
            if target in OURS:
                name = f"ours, {target}"
            parts += [
                f'<text x="104" y="{y + 11}" text-anchor="end">{name}</text>',
                f'<rect x="112" y="{y}" width="{width:.0f}" height="14" fill="{COLOURS[target]}"/>',
                f'<text x="{118 + width:.0f}" y="{y + 11}">{shown(value)}</text>',
            ]
            y += 17
        y += 10
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="610" height="{y}"'
    head += (
        ' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    results = [json.loads(Path(name).read_bytes())["results"] for name in sys.argv[2:]]
    table(results)
    Path(sys.argv[1]).write_text(chart(results), encoding="utf-8")
