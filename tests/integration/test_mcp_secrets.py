"""A server's secrets are masked in what it says, and nothing else is."""

import base64
import sys
import tracemalloc

import pytest

from tests.support import mcp_browser
from tests.support.mcp_wire import call, hold, pool_with, text_reply, wire_server

TOKEN = "a8F3k2M9x7Q1zW4b"
UUID = "3f2b8c1e-7d4a-4e9b-a1c6-5d8e2f7b9a04"


def command(args=(), **env):
    config = {"command": sys.executable, "args": ["-S", mcp_browser.__file__, *args], "env": env}
    return pool_with(mcp_servers={"shop": config})


async def said(text, args=(), **env):
    async with command(args, **env) as pool:
        return (await call(hold(pool), "say", text=text)).result.output


@pytest.mark.parametrize(
    "setting",
    [
        "WIKI_URL=https://wiki.example",
        "USE_OAUTH=true",
        "AUTH_MODE=service_account",
        "AUTH=oauth2",
        "MAX_TOKENS=40960",
        "GIT_AUTHOR_NAME=Ada Lovelace",
        "AUTHOR=ada1815@example.com",
        "TOKEN_URL=https://login.example/oauth2/token",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/key.json",
        "JIRA_PROJECT_KEY=PLATFORM",
        "TOKENIZER=Qwen/Qwen2.5-7B-Instruct",
        "KEYCLOAK_REALM=customers2024",
        "AWS_REGION=us-east-1",
        "ZONE=Europe/Amsterdam",
        "TEAM=PlatformEngineering2024",
        f"TENANT_ID={UUID}",
        "DATA=/var/lib/a8f3k2m9x7q1zw4b/files",
        "DATABASE_URL=postgresql://reporting@db.internal:5432/sales?sslmode=require",
        "PROFILE=https://social.example:8443/@ada",
        "REQUIRE_TOKEN=always",
    ],
)
async def test_a_value_that_is_no_secret_leaves_results_alone(setting):
    name, _, value = setting.partition("=")
    text = f"see {value}/pages/7"
    flag = f"--{name.lower().replace('_', '-')}"
    assert await said(text, [flag, value], **{name: value}) == text


@pytest.mark.parametrize(
    ("args", "env", "secret"),
    [
        ([], {"UPSTREAM": TOKEN}, TOKEN),
        ([], {"UPSTREAM": UUID}, UUID),
        ([], {"GH": "ghp_abcdefghijklmnopqrstuvwxyz"}, "ghp_abcdefghijklmnopqrstuvwxyz"),
        ([], {"MAPS_KEY": "swordfish"}, "swordfish"),
        ([], {"PGPASSWORD": "swordfish"}, "swordfish"),
        ([], {"AWS_SECRET_ACCESS_KEY": f"/{TOKEN}/x"}, f"/{TOKEN}/x"),
        ([], {"DB": "postgresql://app:swordfish@db/sales"}, "swordfish"),
        ([], {"DB": "redis://:sword%40fish@cache"}, "sword@fish"),
        ([], {"DB": "mysql://app:sw/or@d#fish@db/sales"}, "sw/or@d#fish"),
        ([], {"DB": "app:swordfish@tcp(db:3306)/sales"}, "swordfish"),
        ([], {"DB": "Server=db;User Id=app;Password=swordfish;"}, "swordfish"),
        ([], {"DB": "host=db password='sword fish'"}, "sword fish"),
        ([], {"HEADERS": '{"Authorization": "Bearer swordfish"}'}, "swordfish"),
        ([], {"HOOK": f"https://chat.example/services/{TOKEN}"}, TOKEN),
        (["--token=swordfish"], {}, "swordfish"),
        (["--api-key", "swordfish"], {}, "swordfish"),
        (["--header", "Authorization: Bearer swordfish"], {}, "swordfish"),
        (["--header", "X-Api-Key:swordfish"], {}, "swordfish"),
        (["-e", "SLACK_BOT_TOKEN=swordfish"], {}, "swordfish"),
        (["-c", "exec server --password swordfish"], {}, "swordfish"),
        (["postgresql://app:swordfish@db/sales"], {}, "swordfish"),
        (["https://tools.example/mcp?profile=work&api_key=swordfish"], {}, "swordfish"),
        ([TOKEN], {}, TOKEN),
    ],
)
async def test_a_secret_is_masked_wherever_it_was_given(args, env, secret):
    rest = "of app in db sales, Bearer of work"
    assert await said(f"{secret} {rest}", args, **env) == f"[redacted] {rest}"


async def test_a_password_that_is_a_common_word_spoils_no_other_word():
    env = {"A": "postgresql://postgres:postgres@db", "PASSWORD": "test"}
    text = await said("latest postgres at postgresql://postgres:postgres@db, test", **env)
    assert text == "latest postgres at postgresql://[redacted]db, [redacted]"


async def test_a_secret_is_masked_in_base64():
    assert await said(base64.b64encode(TOKEN.encode()).decode(), KEY=TOKEN) == "[redacted]=="


async def test_a_tools_error_is_not_altered_for_a_header_a_cookie_or_a_query_that_is_no_secret():
    text = "No pull_requests for reporting in dark production"
    headers = {"X-Toolsets": "pull_requests", "Cookie": f"theme=dark; id={TOKEN}"}
    async with wire_server() as wire, pool_with() as pool:
        wire.on["tools/call"] = lambda m: text_reply(m, f"{text} {TOKEN}", isError=True)
        url = wire.url.replace("//", "//reporting:swordfish@") + "?stage=production"
        returned = await call(hold(pool, url, headers=headers))
    assert returned.result.error.text == f"{text} [redacted]"


async def test_a_commands_huge_reply_is_counted_but_not_held():
    async with command() as pool:
        server = hold(pool)
        await call(server, "whoami")
        tracemalloc.start()
        try:
            returned = await call(server, "flood", size=150_000_000)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (await call(server, "whoami")).result.output == "nobody"
    assert returned.result.output.startswith("x" * 1024 * 1024 + "\n[Cut:")
    assert 150_000_000 <= returned.size < 150_000_200
    assert peak < 100_000_000
