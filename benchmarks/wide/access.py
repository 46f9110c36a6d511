"""Sign-in, quotas, usage, keys and a server's guards."""

import json

from benchmarks.wide.case import asking, case, prose


@case("OIDC users with quotas and guards", 10, "user", server="controlled")
async def users(site, size):
    tokens = [site.world.issuer.token(f"user-{number}") for number in range(size)]

    async def run():
        for token in tokens:
            headers = {"authorization": f"Bearer {token}"}
            body = {"input": prose(300) + asking(20)}
            assert b"Answer:" in await site.request("POST", "responses", json=body, headers=headers)

    return run


@case("Guarded input and answer", 1000, "token", server="controlled", repeats=5)
async def guarded(site, size):
    async def run():
        response = await site.respond(input="4111 " + prose(size * 4) + asking(size))
        assert response["usage"]["output_tokens"] == size

    return run


@case("Keys, made and used", 5, "key", server="controlled", repeats=1)
async def keys(site, size):
    if "admin" not in site.shared:
        site.shared["admin"] = (await site.command("keys", "create", "--admin")).split()[0]
    admin = {"authorization": f"Bearer {site.shared['admin']}"}

    async def run():
        for _ in range(size):
            terms = {"tenant": "acme", "rpm": 60, "models": ["bench"]}
            made = json.loads(await site.request("POST", "keys", json=terms, headers=admin))
            headers = {"authorization": f"Bearer {made['key']}"}
            body = {"input": asking(20)}
            assert b"Answer:" in await site.request("POST", "responses", json=body, headers=headers)

    return run


@case("Usage by user", 20, "user")
async def usage(site, size):
    for number in range(size):
        await site.respond(input=asking(5), user=f"spender-{number}")

    async def run():
        assert (await site.get("usage?by=user")).count(b"spender-") == size

    return run
