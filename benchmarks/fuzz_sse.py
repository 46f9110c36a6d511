"""Fuzz the reader of engines' streams: it never raises, and cutting the bytes changes nothing.

uv run --with atheris benchmarks/fuzz_sse.py -max_total_time=600
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["orchestrator_adapters"]):
    from orchestrator.engine import Chunks
    from orchestrator_adapters.completion_reader import CompletionReader

CAPTURES = Path(__file__).parents[1] / "tests/cases/engine-captures"
SEEDS = [
    b'{"choices":[{"text":"a","logprobs":{"tokens":["a"],"token_logprobs":[-1],'
    b'"top_logprobs":[{"a":-1,"b":null}]}}]}',
    b'{"choices":[{"delta":{"reasoning":"a"},"logprobs":{"content":[{"token":"a","logprob":-1}]}}]}',
    b'{"choices":[{"delta":{"content":"a"},"text":"b"}],"usage":{"prompt_tokens":1}}',
    b'{"choices":[{"delta":{"tool_calls":[{"index":0,"id":"1","function":{"name":"a"}}]}}]}',
    b'{"choices":[{"finish_reason":"stop","stop_reason":"x"}]}',
    b'{"error":{"message":"full","code":503}}',
    b"[DONE]",
]


def reading(mode: int, data: bytes, size: int) -> list[object]:
    reader = CompletionReader(raw=bool(mode & 1), top_logprobs=2 if mode & 2 else None)
    seen: list[object] = []
    logprobs = []
    for at in range(0, len(data), size):
        for part in reader.feed(data[at : at + size]):
            if isinstance(part, Chunks):
                assert part.texts and all(part.texts)
                seen += [(part.channel, text) for text in part.texts]
                logprobs += part.logprobs
            else:
                seen.append(part)
        if reader.ending:
            break
    else:
        reader.end()
    end = reader.ending
    return [seen, logprobs, end.finish, end.reported, end.usage, end.stop_sequence, str(end.error)]


def check(data: bytes) -> None:
    if len(data) > 2:
        mode, size, stream = data[0], data[1] + 1, data[2:]
        assert reading(mode, stream, len(stream)) == reading(mode, stream, size)


if __name__ == "__main__":
    streams = [path.read_bytes().partition(b"\n\n")[2] for path in CAPTURES.glob("*/c*.txt")]
    streams += [b"data: %b\n\ndata: %b\n\n" % (a, b) for a in SEEDS for b in SEEDS]
    with tempfile.TemporaryDirectory() as corpus:
        for number, stream in enumerate(streams):
            Path(corpus, str(number)).write_bytes(bytes([number % 4, 40]) + stream)
        atheris.Setup([*sys.argv, "-max_len=2048", corpus], check)
        atheris.Fuzz()
