"""On all three APIs, a stream adds up to the whole reply, however the model's text is cut."""

import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.clients import (
    CHAT_WEATHER,
    MESSAGES_WEATHER,
    chat,
    mcp_servers,
    message,
    respond,
)
from tests.support.wire import WEATHER, call

words = st.text(st.sampled_from('ab \n"\\%<é😀\0'), max_size=8)
server_calls = st.one_of(
    words.map(lambda text: call("echo", text=text)),
    st.sampled_from([call("fail"), call("add", a="no number"), call("unheard_of")]),
)
client_calls = words.map(lambda city: call("weather", city=city))


@st.composite
def generations(draw, calls):
    thought = draw(st.just("") | words.map("<think>{}</think>".format))
    return thought + draw(words) + "".join(draw(calls))


scripts = st.tuples(
    st.lists(generations(st.lists(server_calls, min_size=1, max_size=3)), max_size=2),
    generations(st.lists(client_calls, max_size=2)),
    st.none() | st.integers(1, 60),  # where the token limit cuts the last generation
)


def comparable(reply):
    """Without its ids and times, and the usage, which counts chunks."""
    varying = ("created", "created_at", "completed_at", "usage")
    kept = {key: value for key, value in reply.items() if key not in varying}
    return json.dumps(kept, sort_keys=True).replace(reply["id"].removeprefix("resp_"), "")


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(script=scripts, size=st.integers(1, 9))
def test_a_stream_equals_the_whole_reply(server, engine, tools, script, size):
    rounds, last, limit = script
    apis = [
        (respond, {"input": "Hi", "tools": [tools.spec, WEATHER]}),
        (chat, {"tools": [CHAT_WEATHER]}),
        (message, {"tools": [MESSAGES_WEATHER], "mcp_servers": mcp_servers(tools)}),
    ]
    for ask, body in apis:
        replies = []
        for stream in (False, True):
            engine.reset()
            for text, finish in [
                *((t, "stop") for t in rounds),
                (last[:limit], limit and "length"),
            ]:
                chunks = [text[at : at + size] for at in range(0, len(text), size)]
                engine.says(chunks if stream else [text], finish=finish or "stop")
            replies.append(comparable(ask(server, stream=stream, **body)))
            assert len(engine.requests) == len(rounds) + 1
        assert replies[0] == replies[1]
