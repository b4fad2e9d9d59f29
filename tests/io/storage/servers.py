"""Small HTTP servers on loopback: the frame for any, and a hub."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse


@contextlib.contextmanager
def serving(answer):
    """`answer` takes a request, and gives a status, headers and a body. It yields the address."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for key, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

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
    headers = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
    if not (found := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return 200, headers, content
    part = content[(start := int(found[1])) : int(found[2]) + 1]
    return (
        206,
        headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"},
        part,
    )


class Hub:
    """The private dataset `lab/corpus`, with the routes that `huggingface_hub` calls.

    Listings come in pages of two. Parquet files redirect to `storage`, by URLs that expire.
    """

    TOKEN = "hf_made_up"

    def __init__(self):
        self.commits, self.refs, self.requests = {}, {}, []
        self.signature, self.refusals, self.storage_url = "secret-0", 0, None

    def commit(self, files, ref="main"):
        self.refs[ref] = name = f"{len(self.commits):040}"
        self.commits[name] = files

    def __call__(self, request):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        self.requests.append(url.path)
        if self.refusals:
            self.refusals -= 1
            return 429, {"Retry-After": "0"}, {}
        found = re.fullmatch(r"(?:/api)?/datasets/lab/corpus/(\w+)/([^/]+)/?(.*)", url.path)
        if not found or request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, {}
        route, revision, path = map(urllib.parse.unquote, found.groups())
        if (files := self.commits.get(commit := self.refs.get(revision, revision))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        if route == "revision":
            return 200, {}, {"id": "lab/corpus", "sha": commit}
        if route == "tree":
            return self._page(request, url, query, files, path)
        if path.endswith(".parquet"):
            return 302, {"Location": f"{self.storage_url}/{commit}/{path}?{self.signature}"}, b""
        return ranged(request, files[path])

    def _page(self, request, url, query, files, folder):
        prefix, is_deep = folder and f"{folder}/", query["recursive"].lower() == "true"
        if not (names := [name for name in sorted(files) if name.startswith(prefix)]):
            return 404, {"X-Error-Code": "EntryNotFound"}, {}
        names = [name for name in names if is_deep or "/" not in name[len(prefix) :]]
        first, headers = int(query.get("cursor", 0)), {}
        if first + 2 < len(names):
            following = urllib.parse.urlencode(query | {"cursor": first + 2})
            headers["Link"] = (
                f'<http://{request.headers["Host"]}{url.path}?{following}>; rel="next"'
            )
        page = [
            {
                "type": "file",
                "path": x,
                "size": len(files[x]),
                "oid": hashlib.sha1(files[x]).hexdigest(),
            }
            for x in names[first : first + 2]
        ]
        return 200, headers, page

    def storage(self, request):
        path, _, signature = request.path.partition("?")
        if signature != self.signature or "Authorization" in request.headers:
            return 403, {}, b""
        _, commit, name = path.split("/", 2)
        return ranged(request, self.commits[commit][name])
