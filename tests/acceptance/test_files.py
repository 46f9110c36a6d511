"""PDF and text files reach the model as text, on every API."""

import base64

import anyio
import pytest

from tests.support.pdf import pdf

HI = {"role": "user", "content": "Hi"}
REPORT = pdf("Sales rose.", "", "Costs fell.")


def on_messages(data, media_type, in_result):
    source = {"type": "base64", "media_type": media_type, "data": data}
    content = [{"type": "document", "source": source}]
    turns = []
    if in_result:
        use = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
        turns = [HI, {"role": "assistant", "content": [use]}]
        content = [{"type": "tool_result", "tool_use_id": "a", "content": content}]
    turns.append({"role": "user", "content": content})
    return "messages", {"max_tokens": 50, "messages": turns}


def on_chat(data, media_type, in_result):
    file = {"filename": "report", "file_data": f"data:{media_type};base64,{data}"}
    content = [{"type": "file", "file": file}]
    call = {"id": "a", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": content}
    called = [HI, {"role": "assistant", "tool_calls": [call]}, result]
    asked = [{"role": "user", "content": content}]
    return "chat/completions", {"messages": called if in_result else asked}


def on_responses(data, media_type, in_result):
    content = [{"type": "input_file", "file_data": data}]
    call = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
    called = [HI, call, {"type": "function_call_output", "call_id": "a", "output": content}]
    return "responses", {"input": called if in_result else [{"role": "user", "content": content}]}


def shown(server, engine, file, media_type="application/pdf", api=on_messages, in_result=True):
    engine.says("Read.")
    data = file if isinstance(file, str) else base64.b64encode(file).decode()
    path, body = api(data, media_type, in_result)
    reply = server.http.post(f"/v1/{path}", json=body)
    assert reply.status_code == 200, reply.text
    return engine.prompts[-1]


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize("api", [on_messages, on_chat, on_responses])
def test_a_files_text_reaches_the_model(server, engine, api, in_result):
    prompt = shown(server, engine, REPORT, "application/pdf", api, in_result)
    assert "[Page 1]\nSales rose.\n\n[Page 2 has no text.]\n\n[Page 3]\nCosts fell." in prompt
    assert "é,1\n" in shown(server, engine, "é,1\n".encode(), "text/csv", api, in_result)


@pytest.mark.parametrize(
    ("file", "media_type", "said"),
    [
        (pdf(""), "application/pdf", "it has no text"),
        (REPORT[:40], "application/pdf", "it is damaged"),
        (b"<html>", "application/pdf", "it is not a PDF"),
        ("not base64!", "application/pdf", "not valid base64"),
        (b"PK\x03\x04\0\0", "application/zip", "only PDF, Word"),
        (REPORT, "application/octet-stream", "Sales rose."),
        ("Größe".encode("utf-16"), "text/plain", "Größe"),
        ("Größe".encode("cp1252"), "text/plain;charset=windows-1252", "Größe"),
        ("Größe".encode("cp1252"), "text/plain", "Save it as UTF-8"),
    ],
    ids=range(9),
)
def test_an_odd_file_is_read_or_becomes_a_note(server, engine, file, media_type, said):
    assert said in shown(server, engine, file, media_type)


def test_a_resent_pdf_is_read_once(serve, engine, monkeypatch):
    started = []
    run = anyio.run_process
    monkeypatch.setattr(anyio, "run_process", lambda *a, **k: started.append(a) or run(*a, **k))
    server = serve()
    assert shown(server, engine, REPORT) == shown(server, engine, REPORT)
    assert len(started) == 1


@pytest.mark.parametrize(
    ("limit", "value", "said"),
    [
        ("safety.documents.MAX_FILE_BYTES", 100, "larger than 100 bytes"),
        ("safety.documents.MAX_TEXT_BYTES", 5, "Sales\n[The rest of the file was left out"),
        ("safety.documents.READER_SECONDS", 0, "reading it took too long"),
        ("safety.documents.READER_MEMORY_BYTES", 2**20, "too much time or memory"),
        ("intake.media.MEDIA_SECONDS", 0, "files took too long"),
    ],
)
def test_a_pdf_over_a_limit_becomes_a_note(serve, engine, monkeypatch, limit, value, said):
    monkeypatch.setattr(f"orchestrator.{limit}", value)
    assert said in shown(serve(), engine, REPORT)
