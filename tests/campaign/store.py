"""A web server on loopback that gives ranges of a folder's files, and can be taken down."""

import http.server
import re
import threading
import time


class Store(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.outage = 0.0
        self.first_refusal = None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def refuses(self):
        """An `outage`, in seconds, begins with the first request after it is set."""
        if not self.outage:
            return False
        if self.first_refusal is None:
            self.first_refusal = time.monotonic()
        return time.monotonic() - self.first_refusal < self.outage

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.server.refuses():
            return self.send_error(503)
        content = (self.server.folder / self.path.removeprefix("/")).read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if wanted else 200)
        if wanted:
            first = int(wanted[1])
            last = min(int(wanted[2]), len(content) - 1)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            content = content[first : last + 1]
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
