"""A config gives the same result however an editor saved it."""

import pytest

from orchestrator.config import load_settings
from orchestrator.core.problems import Problem

SERVERS = '"servers": { // ours\n"a": {"url": "http://a//b", /* old */},\n},'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mcp.json", "{" + SERVERS + "}"),
        ("settings.jsonc", '{"mcp": {' + SERVERS + "}}"),
        ("c.toml", "[mcp_servers.a]\nurl = 'http://a//b'\n"),
    ],
)
def test_comments_commas_and_encodings_change_nothing(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert load_settings(tmp_path / name).mcp_servers["a"].url == "http://a//b"


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("m.json", '{"servers": {"a": {"url": "${input:tok}"}}}', "Write ${env:TOK}"),
        ("c.toml", "[models.qwen3.5-coder]\nmode = 'raw'", '[models."qwen3.5-coder"]'),
        ("c.toml", "[mcp_servers.a.b.c]\nurl = 'u'", '[mcp_servers."a.b.c"]'),
    ],
)
def test_an_error_says_what_to_write(tmp_path, name, text, advice):
    (tmp_path / name).write_text(text)
    with pytest.raises(Problem) as raised:
        load_settings(tmp_path / name)
    assert advice in raised.value.message
