"""Running a user's program, or our command, as a process of its own."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = ("-m", "orchestrator.cli")


@contextmanager
def hearing_ctrl_c():
    """SIGINT works as at a terminal: in this process, and in any child that is started meanwhile.

    A shell starts a background job with SIGINT ignored, and children inherit that. They do not
    inherit a handler, so with one set they begin with the default.
    """
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class Programs:
    """They find the engine and a log of their own in the environment."""

    def __init__(self, engine, folder):
        self.folder = folder
        self.database = f"sqlite:///{folder}/log.db"
        self.environment = os.environ | {
            "ORCHESTRATOR_ENGINE": engine.url,
            "ORCHESTRATOR_MODE": "chat",
            "ORCHESTRATOR_DATABASE": self.database,
        }

    def run(self, *arguments, input="", code=0, **variables):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            input=input,
            capture_output=True,
            encoding="utf-8",
            cwd=self.folder,
            env=self.environment | variables,
            timeout=110,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done
