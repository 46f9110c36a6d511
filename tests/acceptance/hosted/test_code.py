"""`code_interpreter`, on real sandboxes."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import anthropic
import openai
import psutil
import pytest
from pydantic import ValidationError
from sqlalchemy import select

from orchestrator import Agent, Ask, CodeInterpreter, Guard
from orchestrator.cli.doctor.code import code_facts
from orchestrator.log.file_tables import files
from orchestrator.settings import Settings
from orchestrator.testing import CHATML
from tests.support.faults import Proxy
from tests.support.postgres import fresh_database
from tests.support.processes import ServerProcess
from tests.support.server import Served, openai_client, wait_until
from tests.support.tenants import everything_stored, make_key
from tests.support.wire import call, check_stream, events_of, prompt

OUTPUTS = ["code_interpreter_call.outputs"]
AUTO = {"type": "auto"}
ANTHROPICS = [{"type": "code_execution_20250825", "name": "code_execution"}]
MCP_SERVER = Path(__file__).parents[2] / "support" / "mcp_code_server.py"
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg"
)


@cache
def _namespaces_fault():
    command = ["bwrap", "--unshare-all", "--unshare-user", "--ro-bind", "/", "/"]
    command += ["--size", "4096", "--tmpfs", "/tmp", "true"]
    return subprocess.run(command, capture_output=True, text=True).stderr


def need_bubblewrap():
    if not shutil.which("bwrap"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Needs bubblewrap.")
    if _namespaces_fault():
        pytest.skip(f"Needs user namespaces and bwrap 0.8: {_namespaces_fault()}")


def strict(server, key="none"):
    client = openai_client(server.url, key)
    client._strict_response_validation = True
    return client


def logs(response):
    items = [item for item in response.output if item.type == "code_interpreter_call"]
    return ["".join(o.logs for o in item.outputs if o.type == "logs") for item in items]


def notice(response):
    return response.output[0].to_dict().get("notice", "")


def resent(*responses):
    history = []
    for response in responses:
        history += [{"role": "user", "content": "Go."}, *(i.to_dict() for i in response.output)]
    return [*history, {"role": "user", "content": "Go."}]


def variable_files(server):
    query = select(files.c.response_id).where(files.c.purpose == "code_variables")
    return {row[0] for row in server.call(server.services.reader.database.run(query))}


def sandbox_processes(parent=None):
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if child.name() == "monty" or child.cmdline()[-1:] == ["/kernel.py"]:
                found.append(child)
    return found


def busy_process(parent, before=()):
    def busy():
        for each in set(sandbox_processes(parent)) - set(before):
            with suppress(psutil.Error):
                if each.cpu_times().user > 0.15:
                    return each

    return wait_until(busy)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def shared_server(shared_engine, postgres):
    """Only on Postgres: `tight` and `serve` are on SQLite."""
    with (
        fresh_database(postgres) as database,
        Served(engine=shared_engine.url, database=database, chat_template=CHATML) as server,
    ):
        yield server


@pytest.fixture
def run(engine):
    """Has the model run these pieces of code as one batch."""

    def run(client, *codes, after=None, container=AUTO, answer="Done.", **request):
        engine.says("\n".join(call("code_interpreter", code=code) for code in codes))
        engine.says(answer)
        request = {"input": "Go.", "include": OUTPUTS} | request
        if after:
            request["previous_response_id"] = after.id
        tools = [{"type": "code_interpreter", "container": container}]
        response = client.responses.create(tools=tools, **request)
        assert response.output_text == answer
        return response

    return run


@pytest.fixture(scope="module", params=["monty", "bubblewrap"])
def tight(request, shared_engine, tmp_path_factory):
    """A server on each kind of sandbox, with low limits."""
    if request.param == "bubblewrap":
        need_bubblewrap()
    code = {"sandbox": request.param, "timeout_seconds": 0.5, "memory_mb": 200, "disk_mb": 1}
    settings = {"code_interpreter": code | {"max_sandboxes": 2}, "max_result_bytes": 20_000}
    database = f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
    with Served(
        engine=shared_engine.url, database=database, chat_template=CHATML, **settings
    ) as server:
        server.is_monty = request.param == "monty"
        yield server


def test_a_streamed_batch_runs_in_order_and_shows_what_was_printed(server, engine):
    codes = ["é = [1]", "é.append(2)\nprint('so far', é)", "'é'; sum(é)  # all", "1 / 0", "é"]
    codes.append("open('three.txt', 'w').write('3')")
    engine.says("\n".join(call("code_interpreter", code=code) for code in codes))
    engine.says("See three.txt.")
    tools = [{"type": "code_interpreter", "container": AUTO}]
    body = {"input": "Go.", "tools": tools, "include": OUTPUTS, "stream": True}
    final = check_stream(events_of(server.http.post("/v1/responses", json=body).content))
    calls = final["output"][:5]
    shown = ["".join(each["logs"] for each in item["outputs"]) for item in calls]
    assert shown[:3] == ["", "so far [1, 2]\n", "3\n"] and shown[4] == "[1, 2]\n"
    assert shown[3].endswith("    1 / 0\nZeroDivisionError: division by zero")
    assert calls[3]["status"] == "failed"
    assert final["output"][-1]["content"][0]["annotations"][0]["filename"] == "three.txt"
    assert len({item["container_id"] for item in calls}) == 1
    assert "no numpy" in str(engine.requests[0]) and "so far [1, 2]" in prompt(engine)


def test_monty_has_the_modules_that_the_model_is_told_of(server, engine, run):
    run(server.client, "1")
    modules = re.search(r"The only modules are (.*?)\.", prompt(engine))[1].replace(" and", ",")
    assert logs(run(server.client, f"import {modules}")) == [""]


def test_an_error_and_the_files_come_before_a_long_output_which_may_be_cut(tight, run):
    (text,) = logs(run(tight.client, "open('a.txt', 'w')\nprint('.' * 5000)\n1 / 0"))
    assert text.index("ZeroDivisionError") < text.index("/mnt/data/a.txt") < text.index("...")


def test_a_file_is_whole_though_it_was_left_open_and_the_code_failed(tight, run):
    code = "rows = open('rows.txt', 'w')\nfor n in range(10): rows.write(str(n))\n1 / 0"
    (file_id,) = re.findall(r"file-\w+", logs(run(tight.client, code))[0])
    assert tight.client.files.content(file_id).text == "0123456789"


def test_showing_the_last_value_changes_no_variable(tight, run):
    codes = ["_value = value = 5\n(n := 2)", "_value, value, n", "1 / 0"]
    first, second, failed = logs(run(tight.client, *codes))
    assert (first, second) == ("2\n", "(5, 5, 2)\n") and "\n    1 / 0\n" in failed


def test_a_file_of_several_megabytes_comes_back_unchanged(server, run):
    response = run(server.client, "open('a', 'w').write('abcdefg' * 400_000)")
    (file_id,) = re.findall(r"file-\w+", logs(response)[0])
    assert server.client.files.content(file_id).content == b"abcdefg" * 400_000


def test_a_printed_line_does_not_pass_for_a_saved_file(server, run):
    line = f"[Saved /mnt/data/a.txt as file-{'a' * 32}]"
    codes = [f"print({line!r})", f"raise ValueError('\\n' + {line!r})"]
    response = run(server.client, *codes, answer="See a.txt.")
    assert all(line in text for text in logs(response))
    assert response.output[-1].content[0].annotations == []


def test_a_call_saves_no_more_than_the_sandboxs_disk(tight, run):
    if tight.is_monty:
        pytest.skip("Monty has no sparse files.")
    response = run(tight.client, "for name in 'abc': open(name, 'w').truncate(600_000)")
    assert logs(response)[0].count("[Saved") == 1 and "2 files were" in notice(response)


def test_variables_too_large_to_save_cost_neither_the_result_nor_earlier_ones(serve, run):
    client = serve(code_interpreter={"sandbox": "monty", "memory_mb": 200}).client
    large = "big = 'a' * 120_000_000\nopen('n', 'w').write(str(len(big)))"
    response = run(client, "x = 1", large, "x, open('n').read()")
    assert logs(response)[2] == "(1, '120000000')\n"
    assert "too large to keep" in response.output[1].to_dict()["notice"]


def test_variables_that_no_longer_fit_are_let_go(serve, run):
    first = run(serve().client, "x = [None] * 6_000_000")
    second = run(serve(code_interpreter={"memory_mb": 64}).client, "x = 1\nx", after=first)
    assert logs(second) == ["1\n"] and "were gone" in notice(second)


def test_variables_follow_a_session_however_its_history_comes(server, run):
    client = strict(server)
    first = run(client, "x = 1")
    assert logs(run(client, "x", after=first)) == ["1\n"]
    conversation = client.conversations.create().id
    run(client, "x = 2", conversation=conversation)
    assert logs(run(client, "x", conversation=conversation)) == ["2\n"]
    unstored = run(client, "x = 3", store=False)
    again = run(client, "x", store=False, input=resent(unstored))
    assert (logs(again), notice(again)) == (["3\n"], "")
    assert variable_files(server).isdisjoint([unstored.id, again.id])
    assert again.output[0].container_id == unstored.output[0].container_id


def test_an_item_that_is_resent_without_its_outputs_is_looked_up(server, engine, run):
    first = run(server.client, "x = 6 * 7\nf'it is {x}'", include=[])
    assert first.output[0].outputs is None
    assert logs(run(server.client, "x", input=resent(first))) == ["42\n"]
    assert "it is 42" in prompt(engine)


def test_variables_outlast_a_summary(server, engine, run):
    first = run(server.client, "x = 5", store=False)
    engine.says("x was set.")
    summary = server.client.responses.compact(model=first.model, input=resent(first))
    history = [*summary.to_dict(warnings=False)["output"], {"role": "user", "content": "Go."}]
    assert logs(run(server.client, "x", input=history, store=False)) == ["5\n"]


def test_two_branches_never_see_each_others_variables_or_files(tight, run):
    client = tight.client
    root = run(client, "x = 'root'\nopen('a.txt', 'w').write(x)")
    left = run(client, "x = 'left'\nopen('a.txt', 'w').write(x)", after=root)
    named = root.output[0].container_id
    right = run(client, "x", "open('a.txt').read()", after=root, container=named)
    if tight.is_monty:
        assert (logs(right), notice(right)) == (["'root'\n", "'root'\n"], "")
    else:
        assert "NameError" in logs(right)[0] and logs(right)[1] == "'root'\n"
        assert "variables and imports of earlier calls were gone" in notice(right)
    assert logs(run(client, "x, open('a.txt').read()", after=left)) == ["('left', 'left')\n"]


def test_no_id_leads_another_user_or_tenant_to_variables_or_files(serve, run):
    server = serve(api_key="a-key-for-the-tests")
    keys = [make_key(server, "acme", user="ada"), make_key(server, "acme", user="bob")]
    keys += [make_key(server, "other", user="ada"), make_key(server, "acme")]
    ada, bob, stranger, service = (strict(server, key) for key in keys)
    first = run(ada, "x = 'mine'\nopen('a.txt', 'w').write(x)")
    container = first.output[0].container_id
    (file,) = ada.containers.files.list(container).data
    for client, claim in ((bob, {}), (stranger, {}), (service, {"user": "bob"})):
        taken = run(client, "x", "open('a.txt')", input=resent(first), **claim)
        assert "NameError" in logs(taken)[0] and "FileNotFoundError" in logs(taken)[1]
        assert "were gone" in notice(taken) and taken.output[0].container_id != container
    for client in (bob, stranger):
        assert container not in [each.id for each in client.containers.list()]
        with pytest.raises(openai.NotFoundError):
            client.containers.files.content.retrieve(file.id, container_id=container)
        for named in (container, AUTO | {"file_ids": [file.id]}):
            tools = [{"type": "code_interpreter", "container": named}]
            with pytest.raises(openai.NotFoundError):
                client.responses.create(input="Go.", tools=tools)
    assert "NameError" in logs(run(ada, "x", container=container))[0]  # it is another session


def test_variables_move_to_another_replica_and_go_with_an_erasure(serve, database, run):
    one, two = serve(database=database), serve(database=database)
    first = run(one.client, "x = 7\nopen('note' + 'book.txt', 'w').write('kept' * 2)")
    second = run(two.client, "x, open('note' + 'book.txt').read()", after=first)
    assert (logs(second), notice(second)) == (["(7, 'keptkept')\n"], "")
    assert variable_files(one) == {first.id, second.id}
    assert [file.filename for file in one.client.files.list()] == ["notebook.txt"]

    history = resent(second)
    one.client.responses.delete(first.id)
    assert variable_files(one) == set() and one.client.files.list().data == []
    third = run(two.client, "x", "import os; os.listdir('.')", input=history)
    assert "NameError" in logs(third)[0] and logs(third)[1] == "[]\n"
    assert "were gone" in notice(third)
    one.client.responses.delete(second.id)
    assert b"notebook" not in everything_stored(one, files=False)


def test_an_unstored_response_writes_nothing_and_its_files_stay_in_its_sandbox(serve, engine, run):
    server = serve()
    code = "kept = 'in a variable'\nprint(kept.upper())\nopen('notes.txt', 'w').write('in a file')"
    first = run(server.client, code, store=False)
    assert "cannot download" in prompt(engine)
    seen = []
    for _ in range(2):  # the first branch takes the sandbox
        again = run(server.client, "open('notes.txt').read()", store=False, input=resent(first))
        seen.append(("in a file" in logs(again)[0], "wrote were gone" in prompt(engine)))
    assert seen == [(True, False), (False, True)]
    stored = everything_stored(server).lower()
    assert not any(text in stored for text in (b"in a variable", b"in a file", b"notes.txt"))


def test_an_unstored_response_saves_files_in_a_container_that_its_caller_made(server, run):
    made = server.client.containers.create(name="mine").id
    run(server.client, "open('a.txt', 'w').write('to fetch')", store=False, container=made)
    (file,) = server.client.containers.files.list(made).data
    assert server.client.files.content(file.id).text == "to fetch"


def test_the_model_is_told_when_unstored_variables_are_on_another_replica(serve, engine, run):
    first = run(serve().client, "x = 1", store=False)
    assert "NameError" in logs(run(serve().client, "x", store=False, input=resent(first)))[0]
    assert "earlier calls were gone" in prompt(engine)


def test_only_the_latest_responses_keep_their_variables(server, run):
    turns = [run(server.client, "x = 0")]
    for _ in range(9):
        turns.append(run(server.client, "x += 1", "x", after=turns[-1]))
    assert logs(turns[-1])[1] == "9\n"
    assert variable_files(server) & {t.id for t in turns} == {t.id for t in turns[2:]}


def test_code_reads_uploads_and_what_it_writes_can_be_fetched(tight, engine, run):
    client = strict(tight)
    sent = [("../sales.csv", b"n\n1\n2\n"), ("sales.csv", b"other")]
    one, two = (client.files.create(file=file, purpose="assistants").id for file in sent)
    code = f"""
import base64, csv, os
rows = list(csv.DictReader(open('/mnt/data/sales.csv')))
os.mkdir('out')
with open('out/sums.txt', 'w') as out:
    for row in rows * 30:
        out.write(row['n'])
with open('dot.png', 'wb') as out:
    out.write(base64.b64decode('{PIXEL}=='))
print(open('{two}-sales.csv').read())
"""
    answer = "Voilà: [sums.txt](sandbox:/mnt/data/out/sums.txt) and dot.png, not my-dot.png."
    response = run(client, code, container=AUTO | {"file_ids": [one, two]}, answer=answer)
    item = response.output[0]
    assert logs(response)[0].startswith("other\n[Saved /mnt/data/dot.png as file-")
    assert item.outputs[1].url == f"data:image/png;base64,{PIXEL}=="
    assert f"/mnt/data/sales.csv ({one})" in prompt(engine, 0)
    listed = {f.path: f for f in client.containers.files.list(item.container_id, limit=1)}
    written = listed["/mnt/data/out/sums.txt"]
    assert (len(listed), written.source, written.bytes) == (4, "assistant", 60)
    content = client.containers.files.content.retrieve(written.id, container_id=item.container_id)
    assert content.read() == b"12" * 30
    link, picture = response.output[-1].content[0].annotations
    assert (link.file_id, link.container_id) == (written.id, item.container_id)
    assert answer[link.start_index : link.end_index] == "sandbox:/mnt/data/out/sums.txt"
    assert answer[picture.start_index : picture.end_index] == picture.filename == "dot.png"

    client.files.delete(two)
    later = run(client, "os.remove('dot.png')", "sorted(os.listdir('.'))", after=response)
    assert logs(later) == ["", "['out', 'sales.csv']\n"]
    assert "files had been deleted" in notice(later)


def test_a_container_gives_its_files_to_every_response_that_names_it(server, run):
    client = strict(server)
    stored = [client.files.create(file=(n, b"1"), purpose="user_data").id for n in ("a", "b")]
    expiry = {"anchor": "last_active_at", "minutes": 5}
    made = client.containers.create(name="shared", file_ids=stored[:1], expires_after=expiry)
    inside = client.containers.files
    inside.create(made.id, file_id=stored[1])
    uploaded = inside.create(made.id, file=("c", b"3"))
    assert inside.retrieve(uploaded.id, container_id=made.id).path == "/mnt/data/c"
    assert client.containers.retrieve(made.id).expires_after.minutes == 5
    assert [each.id for each in client.containers.list(name="shared")] == [made.id]

    first = run(client, "open('d', 'w').write(open('c').read())", container=made.id)
    inside.delete(stored[0], container_id=made.id)
    listing = "import os; sorted(os.listdir('.'))"
    assert logs(run(client, listing, container=made.id)) == ["['b', 'c', 'd']\n"]

    client.containers.delete(made.id)
    left = {file.id for file in client.files.list()}
    assert left >= set(stored) and uploaded.id not in left
    assert first.id not in variable_files(server)
    later = run(client, listing, after=first)
    assert logs(later) == ["[]\n"] and "were gone" in notice(later)
    with pytest.raises(openai.NotFoundError):
        client.containers.retrieve(made.id)


def test_messages_takes_uploads_names_files_and_keeps_variables(server, engine):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    client._strict_response_validation = True
    upload = client.beta.files.upload(file=("n.txt", b"20"))
    given = [{"type": "text", "text": "Go."}, {"type": "container_upload", "file_id": upload.id}]
    history = [{"role": "user", "content": given}]
    request = {"model": server.client.models.list().data[0].id, "max_tokens": 500}
    request |= {"tools": ANTHROPICS}
    engine.calls("code_interpreter", code="n = open('n.txt').read()\nopen('m', 'w').write(n * 2)")
    engine.says("Done.")
    first = client.messages.create(messages=history, **request)
    (made,) = first.content[1].content.content
    assert client.beta.files.download(made.file_id).read() == b"2020"

    client.beta.files.delete(upload.id)  # the history still names it
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": "On."}]
    engine.calls("code_interpreter", code="int(n) + 1")
    engine.says("Done.")
    with client.messages.stream(messages=history, container=first.container.id, **request) as reply:
        second = reply.get_final_message()
    assert second.content[1].content.stdout == "21\n"
    assert second.container.id == first.container.id
    with pytest.raises(anthropic.NotFoundError):
        client.messages.create(messages=history[:1], **request)


@pytest.mark.anyio
async def test_an_agents_session_keeps_its_variables(engine, sqlite_database):
    settings = {"engine": engine.url, "database": sqlite_database, "chat_template": CHATML}
    async with Agent(tools=[CodeInterpreter()], **settings) as agent:
        session = None
        for code in ("x = 1234", "x * 2"):
            engine.calls("code_interpreter", code=code)
            engine.says("Done.")
            session = (await agent.run("Go.", session=session)).id
    assert "2468" in prompt(engine)


@pytest.mark.anyio
async def test_variables_outlast_the_approval_of_a_result_and_a_restart(engine, sqlite_database):
    settings = {"engine": engine.url, "database": sqlite_database, "chat_template": CHATML}
    guard = Guard(result=lambda ctx, call, text: Ask("Sure?") if "1234" in text else None)
    async with Agent(tools=[CodeInterpreter()], guards=[guard], **settings) as agent:
        engine.calls("code_interpreter", code="x = 1234\nx")
        engine.says("Done.")
        done = await agent.resume((await agent.run("Go.")).id, approve=True)
    async with Agent(tools=[CodeInterpreter()], **settings) as agent:
        engine.calls("code_interpreter", code="x * 2")
        engine.says("Done.")
        await agent.run("Go.", session=done.id)
    assert "2468" in prompt(engine) and "this call began" not in prompt(engine).lower()


def test_a_retry_runs_no_code_again_and_has_its_variables(server, serve, engine, run):
    tools = [{"type": "code_interpreter", "container": AUTO}]
    held = threading.Event()
    engine.calls("code_interpreter", code="x = 1")
    engine.says("Lost.", hold=held)
    engine.says("Done.")
    with Proxy(server.url) as proxy, ThreadPoolExecutor() as threads:
        threads.submit(lambda: wait_until(lambda: len(engine.requests) == 2) and proxy.cut())
        with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none") as client:
            first = client.responses.create(input="Count.", tools=tools)
    held.set()
    assert (first.output[0].status, first.output_text) == ("completed", "Done.")
    for replica in (server, serve(database=server.settings.database)):
        second = run(replica.client, "x", after=first)
        assert (logs(second), notice(second)) == (["1\n"], "")


def test_code_has_no_network_and_nothing_of_the_hosts(tight, run, tmp_path, monkeypatch):
    monkeypatch.setenv("SET_BY_THE_TEST", "host's own")
    (tmp_path / "note").write_text("host's own")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        codes = [
            "import os; print(os.getenv('SET_BY_THE_TEST'))",
            f"open({str(tmp_path / 'note')!r}).read()",
            f"import socket; socket.create_connection({listener.getsockname()})",
        ]
        variable, file, connection = logs(run(tight.client, *codes))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert variable == "None\n" and "FileNotFoundError" in file
    assert ("ModuleNotFoundError" if tight.is_monty else "ConnectionRefusedError") in connection


def test_time_memory_output_disk_and_processes_are_bounded(tight, run):
    codes = {
        "x = 1": "",
        "print('began')\nwhile True: pass": "began\n",
        "'a' * 300_000_000": "MemoryError",
        "for n in range(5000): print('line', n)": "[Cut: the result has 48890 bytes",
        "open('/tmp/big', 'w').write('a' * 2_000_000)": "No space left",
        "import subprocess, sys; subprocess.run([sys.executable, '-V'])": (
            "ModuleNotFoundError" if tight.is_monty else "PermissionError"
        ),
        "x + 1": "2",
    }
    results = logs(run(tight.client, *codes))
    for result, expected in zip(results, codes.values(), strict=True):
        assert expected in result and len(result) < 20_000
    assert ("TimeoutError" if tight.is_monty else "more than 0.5 seconds") in results[1]


def test_code_that_will_not_stop_is_ended_and_its_files_are_as_before(tight, run):
    waits = "import time\nwhile True:\n  try: time.sleep(9)\n  except BaseException: pass"
    response = run(tight.client, "open('a', 'w').write('1')", waits, "open('a').read()")
    assert "ran for more than 0.5 seconds" in logs(response)[1] and logs(response)[2] == "'1'\n"
    assert "defined or wrote is gone" in response.output[1].to_dict()["notice"]


def test_threads_work_and_are_paused_between_calls(tight, run):
    if tight.is_monty:
        pytest.skip("Monty has no threads.")
    before = sandbox_processes()
    code = "from threading import *\nthread = Thread(target=Event().wait)\nthread.start()"
    first = run(tight.client, code)
    started = set(sandbox_processes()) - set(before)
    assert any(each.name() != "bwrap" and each.status() == "stopped" for each in started)
    assert logs(run(tight.client, "thread.is_alive()", after=first)) == ["True\n"]


def test_a_tenant_waits_for_its_share_of_sandboxes_while_others_go_on(serve, engine, run):
    code = {"max_sandboxes_per_tenant": 1}
    server = serve(code_interpreter=code, tool_timeout_seconds=0.2, api_key="a-key-for-the-tests")
    acme, other = (strict(server, make_key(server, tenant)) for tenant in ("acme", "other"))
    before = sandbox_processes()
    first = run(acme, "x = 1")
    engine.calls("code_interpreter", code="while True: pass")
    tools = [{"type": "code_interpreter", "container": AUTO}]
    looping = acme.responses.create(input="Go.", tools=tools, background=True)
    busy = busy_process(None, before)
    assert "max_sandboxes_per_tenant" in logs(run(acme, "x", after=first))[0]
    assert logs(run(other, "1")) == ["1\n"]
    assert acme.responses.cancel(looping.id).status == "cancelled"
    wait_until(lambda: has_ended(busy))
    assert logs(run(acme, "x", after=first)) == ["1\n"]


@pytest.mark.parametrize("sandbox", ["monty", pytest.param("bubblewrap", marks=pytest.mark.opt_in)])
def test_the_servers_death_ends_the_code(sandbox, engine, sqlite_database, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(f'[code_interpreter]\nsandbox = "{sandbox}"\n')
    settings = {"config": config, "engine": engine.url, "database": sqlite_database}
    with ServerProcess(tmp_path / "out", **settings) as server, ThreadPoolExecutor() as threads:
        engine.calls("code_interpreter", code="while True: pass")
        tools = [{"type": "code_interpreter", "container": AUTO}]
        threads.submit(server.ready().client.responses.create, input="Go.", tools=tools)
        busy = busy_process(server.process.pid)
        server.process.kill()
        wait_until(lambda: has_ended(busy))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory_limit", "4g"),
        ("network_policy", {"type": "allowlist", "allowed_domains": ["a.example"]}),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(server, name, value):
    tools = [{"type": "code_interpreter", "container": AUTO | {name: value}}]
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.responses.create(input="Go.", tools=tools)
    assert refusal.value.param == f"tools[0].container.{name}"
    with pytest.raises(openai.BadRequestError, match=name):
        server.client.containers.create(name="n", **{name: value})


def test_a_memory_limit_below_the_servers_is_obeyed(serve, run):
    client = serve(code_interpreter={"memory_mb": 4096}).client
    container = AUTO | {"memory_limit": "1g", "network_policy": {"type": "disabled"}}
    assert f"> {2**30} bytes" in logs(run(client, "'a' * 2**31", container=container))[0]


@pytest.mark.anyio
async def test_a_missing_sandbox_is_named_and_no_other_takes_its_place(serve, monkeypatch):
    assert (await code_facts(Settings()))[0]
    monkeypatch.setenv("PATH", "")
    server = serve(code_interpreter={"sandbox": "bubblewrap"})
    tools = [{"type": "code_interpreter", "container": AUTO}]
    with pytest.raises(openai.BadRequestError, match="bubblewrap"):
        server.client.responses.create(input="Go.", tools=tools)
    works, facts = await code_facts(server.settings)
    assert not works and "bubblewrap" in facts[0]


def test_an_mcp_server_runs_the_code_and_its_state_follows_the_session(serve, run):
    server = serve(
        mcp_servers={"cells": {"command": sys.executable, "args": [str(MCP_SERVER)]}},
        code_interpreter={"server": "cells", "tool": "run_cell"},
    )
    first = run(server.client, "a", "b")
    second = run(server.client, "c", after=first)
    assert logs(first) + logs(second) == ["a", "a;b", "a;b;c"]
    assert second.output[0].container_id == first.output[0].container_id
    assert logs(run(server.client, "d")) == ["d"]
    assert "as 'cell'" in server.call(code_facts(server.settings))[1][0]
    with pytest.raises(openai.BadRequestError, match="file_ids"):
        run(server.client, "e", container=AUTO | {"file_ids": ["file-1"]})
    with pytest.raises(ValidationError, match="memory_mb does not apply"):
        Settings(code_interpreter={"server": "cells", "tool": "run_cell", "memory_mb": 99})


@pytest.mark.opt_in
@pytest.mark.timeout(600)
def test_pandas_and_plots_work_on_bubblewrap(serve, run, tmp_path):
    need_bubblewrap()
    python = tmp_path / "data" / "bin" / "python"
    subprocess.run(["uv", "venv", "-q", tmp_path / "data"], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "-p", python, "pandas", "matplotlib"], check=True)
    client = serve(code_interpreter={"sandbox": "bubblewrap", "python": python}).client
    upload = client.files.create(file=("n.csv", b"n\n1\n2\n4\n"), purpose="user_data")
    response = run(
        client,
        "import pandas as pd\ntable = pd.read_csv('n.csv')\nint(table.n.sum())",
        "import matplotlib.pyplot as plt\ntable.plot()\nplt.show()",
        "table.plot.bar()\nplt.savefig('bars.png')",
        container=AUTO | {"file_ids": [upload.id]},
    )
    total, shown, saved = logs(response)
    assert total == "7\n"
    assert shown.startswith("[Saved /mnt/data/plot-1.png") and saved.count("[Saved") == 1
    for item in response.output[1:3]:
        assert [each.type for each in item.outputs] == ["logs", "image"]
