"""Running a user's program, or our command, as a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = ("-m", "orchestrator.cli")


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
