"""The database's address is whatever psql takes, and no option in it is passed over."""

import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
import trustme
from sqlalchemy import text

from orchestrator.core.problems import Problem
from orchestrator.log.database import Database
from tests.support.postgres import Cluster, free_port, or_skip, sql

PASSWORD = "p@ss/w:rd +?%"


@pytest.fixture(scope="module")
def cluster():
    """With a socket, TLS, and a role that needs its password."""
    authority = trustme.CA()
    with or_skip(Cluster) as cluster:
        folder = Path(cluster.folder)
        cluster.stop("fast")
        authority.cert_pem.write_to_path(folder / "root.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            folder / "server.pem"
        )
        (folder / "server.pem").chmod(0o600)
        if cluster.user:
            subprocess.run(["chown", cluster.user, folder / "server.pem"], check=True)
        rules = ["all ada 127.0.0.1/32 scram-sha-256", "all test 127.0.0.1/32 trust"]
        hba = "".join(f"host {rule}\n" for rule in rules) + "local all all scram-sha-256\n"
        (folder / "pg_hba.conf").write_text(hba)
        cluster.start(f"-k {folder} -l -c ssl_cert_file=server.pem -c ssl_key_file=server.pem")
        sql(cluster.url, f"CREATE ROLE ada LOGIN PASSWORD '{PASSWORD}'")
        yield cluster


@pytest.fixture
def fill(cluster):
    values = {"port": cluster.port, "closed": free_port(), "folder": cluster.folder}
    values |= {"login": f"ada:{quote(PASSWORD, safe='')}", "socket": quote(cluster.folder, safe="")}
    values["url"] = "postgresql://{login}@127.0.0.1:{port}/postgres".format(**values)
    return lambda address: address.format(password=PASSWORD, **values)


async def ask(address, expression="current_user"):
    database = Database(address)
    try:
        assert "p@ss" not in database.name and "p%40ss" not in database.name
        return (await database.run(text(f"SELECT {expression}")))[0][0]
    finally:
        await database.close()


@pytest.mark.parametrize(
    "address",
    [
        "{url}?channel_binding=prefer&connect_timeout=3&keepalives=1&gssencmode=disable",
        "{url}?sslmode=require&channel_binding=require&sslrootcert={folder}/root.pem",
        "postgres://{login}@127.0.0.1:{closed},127.0.0.1:{port}/postgres"
        "?target_session_attrs=read-write",
        "postgresql://{login}@{socket}:{port}/postgres",
        "postgresql://{login}@/postgres?host={folder}&port={port}",
        "hostaddr=127.0.0.1 port={port} user=ada password='{password}' dbname = postgres",
    ],
)
async def test_what_psql_takes_connects(fill, address):
    assert await ask(fill(address)) == "ada"


async def test_options_reach_the_session_and_the_socket(fill):
    options = "options=-c%20work_mem%3D7MB&application_name=a+b&keepalives_count=3"
    database = Database(fill("{url}?" + options))
    settings = "SELECT current_setting('work_mem'), current_setting('application_name')"
    assert await database.run(text(settings)) == [("7MB", "a+b")]
    async with database.link() as link:
        assert link.postgres.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 3
    await database.close()


async def test_variables_and_a_service_file_fill_in_the_rest(fill, monkeypatch, tmp_path):
    services = "[log]\nhost=127.0.0.1\nport={port}\nuser=ada\n[strict]\nrequire_auth=md5\n"
    (tmp_path / "services").write_text(fill(services))
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    monkeypatch.setenv("PGDATABASE", "template1")
    assert await ask("service=log", "current_user || current_database()") == "adatemplate1"
    with pytest.raises(Problem, match="require_auth"):
        Database("service=strict")
    with pytest.raises(Problem, match="no service file defines the service other"):
        Database("service=other")


async def test_a_silent_host_costs_one_timeout(fill):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = f"127.0.0.1:{silent.getsockname()[1]},127.0.0.1:{{port}}"
        database = Database(fill(f"postgresql://{{login}}@{hosts}/postgres?connect_timeout=1"))
        for each in (database, database.reserve()):
            assert await each.run(text("SELECT 1")) == [(1,)]
        await database.close()
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("channel_binding=require", "channel_binding"),  # nobody vouches for its certificate
        ("sslmode=verify-full&sslrootcert=system", "certificate"),
        ("channel_binding=require&host={folder}", "channel_binding"),
        ("gssencmode=require", "gssencmode"),
        ("require_auth=scram-sha-256", "require_auth"),
        ("sslmod=require", "sslmod"),
        ("target_session_attrs=standby", "target_session_attrs"),
        ("connect_timeout=soon", "connect_timeout"),
    ],
)
async def test_what_cannot_be_obeyed_is_refused_by_name(fill, query, named):
    with pytest.raises(Problem, match=named):
        await ask(fill("{url}?" + query))


def test_a_security_variable_is_not_passed_over_for_a_plain_url(monkeypatch):
    monkeypatch.setenv("PGGSSENCMODE", "require")
    with pytest.raises(Problem, match="gssencmode"):
        Database("postgresql://ada@127.0.0.1/log")


@pytest.mark.parametrize(
    "address", ["postgresql://ada:hunter2%zz@127.0.0.1/log", "password=my hunter2 host=127.0.0.1"]
)
def test_an_error_does_not_quote_the_password(address):
    with pytest.raises(Problem, match="not an address that psql takes") as caught:
        Database(address)
    assert "hunter2" not in caught.value.message


def test_the_parser_does_not_stay_in_memory():
    program = """import sys
from orchestrator.log.database import Database
print(Database("user=ada host=127.0.0.1 dbname=log").name, "psycopg" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "postgresql://ada@127.0.0.1/log False\n"
