"""Whether a process should be sent new work."""

from __future__ import annotations

from dataclasses import dataclass

from orchestrator.concurrency.tasks import Tasks
from orchestrator.log.writer import Writer
from orchestrator.models.catalog import Catalog
from orchestrator.runtime.recovery import Recovery
from orchestrator.runtime.worker import Worker


@dataclass(slots=True, frozen=True)
class Readiness:
    worker: Worker
    writer: Writer
    recovery: Recovery
    catalog: Catalog
    tasks: Tasks

    def obstacle(self) -> str | None:
        if self.worker.draining:
            return "shutting down"
        if not self.recovery.reachable or self.writer.is_stalled:
            return "the database is not available"
        if self.tasks.broken_chore:
            return f"the chore {self.tasks.broken_chore!r} keeps failing"
        return None if self.catalog.ready else "no engine is available"
