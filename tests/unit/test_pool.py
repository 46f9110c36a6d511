"""The pool of database connections."""

import math
from functools import partial

import anyio
import pytest

from orchestrator.concurrency.waiting import together
from orchestrator.log import pool as pools
from orchestrator.log.pool import Pool, patiently


class Link:
    is_usable = True
    postgres = None

    async def close(self):
        self.is_usable = False


@pytest.fixture
def opened():
    return []


@pytest.fixture
def pool(opened):
    async def connect():
        opened.append(Link())
        return opened[-1]

    return Pool(connect, 7)


@pytest.fixture
def endless_patience(monkeypatch):
    monkeypatch.setattr(pools, "PATIENT_SECONDS", math.inf)


async def query(pool, tenant=None, *, failed=False):
    link = await pool.take(tenant)
    await anyio.sleep(0)
    await pool.give_back(link, tenant, failed=failed)


@pytest.mark.parametrize("tenant", [None, "acme"])
async def test_a_pool_that_many_wait_for_keeps_its_connections(pool, opened, tenant):
    await together([partial(query, pool, tenant)] * 100)
    assert 1 < len(opened) <= 7
    assert all(link.is_usable for link in opened)


async def test_patient_work_takes_turns_at_one_connection(pool, opened, endless_patience):
    await together([partial(patiently, partial(query, pool))] * 20)
    assert len(opened) == 1


async def test_patience_ends_with_the_work(pool, opened, endless_patience):
    await patiently(partial(query, pool))
    await together([partial(query, pool)] * 2)
    assert len(opened) == 2


async def test_patient_work_does_not_wait_for_a_connection_that_has_failed(
    pool, opened, endless_patience
):
    with anyio.fail_after(30):
        await together([partial(patiently, partial(query, pool, failed=True))] * 3)
    assert len(opened) == 3


async def test_patient_work_opens_another_if_a_connection_stays_busy(pool, monkeypatch):
    monkeypatch.setattr(pools, "PATIENT_SECONDS", 0.01)
    busy = await pool.take(None)
    with anyio.fail_after(30):
        assert await patiently(partial(pool.take, None)) is not busy
