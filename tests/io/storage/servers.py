"""Small HTTP servers on loopback: the frame for any, and a hub."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

ROOT = "hf://datasets/lab/corpus"  # the one repository of `Hub`


@contextlib.contextmanager
def serving(answer):
    """Runs a server, and yields its address.

    `answer` takes a request, and gives a status, headers, and a body of bytes or of JSON.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            if not isinstance(body, bytes):
                body = json.dumps(body).encode()
            self.send_response(status)
            for key, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def ranged(request, content):
    """The answer to a request for a file with this content, or for a range of it."""
    headers = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
    bounds = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
    if bounds is None:
        return 200, headers, content
    start = int(bounds[1])
    part = content[start : int(bounds[2]) + 1]
    headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
    return 206, headers, part


class Hub:
    """The private dataset `lab/corpus`, with the routes that `huggingface_hub` calls.

    Listings come in pages of two. Parquet files redirect to `storage`, by URLs that expire.
    """

    TOKEN = "hf_made_up"

    def __init__(self):
        self.commits = {}  # each one's files, as their content by their path
        self.refs = {}
        self.requests = []
        self.signature = "secret-0"  # changing it makes the URLs given so far expire
        self.refusals = 0  # how many of the next requests meet the rate limit
        self.storage_url = None

    def commit(self, files, ref="main"):
        name = f"{len(self.commits):040}"
        self.commits[name] = files
        self.refs[ref] = name

    def __call__(self, request):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        self.requests.append(url.path)
        if self.refusals:
            self.refusals -= 1
            return 429, {"Retry-After": "0"}, {}
        parts = re.fullmatch(r"(?:/api)?/datasets/lab/corpus/(\w+)/([^/]+)/?(.*)", url.path)
        if not parts or request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, {}

        route, revision, path = map(urllib.parse.unquote, parts.groups())
        commit = self.refs.get(revision, revision)
        files = self.commits.get(commit)
        if files is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        if route == "revision":
            return 200, {}, {"id": "lab/corpus", "sha": commit}
        if route == "tree":
            return self._page(request, url, query, files, path)
        if path.endswith(".parquet"):
            return 302, {"Location": f"{self.storage_url}/{commit}/{path}?{self.signature}"}, b""
        return ranged(request, files[path])

    def _page(self, request, url, query, files, folder):
        prefix = f"{folder}/" if folder else ""
        names = [name for name in sorted(files) if name.startswith(prefix)]
        if not names:
            return 404, {"X-Error-Code": "EntryNotFound"}, {}
        if query["recursive"].lower() != "true":
            names = [name for name in names if "/" not in name.removeprefix(prefix)]

        start = int(query.get("cursor", 0))
        stop = start + 2
        page = []
        for name in names[start:stop]:
            blob_id = hashlib.sha1(files[name]).hexdigest()
            page.append({"type": "file", "path": name, "size": len(files[name]), "oid": blob_id})

        headers = {}
        if stop < len(names):
            next_query = urllib.parse.urlencode(query | {"cursor": stop})
            next_url = f"http://{request.headers['Host']}{url.path}?{next_query}"
            headers["Link"] = f'<{next_url}>; rel="next"'
        return 200, headers, page

    def storage(self, request):
        path, _, signature = request.path.partition("?")
        if signature != self.signature or "Authorization" in request.headers:
            return 403, {}, b""
        _, commit, name = path.split("/", 2)
        return ranged(request, self.commits[commit][name])
