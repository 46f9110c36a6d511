import json
import re
from pathlib import Path

import pytest

from orchestrator.config import gather, load_settings
from orchestrator.core.problems import Problem
from orchestrator.settings import McpServerSettings, ModelSettings, Settings

MANUAL = Path(__file__).parents[2] / "docs" / "configuration.md"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def mistake(*config):
    with pytest.raises(Problem) as raised:
        load_settings(*config)
    assert "\n" not in raised.value.message
    return raised.value.message


def test_an_argument_beats_a_variable_which_beats_the_file(monkeypatch):
    written("orchestrator.toml", "port = 1\nworkers = 2\nmax_tools = 3")
    monkeypatch.setenv("ORCHESTRATOR_PORT", "4")
    monkeypatch.setenv("ORCHESTRATOR_WORKERS", "5")
    monkeypatch.setenv("ORCHESTRATOR_ENGINE", "http://a, http://b,")
    monkeypatch.setenv("ORCHESTRATOR_SERVICE_HOST", "not ours")
    settings = load_settings(port=6)
    assert (settings.port, settings.workers, settings.max_tools) == (6, 5, 3)
    assert settings.engine == ["http://a", "http://b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "c.toml: prot is not a setting. Did you mean port?"),
        ("max-tools = 1", "c.toml: max-tools is not a setting. Did you mean max_tools?"),
        ("[mcpServers.a]", "c.toml: mcpServers is not a setting. Did you mean mcp_servers?"),
        ("[mcp_servers.a]\ncomand = 'x'", "a.comand is not a setting. Did you mean command?"),
        ("[models.a]\nport = 1", "models.a.port is not a setting. Move it above the first"),
        ("port = 'x'", "c.toml: port should be a valid integer."),
        ("port = 70000", "c.toml: port should be less than or equal to 65535."),
        ("lease_seconds = inf", "c.toml: lease_seconds should be a finite number."),
        ("[models.a]\nmode = 'x'", "c.toml: models.a.mode should be 'auto', 'raw' or 'chat'."),
        ("[[models]]", "c.toml: models should be a valid table."),
        ("[mcp_servers.a]", "c.toml: mcp_servers.a needs either a url or a command."),
        ("[mcp_servers.a]\nurl = 'u'\nrequire_approval = 'all'", "require_approval should be true"),
        ("[mcp_servers.a]\nurl = 'u'\nheaders = {K = '${UNSET}'}", "a.headers.K needs the env"),
        ("port = ", "c.toml is not valid TOML"),
        ("# é".encode("cp1252"), "c.toml is not UTF-8 text"),
        pytest.param("a = " + "[" * 100_000, "c.toml is not valid TOML", id="deep"),
        pytest.param("#" * 5_000_000, "c.toml is larger than", id="large"),
    ],
)
def test_a_mistake_in_the_file_is_one_line_that_names_its_key(text, message):
    assert message in mistake(written("c.toml", text))


def test_a_mistake_in_a_variable_names_the_variable_and_not_its_value(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_PORT", "hunter2")
    assert mistake() == "ORCHESTRATOR_PORT should be a valid integer."
    monkeypatch.setenv("ORCHESTRATOR_DATABSE", "x")
    assert mistake().endswith("Did you mean ORCHESTRATOR_DATABASE?")


def test_a_named_file_must_exist():
    assert mistake("gone.toml") == "Cannot read gone.toml: No such file or directory."


def test_paths_are_relative_to_the_file(tmp_path):
    text = """\ufeffdatabase = "sqlite:///log.db"\r
        chat_template = "t.jinja"
        tokenizer = "org/model"
        [models.a]
        engine = "local:weights"
        tokenizer = "weights"
        [mcp_servers.s]
        command = "python"
    """
    written("etc/c.toml", text)
    (tmp_path / "etc/weights").mkdir()
    settings, etc = load_settings("etc/c.toml"), tmp_path / "etc"
    assert settings.database == f"sqlite:///{etc}/log.db"
    assert (settings.chat_template, settings.tokenizer) == (etc / "t.jinja", "org/model")
    assert settings.models["a"].engine == [f"local:{etc}/weights"]
    assert settings.models["a"].tokenizer == f"{etc}/weights"
    assert settings.mcp_servers["s"].cwd == etc


def test_secrets_come_from_variables_and_only_for_commands_that_need_them(monkeypatch):
    text = """[mcp_servers.s]
        command = "x"
        env = {A = "Bearer ${TOKEN}", B = "${UNSET:-else}", C = "$${TOKEN} $5", D = 80}
    """
    written("orchestrator.toml", text)
    assert gather(None, {}, str, calls_out=False).mcp_servers == {}
    monkeypatch.setenv("TOKEN", "se${cret}")
    settings = load_settings()
    values = [each.get_secret_value() for each in settings.mcp_servers["s"].env.values()]
    assert values == ["Bearer se${cret}", "else", "${TOKEN} $5", "80"]
    assert "cret}" not in repr(settings)


@pytest.mark.parametrize("top", ["mcpServers", "servers"])
def test_other_tools_json_loads_as_it_is(top, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "t")
    servers = {
        "files": {"command": "npx", "args": ["-y", "${workspaceFolder}"], "autoApprove": []},
        "typed": {"type": "stdio", "command": "x", "env": {"K": "${env:TOKEN}"}, "timeout": 60},
        "http": {"type": "streamable-http", "url": "http://a/mcp", "headers": None},
        "sse": {"serverUrl": "http://a/sse", "description": "Old."},
        "off": {"command": "x", "env": {"K": "${UNSET}"}, "disabled": True},
    }
    written("mcp.json", json.dumps({top: servers, "theme": "dark"}))
    written("orchestrator.toml", "[mcp_servers.http]\nurl = 'http://mine'")
    loaded = load_settings(mcp_config="mcp.json").mcp_servers
    assert list(loaded) == ["files", "typed", "http", "sse"]
    assert loaded["files"].args == ["-y", str(tmp_path)]
    assert loaded["typed"].env["K"].get_secret_value() == "t"
    assert (loaded["sse"].url, loaded["sse"].transport) == ("http://a/sse", "sse")
    assert loaded["http"].url == "http://mine"
    Path("mcp.json").rename("MCP.JSON")
    assert load_settings("MCP.JSON").mcp_servers["http"].url == "http://a/mcp"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"comand": "x"}, "m.json: mcpServers.a.comand is not a setting. Did you mean command?"),
        ({"command": "x", "args": "y"}, "m.json: mcpServers.a.args should be a valid list."),
        ({"url": "u", "type": "ws"}, "mcpServers.a.type should be 'stdio', 'http' or 'sse'."),
        ({"url": "u", "toolFilter": ["rm"]}, "toolFilter is not supported"),
        ([], "m.json: mcpServers.a should be an object."),
    ],
)
def test_a_mistake_in_that_json_names_its_key(entry, message):
    assert message in mistake(written("m.json", json.dumps({"mcpServers": {"a": entry}})))


def test_every_setting_has_help_and_a_row_in_the_manual():
    rows = dict(re.findall(r"^\| `(\w+)` \| ?(.*?) \|", MANUAL.read_text(), re.MULTILINE))
    fields = Settings.model_fields | ModelSettings.model_fields | McpServerSettings.model_fields
    assert rows.keys() == fields.keys()
    for name, field in fields.items():
        assert field.description, name
        has_none = field.default_factory or field.default in (None, [], {})
        default = "" if has_none else f"`{json.dumps(field.default)}`"
        assert rows[name] == default, name
