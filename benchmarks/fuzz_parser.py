"""Coverage-guided fuzzing of the parser: it never raises, and chunking never changes its result.

    uv run --with atheris python -m benchmarks.fuzz_parser -max_total_time=600

Arguments go to libFuzzer. A failing input is saved as `crash-*`; pass that file to run it again.
"""

import sys

import atheris

with atheris.instrument_imports(include=["orchestrator.parsing"]):
    from orchestrator.parsing import format_names

from tests.support.parsing import check_any_chunking, fragments

NAMES = format_names()
HEADER = 4  # bytes: the format, the flags and two chunk sizes


def check(data: bytes) -> None:
    if len(data) < HEADER:
        return
    name = NAMES[data[0] % len(NAMES)]
    pieces = fragments(name)
    # ASCII stands for itself and any other byte for a piece of markup, so one mutation moves a tag.
    output = "".join(chr(b) if b < 128 else pieces[(b - 128) % len(pieces)] for b in data[HEADER:])
    sizes = [1 + data[2] % 16, 1 + data[3] % 64]
    check_any_chunking(name, output, sizes, bool(data[1] & 1), "stop" if data[1] & 2 else "length")


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_len=64", *sys.argv[1:]], check)
    atheris.Fuzz()
