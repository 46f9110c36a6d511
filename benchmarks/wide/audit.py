"""Reading one session from the log: over REST, by the SDK and by the commands."""

import json

from benchmarks.wide.case import asking, case, prose
from orchestrator import Log


async def session_of(site, size):
    """The id of its last response. Each of its turns has the word `needle` and that size."""
    if ("session", size) not in site.shared:
        last = None
        for _ in range(size):
            said = f"needle{size} {prose(300)} {asking(100)}"
            last = (await site.respond(input=said, previous_response_id=last))["id"]
        site.shared["session", size] = last
    return site.shared["session", size]


def over_rest(name, path, expected):
    @case(f"Audit {name}", 20, "turn", server="audited")
    async def prepare(site, size):
        last = await session_of(site, size)

        async def run():
            data = await site.get("audit/" + path.format(id=last, size=size))
            assert expected.format(id=last).encode() in data, data[:400]

        return run


def by_command(line, expected):
    @case(
        f"`orchestrator {line.split()[0]}`",
        20,
        "turn",
        server="audited",
        repeats=1,
        counts_client=True,
    )
    async def prepare(site, size):
        last = await session_of(site, size)

        async def run():
            printed = await site.command(*line.format(id=last, size=size).split())
            assert expected.format(id=last) in printed, printed[-400:]

        return run


over_rest("show", "sessions/{id}", "{id}")
over_rest("turns", "sessions/{id}/turns", "{id}")
over_rest("verify", "sessions/{id}/verify", '"intact":true')
over_rest("export", "sessions/{id}/export", "{id}")
over_rest("dataset", "dataset?id={id}", "Answer:")
over_rest("search", "sessions?by=session&search=needle{size}", "needle")


@case("Audit rerun of a last turn", 20, "turn", server="audited")
async def rerun(site, size):
    last = await session_of(site, size)

    async def run():
        assert json.loads(await site.post(f"audit/sessions/{last}/rerun"))["verdict"] == "same"

    return run


@case("Audit by `Log.turns`", 20, "turn", server="audited", counts_client=True)
async def by_sdk(site, size):
    last = await session_of(site, size)
    log = await site.exits.enter_async_context(Log(config=site.config))

    async def run():
        assert last in str(await log.turns(last))

    return run


by_command("sessions --search needle{size}", "needle")
by_command("show {id}", "Answer:")
by_command("verify {id}", "ntact")
by_command("export {id}", "{id}")
by_command("rerun --search needle{size}", "1 same")
by_command("run --session {id} Hello", "Answer:")
