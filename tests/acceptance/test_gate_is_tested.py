"""Takes each rule out of a copy of the gate, and expects the gate's tests to notice."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RULES = [
    ("gate", 'state.stop or generation.finish == "cancelled"', "False"),
    ("gate", 'generation.finish == "length"', "False"),
    ("gate", 'generation.finish != "stop"', "False"),
    ("gate", "not call.complete or ", ""),
    ("gate", "fault := next(", "fault := False and next("),
    ("gate", "and tool.strict", "and False"),
    ("gate", "repairs < state.requested.rules.repair_attempts", "False"),
    ("gate", 'choice.mode == "required"', "False"),
    ("gate", "schema is None or generation.calls", "True"),
    ("gate", 'tool.kind == "server" if tool else only_servers', "True"),
    ("gate", "isinstance(value, str) and isinstance(inner", "False and isinstance(inner"),
    ("gate", 'value in (None, [], "")', "False"),
    ("gate", "not tool.takes_arguments", "False"),
    ("gate", "elif tool is None:", "elif False:"),
    ("gate", "name not in allowed", "False"),
    ("gate", "not state.request.parallel_tool_calls", "False"),
    ("gate", "left <= 0", "False"),
    ("gate", "if not isinstance(value, dict):", "if False:"),
    ("gate", "how = violation(tool.parameters, value)", "how = None"),
    ("gate", "if tool.needs_approval", "if False"),
    ("state", "if reached and", "if False and"),
    ("decide", "rounds >= state.requested.rules.max_iterations", "False"),
    ("decide", "first=rounds == 0", "first=True"),
    ("decide", 'if "refuse" in actions', "if False"),
]


@pytest.mark.opt_in
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("module", "rule", "without"), RULES)
def test_a_gate_without_this_rule_fails_a_test(tmp_path, module, rule, without):
    for part in ("orchestrator", "tests"):
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("cases"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = tmp_path / "orchestrator" / "core" / f"{module}.py"
    assert source.read_text().count(rule) == 1
    source.write_text(source.read_text().replace(rule, without))
    tests = ["tests/acceptance/test_gate.py", "tests/acceptance/test_approvals.py"]
    command = [sys.executable, "-m", "pytest", "-qx", "-n0", "-k", "not chat-sqlite", *tests]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed" in run.stdout, run.stdout[-2000:]
