"""A stand-in for SearXNG on loopback, which also serves the pages that a test gives it.

with Searxng() as searxng:
    server = serve(web_search={"searxng": searxng.url})
    searxng.finds(page("https://bees.example/dance", "Dances", "Bees dance."))
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl


def page(url, title="A page", content="Some text.", published=None):
    return {"url": url, "title": title, "content": content, "publishedDate": published}


class Searxng:
    def __init__(self, port=0, tls=None):
        self._server = _Server(("127.0.0.1", port), _Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.searxng = self
        self.port = self._server.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.reset()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def reset(self):
        self.results = []  # or a function of the query
        self.unresponsive = []  # such as [["brave", "too many requests"]]
        self.status = 200  # 403 is how it says that JSON is switched off
        self.site = {}  # by path: a status, headers and a body
        self.searches = []  # the form of each, with its `authorization`
        self.visits = []  # the host and path of each GET

    def finds(self, *results):
        self.results = list(results)

    def serves(self, path, body, status=200, **headers):
        headers = {"content-type": "text/html; charset=utf-8"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        self.site[path] = status, headers, body if isinstance(body, bytes) else body.encode()

    def as_public_site(self, monkeypatch):
        """Lead every page's host here, as if this address were public. Returns a URL's start."""

        async def resolve(_):
            return ["127.0.0.1"]

        monkeypatch.setattr("orchestrator.safety.public_http._public_addresses", resolve)
        return f"http://bees.example:{self.port}"

    @property
    def queries(self):
        return [search["q"] for search in self.searches]

    def answer(self, query):
        results = self.results(query) if callable(self.results) else self.results
        return {
            "query": query,
            "results": [{"engine": "test", "score": 1.0} | each for each in results],
            **{part: [] for part in ("answers", "corrections", "infoboxes", "suggestions")},
            "unresponsive_engines": self.unresponsive,
        }


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # a batch's calls come at once


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self._search(self.path, self.rfile.read(int(self.headers["content-length"])).decode())

    def _search(self, path, fields):
        searxng = self.server.searxng
        form = dict(parse_qsl(fields))
        searxng.searches.append(form | {"authorization": self.headers["authorization"]})
        status = searxng.status if path == "/search" else 404
        if status != 200 or form.get("format") != "json":
            return self._reply(status, {"content-type": "text/html"}, b"<!doctype html>")
        answer = json.dumps(searxng.answer(form["q"])).encode()
        self._reply(200, {"content-type": "application/json"}, answer)

    def do_GET(self):
        searxng = self.server.searxng
        if self.path.startswith("/search?"):
            return self._search(*self.path.split("?", 1))
        searxng.visits.append(self.headers["host"].partition(":")[0] + self.path)
        self._reply(*searxng.site.get(self.path, (404, {}, b"")))

    def _reply(self, status, headers, body):
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
