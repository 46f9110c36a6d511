"""A real Postgres for the tests: a given one, a container, or a throwaway cluster."""

import asyncio
import base64
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import pytest


class NoPostgres(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def binaries():
    installed = sorted(glob("/usr/lib/postgresql/*/bin/initdb"))
    found = installed[-1] if installed else shutil.which("initdb")
    return Path(found).resolve().parent if found else None


class Cluster:
    """A cluster of our own, which a test may also stop and start."""

    def __init__(self):
        self.bin = binaries()
        if self.bin is None:
            raise NoPostgres("no Postgres binaries (initdb) were found")
        self.folder = tempfile.mkdtemp(prefix="orchestrator-pg-")
        self.port = free_port()
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        self.user = "postgres" if os.geteuid() == 0 else None  # Postgres does not run as root
        if self.user:
            shutil.chown(self.folder, self.user)

    def __enter__(self):
        self._run("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        if Path(self.folder, "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def start(self, flags=""):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -N 300 {flags}"
        self._run("pg_ctl", "start", "-w", "-l", f"{self.folder}/log", "-o", options)

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def _run(self, program, *arguments):
        command = [self.bin / program, "-D", self.folder, *arguments]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, cwd=self.folder, user=self.user
        )


class Standby(Cluster):
    """A streaming replica of a cluster. If `synchronous`, the primary's commits wait for it."""

    def __init__(self, primary, *, synchronous=True):
        super().__init__()
        self.primary = primary
        self.synchronous = synchronous
        hosts = f"127.0.0.1:{primary.port},127.0.0.1:{self.port}"
        self.url_of_both = f"postgresql://test@{hosts}/postgres?target_session_attrs=read-write"

    def __enter__(self):
        self._run("pg_basebackup", "-d", self.primary.url, "-R", "-c", "fast", "--no-sync")
        self.start()
        if self.synchronous:
            sql(self.primary.url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
            sql(self.primary.url, "SELECT pg_reload_conf()")
        wanted = "sync" if self.synchronous else "async"
        following = "SELECT FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = $1"
        _wait_until(lambda: sql(self.primary.url, following, wanted))
        return self

    def promote(self):
        """A failover: the primary dies, and this takes its place."""
        self.primary.stop("immediate")
        self._run("pg_ctl", "promote", "-w")


class PgBouncer:
    """In transaction mode, before the database at `url`. Connect to `url`."""

    def __init__(self, url, **settings):
        self.program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if self.program is None:
            raise NoPostgres("pgbouncer was not found")
        target = urlsplit(url)
        self.port = free_port()
        self.url = f"postgresql://{target.username}@127.0.0.1:{self.port}{target.path}"
        login = f"user={target.username}"
        login += f" password={target.password}" if target.password else ""
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "default_pool_size": 4,
            "server_round_robin": 1,  # so that each transaction does get another session
        } | settings
        self._lines = [
            "[databases]",
            f"* = host={target.hostname} port={target.port or 5432} {login}",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in settings.items()),
        ]

    def __enter__(self):
        self._config = tempfile.NamedTemporaryFile("w", suffix=".ini")
        self._config.write("\n".join(self._lines) + "\n")
        self._config.flush()
        user = "nobody" if os.geteuid() == 0 else None  # it does not run as root
        if user:
            shutil.chown(self._config.name, user)
        self._process = subprocess.Popen([self.program, "-q", self._config.name], user=user)
        _wait_until(self._listens)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._config.close()

    def _listens(self):
        assert self._process.poll() is None, "pgbouncer did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def read_only_spell(url):
    """As in a failover: sessions are dropped, and those that begin now are read-only for good."""

    def alter(change):
        async def run():
            writable = {"default_transaction_read_only": "off"}
            connection = await asyncpg.connect(url, server_settings=writable)
            name = await connection.fetchval("SELECT quote_ident(current_database())")
            await connection.execute(f"ALTER DATABASE {name} {change}")
            await connection.close()

        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, run()).result()

    alter("SET default_transaction_read_only = on")
    try:
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        yield
    finally:
        alter("RESET default_transaction_read_only")


@contextmanager
def open_transaction(url, statement):
    """Hold whatever locks the statement takes. Yields a function that commits it."""
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()

        def run(coroutine):
            return thread.submit(runner.run, coroutine).result()

        connection = run(asyncpg.connect(url))
        try:
            run(connection.execute(f"BEGIN; {statement}"))
            yield lambda: run(connection.execute("COMMIT"))
        finally:
            run(connection.close())
            thread.submit(runner.close).result()


def noise(size):
    """Text that no database can compress away."""
    return base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()


def refuse(url, rows, action):
    """Have the database do `action` in place of taking the rows and texts that meet a condition."""
    of_texts = action.replace("NEW.content", "NEW.data")
    either = f"IF TG_TABLE_NAME = 'texts' THEN {of_texts}; ELSE {action}; END IF"
    body = f"BEGIN {either}; RETURN NEW; END"
    sql(url, f"CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $${body}$$")
    conditions = {"log_rows": rows, "hot_rows": rows}
    if "NEW.facts" not in rows:
        conditions["texts"] = rows.replace("NEW.content", "NEW.data")
    for table, met in conditions.items():
        trigger = f"BEFORE INSERT ON {table} FOR EACH ROW WHEN ({met}) EXECUTE FUNCTION refuse()"
        sql(url, f"CREATE TRIGGER refuse {trigger}")


def or_skip(make, *arguments, **options):
    """A `Cluster` or `PgBouncer`. Without its program the test is skipped, and in CI it fails."""
    try:
        return make(*arguments, **options)
    except NoPostgres as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Cannot run: {error}.")


def _docker_runs():
    if not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


@contextmanager
def postgres_server():
    if given := os.environ.get("ORCHESTRATOR_TEST_DATABASE"):
        yield given
    elif _docker_runs():
        from testcontainers.postgres import PostgresContainer

        with PostgresContainer("postgres:17", driver=None) as container:
            yield container.get_connection_url()
    else:
        with Cluster() as cluster:
            yield cluster.url


def sql(url, statement, *arguments, **options):
    """Run one statement, from sync or async tests alike."""

    async def run():
        connection = await asyncpg.connect(url, **options)
        try:
            return await connection.fetch(statement, *arguments)
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, run()).result()


@contextmanager
def fresh_database(server_url, copy_of=None):
    name = f"test_{uuid.uuid4().hex}"
    template = f" TEMPLATE {urlsplit(copy_of).path[1:]}" if copy_of else ""
    sql(server_url, f"CREATE DATABASE {name}{template}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        sql(server_url, f"DROP DATABASE {name} WITH (FORCE)")
