"""A restriction in mcp.json that is switched off is no reason to refuse the file."""

import json

import pytest

from orchestrator.config import read_mcp_config
from orchestrator.core.problems import Problem


def read(tmp_path, key, value):
    path = tmp_path / "mcp.json"
    path.write_text(json.dumps({"mcpServers": {"files": {"command": "files", key: value}}}))
    return read_mcp_config(path)["files"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("readOnly", False),
        ("sandboxEnabled", False),
        ("sandbox", {}),
        ("envFile", ""),
        ("disabledTools", False),
        ("blockedPaths", []),
        ("requireConfirmation", False),
    ],
)
def test_an_entry_that_restricts_nothing_is_read(tmp_path, key, value):
    server = read(tmp_path, key, value)
    assert (server.allowed_tools, server.blocked_tools) == (None, [])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("readOnly", True),
        ("envFile", ".env"),
        ("disabledTools", True),
        ("allowWrites", False),
        ("toolsEnabled", False),
        ("disableSandbox", False),
        ("allowedPaths", []),
    ],
)
def test_one_that_restricts_is_refused_even_if_it_says_false(tmp_path, key, value):
    with pytest.raises(Problem, match=key):
        read(tmp_path, key, value)
