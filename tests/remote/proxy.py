"""A proxy on loopback that records requests and spoils the answers it is told to."""

import http.client
import socket
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FAULTS = ("500", "503", "429", "drop", "stall", "stall in body", "cut body", "short body")
UPLOAD_FAULTS = ("500", "drop", "cut upload", "lost answer")


@dataclass
class Request:
    method: str
    key: str  # empty for a listing
    is_ranged: bool
    authorization: str | None = None
    sent: int = 0

    @property
    def is_shard(self):
        return self.method == "GET" and self.key.endswith((".safetensors", ".mds", ".bin", ".zstd", ".npy"))

    @property
    def is_download(self):
        return self.is_shard and not self.is_ranged


class Quiet(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients hang up on spoilt answers."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Proxy(Quiet):
    """`fault(request)` gives None, one of `FAULTS` or `UPLOAD_FAULTS`, a status, "flip", "echo" or "slow down"."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.endpoint = upstream, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.fault = [], lambda request: None
        self.stalling, self.resume = threading.Event(), threading.Event()

    def downloads(self):
        return [request.key.rpartition("/")[2] for request in self.requests if request.is_download]

    def shard_bytes(self):
        return sum(request.sent for request in self.requests if request.is_shard)

    def shutdown(self):
        self.resume.set()
        super().shutdown()


class _Forward(Handler):
    def do_GET(self):
        key = unquote(urlsplit(self.path).path).lstrip("/").partition("/")[2]
        request = Request(self.command, key, "Range" in self.headers, self.headers["Authorization"])
        upload = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if fault == "echo":  # as S3 does when a signature is wrong
            body = f"<Error><Code>SignatureDoesNotMatch</Code><Request>{self.headers}</Request></Error>"
            return self.answer(403, {}, body.encode())
        if fault == "slow down":  # S3's rate limit
            return self.answer(503, {}, b"<Error><Code>SlowDown</Code></Error>")
        if fault and fault.isdigit():
            return self.answer(int(fault), {}, b"<Error><Code>Injected</Code></Error>")
        if fault in ("drop", "stall"):
            return self._hang_up(stall=fault == "stall")

        if fault == "cut upload":
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)) as connection:
                connection.request(self.command, self.path, upload[: len(upload) // 2], dict(self.headers))
            return self._hang_up(stall=False)

        status, headers, body = self._ask_upstream(upload)
        if fault == "lost answer":
            return self._hang_up(stall=False)
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        elif fault and body:
            body = body[: len(body) * 3 // 4]
            if fault == "short body":
                del headers["content-length"]
        request.sent = len(body)
        self.answer(status, headers, body)
        return self._hang_up(stall=fault == "stall in body") if fault in ("stall in body", "cut body") else None

    do_PUT = do_POST = do_DELETE = do_GET

    def _ask_upstream(self, upload):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        try:
            connection.request(self.command, self.path, upload or None, dict(self.headers))
            response = connection.getresponse()
            body = response.read()
        finally:
            connection.close()
        headers = {name.lower(): value for name, value in response.getheaders()}
        headers.setdefault("content-length", len(body))
        return response.status, {k: v for k, v in headers.items() if k not in ("connection", "transfer-encoding")}, body

    def _hang_up(self, stall):
        if stall:
            self.server.stalling.set()
            self.server.resume.wait(200)
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
