"""A short chaos run: real processes, and each kind of fault once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.postgres import binaries


def chaos(*arguments):
    command = [sys.executable, "-m", "benchmarks.chaos", "--lease=1", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


pytestmark = [
    pytest.mark.skipif(not binaries(), reason="Needs Postgres binaries (initdb), to restart it."),
    pytest.mark.timeout(400),
]


def test_no_guarantee_breaks_under_every_kind_of_fault():
    status, report = chaos("--responses=40", "--faults=13", "--clients=12")
    broken = {name: count for name, count in report["violations"].items() if count}
    assert (broken, report["a bystander's first failures"]) == ({}, [])
    assert (status, len(report["faults"])) == (0, 13)
    assert report["completed with a tool result"] >= 40
    assert report["records"]["takeovers after a crash"] > 0
    assert report["records"]["responses continued for an SDK's retry"] > 0
    assert report["clients"]["writes refused"] > 0 and report["clients"]["a bystander's tasks"] > 0


@pytest.mark.opt_in
def test_the_chaos_run_fails_without_the_fence():
    status, report = chaos("--responses=300", "--faults=34", "--no-fence")
    assert status == 1
    assert report["violations"]["dispatches missing from the log"] > 0
