"""What the programs in clients/ were seen to send, held here without installing them."""


def test_results_without_tool_call_id_answer_the_calls_of_their_names(server, engine):
    """Qwen-Agent writes `id` and `name` on a tool message."""
    calls = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in ("rain", "wind")
    ]
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "id": "call_wind", "name": "wind", "content": "9 knots"},
        {"role": "tool", "id": "call_rain", "name": "rain", "content": "3 mm"},
    ]
    engine.says("Wet.")
    server.client.chat.completions.create(model="scripted", messages=messages)
    assert engine.prompts[0].count("<tool_response>") == 2
    assert engine.prompts[0].index("3 mm") < engine.prompts[0].index("9 knots")


def test_a_request_for_safeguards_is_answered_without_a_verdict(server, engine):
    """Claude Code asks by default. Given no verdict, it asks its user before it acts."""
    body = {
        "model": "scripted",
        "max_tokens": 32000,
        "messages": [{"role": "user", "content": "Hello."}],
        "thinking": {"type": "adaptive", "display": "updates"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "safeguards": [{"type": "dangerous_tool_use", "classifier_context": {"v": 1}}],
    }
    engine.says("Hello.")
    reply = server.http.post("/v1/messages?beta=true", json=body)
    assert reply.status_code == 200, reply.text
    assert reply.json()["content"] == [{"type": "text", "text": "Hello."}]
    assert not any("safeguard" in key for key in reply.json())
