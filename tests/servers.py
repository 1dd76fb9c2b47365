"""An HTTP server on loopback whose behaviour a test can set, and whose requests it can see."""

import contextlib
import hashlib
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

RESET = "reset"
_LINGER_NONE = struct.pack("ii", 1, 0)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.statuses = {}
        self.cut_after = {}  # Each reply for these paths breaks off after so many bytes.
        self.headers = {}
        self.honours_ranges = True
        self.requests = []
        self.connections = 0
        self.sent = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def put(self, name, data):
        self.objects[f"/{name}"] = data
        return f"{self.url}/{name}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers))
        path = unquote(self.path.partition("?")[0])
        if path in server.statuses:
            if server.statuses[path] == RESET:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_NONE)
                self.connection.close()
                raise ConnectionResetError
            return self.reply(server.statuses[path], b"")
        if path not in server.objects:
            return self.reply_with_index(path)
        data = server.objects[path]
        headers = {"ETag": f'"{hashlib.md5(data[:100_000]).hexdigest()}"', **server.headers}
        if not (server.honours_ranges and "Range" in self.headers):
            return self.reply(200, data, headers, server.cut_after.get(path))
        start = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0])
        if start >= len(data):
            return self.reply(416, b"")
        headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return self.reply(206, data[start:], headers, server.cut_after.get(path))

    def reply_with_index(self, path):
        folder = path.rstrip("/") + "/"
        below = (
            name.removeprefix(folder) for name in self.server.objects if name.startswith(folder)
        )
        names = {"".join(name.partition("/")[:2]) for name in below}
        page = "".join(f'<a href="{name}">{name}</a>' for name in names)
        self.reply(200 if names else 404, page.encode(), {"Content-Type": "text/html"})

    def reply(self, status, body, headers=None, cut_at=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        view = memoryview(body)[:cut_at]
        for start in range(0, len(view), 1 << 16):
            self.server.sent += self.wfile.write(view[start : start + (1 << 16)])
        self.close_connection = self.close_connection or cut_at is not None

    def log_message(self, *args):
        pass
