"""An HTTP proxy on loopback, between ckptfs and MinIO, that misbehaves when told to."""

import http.client
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("500", "503", "409", "reset", "cut", "flip", "stall", "lost reply")
_CODES = {"500": "InternalError", "503": "SlowDown", "409": "ConditionalRequestConflict", "403": "AccessDenied"}
_CODES["403 archived"] = "InvalidObjectState"


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict

    @property
    def kind(self):
        """Such as "PUT packs" or "LIST log"."""
        if "lifecycle" in self.path:
            return "GET lifecycle"
        folder = next((name for name in ("packs", "log", "snapshots", "scratch") if name in self.path), "other")
        return f"{'LIST' if 'list-type' in self.path else self.method} {'format' if 'format' in self.path else folder}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.target, timeout=120)
        with suppress(OSError, http.client.HTTPException):
            super().handle()
        self.upstream.close()

    def forward(self):
        proxy, request = self.server, Request(self.command, self.path, dict(self.headers))
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        proxy.requests.append(request)
        fault = proxy.fault(request)
        time.sleep(proxy.latency)
        if fault in _CODES:
            return self.reply(int(fault[:3]), {}, f"<Error><Code>{_CODES[fault]}</Code></Error>".encode())
        if fault == "stall":
            self.connection.recv(1)  # until the client gives up
        if fault in ("reset", "stall") or len(body) < length:
            return self.reset()
        if fault == "cut" and body:
            self.upstream.request(self.command, self.path, body[: len(body) // 2], request.headers)
            return self.reset()
        if fault == "flip" and body:
            body, fault = _flipped(body), None
        self.upstream.request(self.command, self.path, body, request.headers)
        response = self.upstream.getresponse()
        data, headers, status = response.read(), dict(response.getheaders()), response.status
        proxy.sent_down += len(data)
        if fault == "lost reply":
            return self.reset()
        if fault == "ignore conditions" and status == 412:
            status, data = 200, b""
        self.reply(status, headers, _flipped(data) if fault == "flip" else data, cut=fault == "cut")

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = forward

    def reply(self, status, headers, data, cut=False):
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in (headers if self.command == "HEAD" else {**headers, "Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if cut else data)
        self.close_connection |= cut

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


def _flipped(data):
    middle = len(data) // 2
    return data and data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :]


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.latency = 0.0
        self.requests = []
        self.sent_down = 0

    def go_down(self):
        self.fault = lambda request: "reset"

    def recover(self):
        self.fault = lambda request: None


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
