"""The manual's three paths, followed line by line with a scripted model."""

import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from orchestrator import cli
from tests.support.programs import ROOT
from tests.support.server import SECRET


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch, sqlite_database):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORCHESTRATOR_DATABASE", sqlite_database)
    monkeypatch.setenv("ORCHESTRATOR_SECRET", SECRET)
    monkeypatch.setenv("ORCHESTRATOR_MODE", "chat")


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.fixture
def shell(monkeypatch):
    """Run a block and return what each line printed. Our own commands run in this process."""

    def run_line(line):
        if assignment := re.fullmatch(r"(\w+)=\$\((.*)\)", line):
            monkeypatch.setenv(assignment[1], run_line(assignment[2]).strip())
            return ""
        if not line.startswith("orchestrator "):
            return subprocess.check_output(line, shell=True, text=True)
        command, _, file = os.path.expandvars(line).partition(" > ")
        done = CliRunner().invoke(cli.app, shlex.split(command)[1:])
        assert done.exit_code == (1 if "forged" in line else 0), done.output
        if file:
            Path(file).write_bytes(done.stdout_bytes)
        return done.stdout

    return lambda block: [run_line(line) for line in block.replace("\\\n", "").splitlines()]


def test_serving_a_team(engine, serve, shell):
    (config,) = blocks("serve-a-team.md", "toml")
    Path("orchestrator.toml").write_text(config.replace('"local"', f'"{engine.url}"'))
    _install, _database, start, *use = blocks("serve-a-team.md", "sh")
    assert "Ready." in shell(start.removesuffix("orchestrator serve &\n"))[-1]
    server = serve(quotas=tomllib.loads(config)["quotas"])
    engine.says("Oslo.")
    asked, adas, bobs, usage = shell("".join(use).replace("localhost:8080", server.url))
    assert "Oslo." in asked and "Oslo." in adas and '"data":[]' in bobs
    assert re.search(r"^ada +1 ", usage, re.M)


def test_building_an_agent(engine, shell, monkeypatch, capsys):
    (program,) = blocks("build-an-agent.md", "python")
    engine.calls("refund", order=17, euros=40)
    engine.says("Refunded.")
    answers = iter(["y"])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    for _ in range(2):
        names = {}
        exec(program.replace('"local"', f'"{engine.url}"'), names)
        names["agent"].close()
    assert capsys.readouterr().out == "Paying 40 euros for order 17.\nRefunded.\nRefunded.\n"
    assert names["result"].id in shell(blocks("build-an-agent.md", "sh")[-1])[0]


def test_auditing_a_session(engine, shell, monkeypatch):
    _install, find, _copy, *read, _serve = blocks("audit-a-session.md", "sh")
    engine.calls("roll_die", sides=100)
    engine.says("A fine roll.")
    shell(f"orchestrator demo --engine {engine.url}")
    monkeypatch.setenv("ID", re.search(r"resp_\w+", shell(find)[0])[0])
    shown, prompt, replayed, _, _, honest, _, forged = shell("".join(read))
    assert "The die shows" in shown and "Roll a die" in prompt and "A fine roll." in replayed
    assert honest.startswith("Intact") and "NOT INTACT" in forged
