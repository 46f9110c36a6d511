"""The servers that cases run on, with the doubles around them."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from mcp.server.mcpserver import Context

from benchmarks.wide.case import prose
from benchmarks.wide.distance import Distance
from tests.support.issuer import AUDIENCE, LoopbackIssuer
from tests.support.mcp_asking import AskingServer
from tests.support.oauth_server import OAuthServer
from tests.support.pooling_engine import PoolingEngine
from tests.support.postgres import Cluster, free_port, fresh_database
from tests.support.searxng import Searxng

GATEWAYS = Path(__file__).parents[1] / "gateways"
ORCHESTRATOR = [sys.executable, "-m", "orchestrator.cli"]
CONFIG = """
database = "{database}"
secret = "a secret for benchmarks"
default_model = "bench"
public_url = "http://127.0.0.1:{port}"
max_iterations = 1000
{more}
[models.bench]
engine = "{bench}"
{mode}
[models.scripted]
engine = "{scripted}"
{mode}
[models.routed]
engine = ["{bench}", "{bench}/v1"]
engine_model = "bench"
aliases = ["gpt-*"]
fallback = ["bench"]
defaults = {{ temperature = 0.6 }}
{mode}
[web_search]
searxng = "{searxng}"
"""
# For the server alone, since `orchestrator run` would use them all.
MCP_SERVERS = """
[mcp_servers.shop]
url = "{shop}"
[mcp_servers.bank]
url = "{bank}"
oauth = true
"""
CONTROLS = """
guards = ["benchmarks.wide.served:policy"]
oidc = {{ issuer = "{issuer}", audience = "{audience}", tenant_claim = "team" }}
quotas = {{ tenant = {{ rpm = 1_000_000 }}, user = {{ tokens_per_day = 1_000_000_000 }} }}
"""


@contextmanager
def process(command, port):
    with (
        tempfile.TemporaryFile() as complaints,
        subprocess.Popen(command, stderr=complaints) as child,
    ):
        try:
            while True:
                if child.poll() is not None:
                    complaints.seek(0)
                    sys.exit(complaints.read().decode())
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield child
        finally:
            child.terminate()


async def crawl(steps: int, context: Context):
    """Report progress."""
    for step in range(steps):
        await context.report_progress(step, steps, prose(60))
    return "crawled"


class World:
    """The model `bench` is fast and does as its prompt asks. `scripted` says what is queued."""

    def __init__(self, stack, mode, is_distant):
        enter = stack.enter_context
        self.folder = Path(enter(tempfile.TemporaryDirectory()))
        self.mode = mode
        self.is_distant = is_distant
        self.cluster = enter(Cluster())
        self.postmaster = int(Path(self.cluster.folder, "postmaster.pid").read_text().split()[0])
        port = free_port()
        enter(process([sys.executable, GATEWAYS / "engine.py", f"--port={port}"], port))
        self.bench = f"http://127.0.0.1:{port}"
        self.engine = enter(PoolingEngine(context_length=10**7))
        self.shop = enter(AskingServer())
        self.shop.shop.add_tool(crawl, structured_output=False)
        self.bank = enter(OAuthServer())
        self.searxng = enter(Searxng())
        self.issuer = enter(LoopbackIssuer())
        self.doubles = threading.enumerate()[1:]

    @contextmanager
    def site(self, kind, http):
        """`kind` is plain, sqlite, controlled (OIDC, quotas and guards), agents or audited.

        The last is plain too, but has none of the other cases' text waiting to be indexed.
        """
        with fresh_database(self.cluster.url) as database:
            distance = None
            if kind == "sqlite":
                database = f"sqlite:///{self.folder}/log.db"
            elif self.is_distant:
                distance = Distance(database)
                self.doubles.append(distance.thread)
                database = distance.url
            port = free_port()
            config = self.folder / f"{kind}.toml"
            config.write_text(self._config(kind, database, port))
            served = self.folder / f"{kind}-served.toml"
            servers = MCP_SERVERS.format(shop=self.shop.url, bank=self.bank.url)
            served.write_text(config.read_text() + servers)
            command = [*ORCHESTRATOR, "serve", f"--port={port}", f"--config={served}"]
            if kind == "agents":
                command = [sys.executable, "-m", "benchmarks.wide.served", str(port), config]
            with process(command, port) as server:
                site = Site(self, http, port, server.pid, config, distance)
                if kind == "controlled":
                    site.headers = {"authorization": f"Bearer {self.issuer.token()}"}
                yield site

    def _config(self, kind, database, port):
        mode = f'mode = "{self.mode}"'
        if self.mode == "raw":
            mode += f'\nchat_template = "{GATEWAYS / "chatml.jinja"}"'
        controls = CONTROLS.format(issuer=self.issuer.url, audience=AUDIENCE)
        return CONFIG.format(
            database=database,
            port=port,
            more=controls if kind == "controlled" else "",
            mode=mode,
            bench=self.bench,
            scripted=self.engine.url,
            searxng=self.searxng.url,
        )


class Site:
    """A running server, and a client of it."""

    def __init__(self, world, http, port, pid, config, distance):
        self.world = world
        self.engine = world.engine
        self.http = http
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.pid = pid
        self.config = config
        self.distance = distance
        self.headers = {}
        self.exits = None  # closed after each case
        self.metering = 0  # CPU seconds that went to measuring
        self.shared = {}  # what several cases need, and is slow to make

    async def request(self, method, path, **options):
        options.setdefault("headers", self.headers)
        async with self.http.request(method, f"{self.url}/v1/{path}", **options) as reply:
            data = await reply.read()
        assert reply.status in (200, 201) and b"WRONG" not in data, data[:400]
        return data

    async def get(self, path):
        return await self.request("GET", path)

    async def post(self, path, **body):
        return await self.request("POST", path, json=body)

    async def respond(self, **body):
        response = json.loads(await self.post("responses", **body))
        assert response["status"] == "completed", str(response)[:400]
        errors = [item["error"] for item in response["output"] if item.get("error")]
        assert not errors, errors[0]
        return response

    async def command(self, *arguments):
        command = [*ORCHESTRATOR, *arguments, f"--config={self.config}"]
        done = await asyncio.to_thread(
            subprocess.run, command, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert done.returncode == 0, done.stdout[-400:] + done.stderr[-2000:]
        return done.stdout
