"""An engine whose streams a test writes and closes itself, byte by byte."""

import json
import re
import socket
import threading
from contextlib import suppress

CHUNKED = b"Transfer-Encoding: chunked\r\n"
CLOSING = b"Connection: close\r\n"
_MODELS = b'{"data": [{"id": "manual"}]}'


def event(text="", finish=None):
    choice = {"delta": {"content": text}, "finish_reason": finish}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


class OpenStream:
    def __init__(self, peer, chunked):
        self.peer = peer
        self._chunked = chunked
        # The test may see the head before its write has returned, and TLS takes one writer.
        self._writing = threading.Lock()

    def write(self, data):
        with self._writing:
            self.peer.sendall(data)

    def send(self, data):
        self.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def say(self, text):
        self.send(event(text))

    def finish(self, text=""):
        self.send(event(text, "stop") + b"data: [DONE]\n\n")
        if self._chunked:
            self.send(b"")

    def close(self):
        """Over TLS this sends no close_notify."""
        with self._writing:
            self.peer.close()


class ManualEngine:
    """Answers a generation with a head that has `headers`, and adds it to `streams`."""

    def __init__(self, headers=CHUNKED, tls=None, on_stream=lambda stream: None):
        self.streams = []
        self.statuses = {}  # by path, for routes that are to refuse
        self._headers = headers
        self._tls = tls
        self._on_stream = on_stream
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._closing = False

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing = True
        socket.create_connection(self._listener.getsockname()).close()
        self._thread.join()
        self._listener.close()
        for stream in self.streams:
            stream.close()

    def _accept(self):
        while True:
            peer, _ = self._listener.accept()
            if self._closing:
                return peer.close()
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.settimeout(20)
            with suppress(OSError):
                self._answer(self._tls.wrap_socket(peer, server_side=True) if self._tls else peer)

    def _answer(self, peer):
        path = _read_request(peer)
        usual = {"/v1/models": 200, "/health": 200, "/v1/chat/completions": 200}.get(path, 404)
        status = self.statuses.get(path, usual)
        if status == 200 and path == "/v1/chat/completions":
            stream = OpenStream(peer, CHUNKED in self._headers)
            self.streams.append(stream)
            stream.write(b"HTTP/1.1 200 OK\r\n%b\r\n" % self._headers)
            return self._on_stream(stream)
        body = _MODELS if status == 200 else b""
        with peer:
            head = b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n" % (status, CLOSING, len(body))
            peer.sendall(head + body)


def _read_request(peer):
    """Its path, or None if the client left."""
    with peer.makefile("rb") as reader:
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            line = reader.readline()
            if not line:
                return None
            head += line
        length = re.search(rb"Content-Length: (\d+)", head)
        reader.read(int(length[1]) if length else 0)
    return head.split()[1].decode()
