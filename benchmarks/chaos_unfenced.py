"""`orchestrator` with the fence broken, to show that the chaos run notices.

A worker that has been fenced puts its lease back and carries on, as if its refused rows had gone
in. Dropping only the lease check would show little: the log's primary key is a second barrier.
"""

from orchestrator.cli import main
from orchestrator.log.leases import Leases
from orchestrator.log.schema import leases
from orchestrator.log.writer import Writer

explain = Writer._explain


async def renew_regardless(self, worker):
    row = self._database.insert(leases).values(worker=worker, expires_at=self._expiry)
    await self._database.run(
        row.on_conflict_do_update(index_elements=["worker"], set_={"expires_at": self._expiry})
    )
    return True


async def ignore_refusal(self, journal, entry):
    if entry.claim:
        return await explain(self, journal, entry)
    journal.settle(entry)


if __name__ == "__main__":
    Leases.renew, Writer._explain = renew_regardless, ignore_refusal
    main()
