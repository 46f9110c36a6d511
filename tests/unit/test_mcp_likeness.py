"""What a secret's name and a blocked tool's name are taken to mean."""

import pytest

from orchestrator.calls.mcp.secrets import secrets_in
from orchestrator.calls.mcp.tool_names import strays_of_request
from orchestrator.core.tools import McpTool

HEX = "1429989fe8ac4effbc8f57f56486db54"
SHEET = "https://docs.example/spreadsheets/d/1BxiMVs0XRA5nFMdKvBdBZjgmUUqptlbs74OgvE2upms/edit"


@pytest.mark.parametrize(
    "setting",
    [
        "DBPASS=Tr0ub4dor",
        "PGPASS=swordfish9",
        "REDISPASS=swordfish",
        "SMTP_PW=Winter2027x",
        "DB_PASSWORD_READONLY=correct-horse-battery",
        "GITHUB_TOKEN_RO=swordfish",
        "API_KEY_BACKUP=swordfish",
        "API_KEYS=alpha-bravo-charlie",
        "DB_PASSWORD=/xK9pq.Lm2",
        "Pwd=swordfish",
        "JIRA_KEY=swordfish",
        "DB_CREDS=swordfish",
        f"JIRA_KEY={HEX}",
        f"TOKEN_OF_PAGE={HEX}",
        "JIRA_API_KEY=PLATFORM",
    ],
)
def test_a_secret_is_found(setting):
    name, _, value = setting.partition("=")
    assert value in secrets_in(name, value)


def test_a_secret_is_found_in_a_list_and_beside_a_documents_id():
    assert "bravo" in secrets_in("API_KEYS", "alpha, bravo")
    assert set(secrets_in("SHEET_URL", f"{SHEET}?key=swordfish")) == {"swordfish"}
    assert HEX in secrets_in("HOOK_URL", f"https://chat.example/d/{HEX}")


@pytest.mark.parametrize(
    "setting",
    [
        f"NOTION_PAGE={HEX}",
        "NOTION_DATABASE=668d797c-76fa-4934-9b05-ad288df2d136",
        f"SHEET_URL={SHEET}",
        "JIRA_KEY=PLATFORM",
        "LANG_CODE=en_US.UTF-8",
        "OUTPUT_TOKENS=4096",
        "AUTH_USER=svc_bot1",
        "TOKEN_TTL=3600",
        "API_KEY_HEADER=X-Api-Key",
        "SSH_KEY=~/.ssh/id_rsa",
        "PROXY_BYPASS=internal",
    ],
)
def test_other_values_are_not(setting):
    assert not list(secrets_in(*setting.split("=", 1)))


@pytest.mark.parametrize(
    ("blocked", "held_back"),
    [
        ("sign_out", []),
        ("delete_user", []),
        ("sing_in", ["sign_in"]),
        ("SignIn", ["sign_in"]),
        ("pai", ["pay"]),
        ("delete_fiel", ["delete_file"]),
    ],
)
def test_a_blocked_name_holds_back_only_what_it_is_a_slip_for(blocked, held_back):
    spec = McpTool(server_label="shop", blocked_tools=[blocked])
    strays = strays_of_request(spec, ["sign_in", "pay", "delete_file"])
    assert sorted(strays.held_back) == held_back
    assert ("not offered until" in strays.warnings[0]) == bool(held_back)
