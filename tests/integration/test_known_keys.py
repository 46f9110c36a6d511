"""A server's copy of the keys follows the table, and reads no more of it than it must."""

from orchestrator import clock
from orchestrator.log import known_keys
from orchestrator.log.api_keys import KeyTerms, create_key, id_of, list_keys, revoke_key
from tests.support.server import wait_until


def test_new_keys_are_read_alone_and_none_is_missed(serve, database, monkeypatch):
    server = serve(database=database)
    table = server.services.reader.database
    known = known_keys.KnownKeys(table)
    read = []

    async def noting(*arguments):
        found = await list_keys(*arguments)
        read.append(len(found))
        return found

    def make(at):
        async def made_then():
            with monkeypatch.context() as patch:
                patch.setattr("orchestrator.log.api_keys.clock", Clock(at))
                return await create_key(table, "acme", KeyTerms(rpm=5))

        return server.call(made_then())

    def load():
        server.call(known.load())

    earlier = [make(at) for at in range(1000, 1010)]
    load()
    wait_until(lambda: len(server.services.keys.all()) == 10)  # its own copy reads them too
    monkeypatch.setattr(known_keys, "list_keys", noting)
    newest = make(2000)
    load()
    assert max(read) <= 2 and known.limits[id_of(newest)].rpm == 5

    from_a_slow_clock = make(500)
    load()
    assert known.find(from_a_slow_clock.encode())
    server.call(revoke_key(table, earlier[0]))
    beside_a_revocation = make(3000)
    load()
    assert not known.find(earlier[0].encode())
    for key in (*earlier[1:], newest, from_a_slow_clock, beside_a_revocation):
        assert known.find(key.encode())


class Clock:
    def __init__(self, at):
        self.now = lambda: at

    def __getattr__(self, name):
        return getattr(clock, name)
