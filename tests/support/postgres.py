"""A real Postgres for the tests: a given one, a container, or a throwaway cluster."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg


class NoPostgres(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -N 300"
        self._run("pg_ctl", "start", "-w", "-l", f"{self.folder}/log", "-o", options)

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def _run(self, program, *arguments):
        command = [self.bin / program, "-D", self.folder, *arguments]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, cwd=self.folder, user=self.user
        )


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


def sql(url, statement, *arguments):
    """Run one statement, from sync or async tests alike."""

    async def run():
        connection = await asyncpg.connect(url)
        try:
            return await connection.fetch(statement, *arguments)
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, run()).result()


@contextmanager
def fresh_database(server_url):
    name = f"test_{uuid.uuid4().hex}"
    sql(server_url, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        sql(server_url, f"DROP DATABASE {name} WITH (FORCE)")
