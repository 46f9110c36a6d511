"""The pool of database connections."""

from functools import partial

import anyio
import pytest

from orchestrator.concurrency.waiting import together
from orchestrator.log.pool import Pool


class Link:
    is_usable = True
    postgres = None

    async def close(self):
        self.is_usable = False


@pytest.mark.parametrize("tenant", [None, "acme"])
async def test_a_pool_that_many_wait_for_keeps_its_connections(tenant):
    opened = []

    async def connect():
        opened.append(Link())
        return opened[-1]

    async def query(pool):
        link = await pool.take(tenant)
        await anyio.sleep(0)
        await pool.give_back(link, tenant)

    pool = Pool(connect, 7)
    await together([partial(query, pool)] * 100)
    assert 1 < len(opened) <= 7
    assert all(link.is_usable for link in opened)
