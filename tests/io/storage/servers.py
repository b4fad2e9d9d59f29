"""Small HTTP servers on loopback: the frame for any, a hub, and a stand-in for GCS."""

import contextlib
import dataclasses
import hashlib
import http.server
import itertools
import json
import math
import re
import sys
import threading
import time
import urllib.parse
from unittest import mock

ROOT = "hf://datasets/lab/corpus"  # the one repository of `Hub`
_SERVED_FILES = "/api/resolve-cache/datasets/lab/corpus/"


@contextlib.contextmanager
def serving(answer):
    """Runs a server, and yields its address.

    `answer` takes a request, and gives a status, headers, and a body of bytes or of JSON. If the
    body is shorter than its headers say, the connection is cut.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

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
            if headers.get("Content-Length", 0) > len(body):
                self.close_connection = True

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 512

        def handle_error(self, *arguments):
            if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
                super().handle_error(*arguments)

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def ranged(request, content):
    """The answer to a request for a file with this content, or for a range of it."""
    headers = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
    bounds = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if bounds is None:
        return 200, headers, content
    start = int(bounds[1])
    part = content[start : int(bounds[2] or len(content)) + 1]
    headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
    return 206, headers, part


class Hub:
    """The private dataset `lab/corpus`, with the routes that `huggingface_hub` calls.

    Listings come in pages of two. Parquet files redirect to `storage`, by links that expire, and
    that are bound to any `Range` that they were asked with. Others it serves itself, after a
    redirect within its own server. It allows `limit` requests for files in each `WINDOW`.
    """

    TOKEN = "hf_made_up"
    WINDOW = 300  # seconds

    def __init__(self):
        self.commits = {}  # each one's files, as their content by their path
        self.refs = {}
        self.requests = []
        self.signature = "secret-0"  # changing it makes the URLs given so far expire
        self.ranges = []  # each `Range` that came to the hub's own server
        self.refusals = 0  # how many of the next requests meet the rate limit
        self.limit = 5000
        self.is_private = True  # a public one must be sent no token
        self.clock = time.monotonic
        self.storage_url = None
        self._lock = threading.Lock()
        self._window_end = 0.0
        self._used = 0  # of the limit

    @property
    def resolves(self):
        """The paths of the requests that count against the limit."""
        return [path for path in self.requests if "/resolve/" in path]

    def commit(self, files, ref="main"):
        name = f"{len(self.commits):040}"
        self.commits[name] = files
        self.refs[ref] = name

    def __call__(self, request):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        self.requests.append(url.path)
        if "Range" in request.headers:
            self.ranges.append(request.headers["Range"])
        if self.refusals:
            self.refusals -= 1
            return 429, {"Retry-After": "0"}, {}
        wait = self._seconds_to_wait() if "/resolve/" in url.path else 0
        if wait:
            return 429, {"RateLimit": f'"resolvers";r=0;t={wait}'}, {}

        address = url.path.replace(_SERVED_FILES, "/datasets/lab/corpus/served/")
        parts = re.fullmatch(r"(?:/api)?/datasets/lab/corpus/(\w+)/([^/]+)/?(.*)", address)
        expected_token = f"Bearer {self.TOKEN}" if self.is_private else None
        if not parts or request.headers.get("Authorization") != expected_token:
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
        if route == "served":
            return ranged(request, files[path])

        file = f"{commit}/{urllib.parse.quote(path)}"
        if not path.endswith(".parquet"):
            return 307, {"Location": _SERVED_FILES + file}, b""
        policy = {"signature": self.signature, "range": request.headers.get("Range", "any")}
        link = f"{self.storage_url}/{file}?{urllib.parse.urlencode(policy)}"
        return 302, {"Location": link}, b""

    def _seconds_to_wait(self):
        """Counts a request. Past the limit, it gives what is left of the window, and else 0."""
        with self._lock:
            now = self.clock()
            if now >= self._window_end:
                self._window_end = now + self.WINDOW
                self._used = 0
            self._used += 1
            return math.ceil(self._window_end - now) if self._used > self.limit else 0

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
        path, _, query = request.path.partition("?")
        policy = dict(urllib.parse.parse_qsl(query))
        if policy["signature"] != self.signature or "Authorization" in request.headers:
            return 403, {}, b""
        if policy["range"] not in ("any", request.headers.get("Range")):
            return 403, {}, b""
        _, commit, name = urllib.parse.unquote(path).split("/", 2)
        return ranged(request, self.commits[commit][name])


@contextlib.contextmanager
def pointed_at(endpoint):
    """Has `huggingface_hub` use the hub at this address, with its token."""
    from huggingface_hub import constants

    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {
        "HF_HUB_OFFLINE": False,
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
    }
    with (
        mock.patch.dict("os.environ", HF_TOKEN=Hub.TOKEN),
        mock.patch.multiple(constants, **settings),
    ):
        yield


@dataclasses.dataclass
class StoredObject:
    content: bytes
    etag: str
    generation: int
    written_at: float


class Gcs:
    """`gs://data` in memory, with those of GCS's ways that the store of `tests.buckets` lacks.

    Objects have generations. A name may be written once a second, and a write that is refused for
    that gets a 429, whatever its conditions. If `payer` is set, requests must name that project.
    """

    def __init__(self):
        self.objects = {}
        self.requests = []  # each one's method, key and status
        self.payer = None
        self.clock = time.monotonic
        self._generations = itertools.count(1001)
        self._lock = threading.Lock()

    def put(self, key, content, *, is_composite=False):
        generation = next(self._generations)
        etag = f"-C{generation}EAE=" if is_composite else hashlib.md5(content).hexdigest()
        self.objects[key] = StoredObject(content, etag, generation, self.clock())

    def change_metadata(self, key):
        """That of a composite object, which gives it another ETag."""
        self.objects[key].etag += "x"

    def __call__(self, request):
        url = urllib.parse.urlsplit(request.path)
        key = urllib.parse.unquote(url.path).removeprefix("/data").removeprefix("/")
        with self._lock:
            if request.headers.get("x-goog-user-project") != self.payer:
                answer = 400, {}, b"<Error><Code>UserProjectMissing</Code></Error>"
            elif not key:
                answer = self._list(dict(urllib.parse.parse_qsl(url.query)))
            elif request.command == "PUT":
                answer = self._write(request, key)
            else:
                answer = self._read(request, key)
            self.requests.append((request.command, key, answer[0]))
        return answer

    def _read(self, request, key):
        stored = self.objects.get(key)
        if stored is None:
            return 404, {}, b""
        status, headers, body = ranged(request, stored.content)
        headers |= {"ETag": f'"{stored.etag}"', "x-goog-generation": stored.generation}
        return status, headers, body

    def _write(self, request, key):
        stored = self.objects.get(key)
        if stored is not None and self.clock() - stored.written_at < 1:
            return 429, {}, b"<Error><Code>SlowDown</Code></Error>"
        if stored is not None and request.headers.get("x-goog-if-generation-match") == "0":
            return 412, {}, b"<Error><Code>PreconditionFailed</Code></Error>"
        self.put(key, request.body)
        return 200, {"ETag": f'"{self.objects[key].etag}"'}, b""

    def _list(self, query):
        prefix = query.get("prefix", "")
        items = {}
        for key, stored in sorted(self.objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if not key.startswith(prefix):
                continue
            if slash and "delimiter" in query:
                items[name] = f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
            else:
                items[key] = (
                    f"<Contents><Key>{key}</Key><Size>{len(stored.content)}</Size>"
                    f'<ETag>"{stored.etag}"</ETag>'
                    "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                )
        body = "".join(sorted(items.values()))
        return 200, {}, f"<ListBucketResult>{body}</ListBucketResult>".encode()
