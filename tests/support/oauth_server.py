"""An MCP server that wants OAuth tokens, with their issuer."""

import html
import json
import re
import threading
from base64 import b64decode, urlsafe_b64encode
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from secrets import token_hex
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2

CLIENT_SECRET = "the-clients-own-secret"
_TAKES = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"name": name, "inputSchema": _TAKES} for name in ("pay", "wipe")]


def browser():
    return httpx2.Client(follow_redirects=True, verify=False, timeout=60)


def agreement_in(page):
    return page.url.join(html.unescape(re.search(r'href="([^"]+)"', page.text)[1]))


def sign_in(url):
    """As a user does. Returns the last page."""
    with browser() as own:
        page = own.get(url)
        return own.get(agreement_in(page)) if "/mcp/sign-in/" in str(page.url) else page


def to_an_application(server):
    """Settings by which the browser comes back to a page that is not ours."""
    return {"issuer": server.origin, "redirect_uri": f"{server.origin}/back"}


def _has_secret(form, headers):
    login = b64decode(headers.get("authorization", "").removeprefix("Basic ")).decode()
    return CLIENT_SECRET in (form.get("client_secret"), login.partition(":")[2])


class OAuthServer:
    """A refresh token works once. `pay` tells its caller's token, and `wipe` needs `admin`."""

    def __init__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/mcp"
        self.secrets = [CLIENT_SECRET]  # all that it ever gave out
        self.access = {}  # each valid token's scopes
        self.refresh = {}
        self._codes = {}
        self.reset()

    def reset(self):
        self.ran = []
        self.grants = []
        self.lists_for_anybody = False
        self.refuses_calls = False
        self.expires_between_rounds = False
        self.expires_during_a_task = False
        self.tasks_end = True
        self.cancelled = []  # the token with which each task was cancelled
        self.before_refusing = lambda: None

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, method, path, query, headers, body):
        if path == "/mcp":
            return self._mcp(headers, json.loads(body)) if method == "POST" else (405, {}, {})
        form = dict(parse_qsl(body))
        if path.startswith("/.well-known/oauth-protected-resource"):
            return 200, {}, {"resource": self.url, "authorization_servers": [self.origin]}
        if path == "/.well-known/oauth-authorization-server":
            return 200, {}, self._metadata()
        if path == "/register":
            return 201, {}, json.loads(body) | {"client_id": "registered"}
        if path == "/authorize":
            code = self._secret()
            self._codes[code] = query
            back = urlencode({"code": code, "state": query["state"]})
            return 302, {"location": f"{query['redirect_uri']}?{back}"}, {}
        if path == "/token":
            return self._token(form, headers)
        if path == "/revoke":
            if form.get("client_id") != "registered" and not _has_secret(form, headers):
                return 401, {}, {"error": "invalid_client"}
            self.access.pop(form["token"], None)
            self.refresh.pop(form["token"], None)
            return 200, {}, {}
        return 404, {}, {}

    def _metadata(self):
        paths = {"authorization": "authorize", "registration": "register", "revocation": "revoke"}
        return {f"{name}_endpoint": f"{self.origin}/{path}" for name, path in paths.items()} | {
            "issuer": self.origin,
            "token_endpoint": f"{self.origin}/token",
            "code_challenge_methods_supported": ["S256"],
        }

    def _secret(self):
        secret = token_hex(16)
        self.secrets.append(secret)
        return secret

    def _token(self, form, headers):
        grant = form["grant_type"]
        self.grants.append(grant)
        scope = None
        if grant == "refresh_token":
            scope = self.refresh.pop(form["refresh_token"], None)
        elif grant == "client_credentials":
            if _has_secret(form, headers):
                scope = form.get("scope", "")
        elif asked := self._codes.pop(form["code"], None):
            proof = urlsafe_b64encode(sha256(form["code_verifier"].encode()).digest())
            if proof.decode().rstrip("=") == asked["code_challenge"]:
                scope = asked.get("scope", "")
        if scope is None:
            return 400, {}, {"error": "invalid_grant"}
        tokens = {"access_token": self._secret(), "refresh_token": self._secret()}
        self.access[tokens["access_token"]] = self.refresh[tokens["refresh_token"]] = scope
        return 200, {}, tokens | {"token_type": "Bearer", "expires_in": 3600, "scope": scope}

    def _mcp(self, headers, message):
        token = headers.get("authorization", "").removeprefix("Bearer ")
        method = message["method"]
        is_call = method == "tools/call"
        is_valid = token in self.access and not (is_call and self.refuses_calls)
        if not is_valid and (is_call or not self.lists_for_anybody):
            self.before_refusing()
            return 401, {"www-authenticate": 'Bearer scope="basic"'}, {}
        if "id" not in message:
            return 202, {}, {}
        reply = {"result": {"tools": TOOLS}}
        if method == "initialize":
            about = {"serverInfo": {"name": "bank", "version": "1"}, "capabilities": {"tools": {}}}
            reply = {"result": about | {"protocolVersion": "2025-11-25"}}
        elif is_call:
            name = message["params"]["name"]
            if name == "wipe" and "admin" not in self.access[token]:
                wanted = 'Bearer error="insufficient_scope", scope="basic admin"'
                return 403, {"www-authenticate": wanted}, {}
            self.ran.append((name, token))
            reply = {"result": {"content": [{"type": "text", "text": f"Done with {token}."}]}}
            if self.expires_between_rounds:
                self.access.clear()
                reply = {"result": {"resultType": "input_required", "requestState": "half done"}}
            if self.expires_during_a_task:
                self.access.clear()
                reply = {"result": {"resultType": "task", "taskId": "slow", "status": "working"}}
        elif method == "tasks/get":
            status = "completed" if self.tasks_end else "working"
            reply = {"result": {"taskId": "slow", "status": status}}
        elif method == "tasks/cancel":
            self.cancelled.append(token)
            reply = {"result": {"taskId": "slow", "status": "cancelled"}}
        elif method == "tasks/result":
            reply = {"result": {"content": [{"type": "text", "text": f"Done with {token}."}]}}
        elif method != "tools/list":
            reply = {"error": {"code": -32601, "message": "Unknown method."}}
        return 200, {}, {"jsonrpc": "2.0", "id": message["id"]} | reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        status, headers, value = self.server.owner.answer(
            self.command, url.path, dict(parse_qsl(url.query)), self.headers, body
        )
        data = json.dumps(value).encode()
        self.send_response(status)
        fixed = {"content-type": "application/json", "content-length": len(data)}
        for name, text in (headers | fixed).items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = _serve

    def log_message(self, *_):
        pass
