"""Dividing a text into chunks."""

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.files.chunks import Chunking, chunks_of

PIECES = st.sampled_from(["word ", "\n\n", "\n", ". ", "。", "退款", "é", "😀" * 9, "x" * 70])


@given(st.lists(PIECES, max_size=80).map("".join), st.integers(8, 40), st.floats(0, 0.5))
def test_chunks_keep_to_their_size_and_lose_nothing(text, tokens, part):
    chunking = Chunking(tokens, int(tokens * part))
    chunks = list(chunks_of(text.encode(), chunking))
    assert "".join(chunk.text[chunk.overlap :] for chunk in chunks) == text
    for chunk in chunks:
        assert chunk.overlap < len(chunk.text) and len(chunk.text.encode()) <= 4 * tokens
