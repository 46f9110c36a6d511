"""An OpenID Connect issuer on loopback: discovery, a key set, and tokens for whoever asks."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

AUDIENCE = "orchestrator"
_MAKERS = {
    "RS": lambda: rsa.generate_private_key(65537, 2048),
    "PS": lambda: rsa.generate_private_key(65537, 2048),
    "ES": lambda: ec.generate_private_key(ec.SECP256R1()),
    "Ed": ed25519.Ed25519PrivateKey.generate,
}


class Signer:
    def __init__(self, kid, algorithm="ES256", private=None):
        self.kid = kid
        self.algorithm = algorithm
        self.private = private or _MAKERS[algorithm[:2]]()
        self.jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(self.private.public_key(), True)
        self.jwk |= {"kid": kid} if kid else {}


class LoopbackIssuer:
    def __init__(self, tls=None):
        self.signers = [Signer("first")]
        self.more_keys = []
        self.discovery = {}  # fields in place of its own
        self.down = False
        self.fetches = 0  # tries to read its discovery document
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, document = issuer._answer(self.path)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(document).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}/realms/firm"
        self.settings = {"issuer": self.url, "audience": AUDIENCE, "tenant_claim": "team"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def token(self, user="ada", signer=None, **claims):
        """A claim that is None is left out."""
        signer = signer or self.signers[-1]
        usual = {"iss": self.url, "aud": AUDIENCE, "sub": user, "team": "acme"}
        claims = usual | {"exp": int(time.time()) + 3600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        header = {"kid": signer.kid} if signer.kid else {}
        return jwt.encode(
            claims, jwt.Key.load(signer.private, signer.algorithm), signer.algorithm, header
        )

    def _answer(self, path):
        is_discovery = path == "/realms/firm/.well-known/openid-configuration"
        self.fetches += is_discovery
        if self.down:
            return 503, {}
        if is_discovery:
            return 200, {"issuer": self.url, "jwks_uri": f"{self.url}/certs"} | self.discovery
        if path == "/realms/firm/certs":
            return 200, {"keys": [*self.more_keys, *(each.jwk for each in self.signers)]}
        return 404, {}
