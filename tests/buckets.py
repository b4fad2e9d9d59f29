"""A bucket on loopback, behind a proxy that counts bytes and makes trouble.

The store is SeaweedFS if `weed` is on the PATH, and otherwise moto's. Clients always get an
endpoint and keys, so that none looks for a metadata service.

For `gs://`, obstore uses GCS's XML API, which is S3's but for a few headers. The proxy translates
those, and the store must be SeaweedFS, which can take requests that are not signed.
"""

import asyncio
import contextlib
import json
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

KEY = "test-key-id"
SECRET = "test-secret"
# With this key, obstore asks no service for a token.
GOOGLE_KEY = json.dumps(
    {"private_key": SECRET, "private_key_id": KEY, "client_email": "", "disable_oauth": True}
)


def _is_free(port):
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True


def _command(folder, scheme):
    """How to start a store, and its port."""
    # SeaweedFS also listens 10,000 above each port that it is given.
    first = random.SystemRandom().randrange(12000, 22000)
    ports = [p for p in range(first, first + 99) if _is_free(p) and _is_free(p + 10000)][:4]
    if not shutil.which("weed"):
        assert scheme == "s3", "gs:// needs SeaweedFS: put `weed` on the PATH"
        address = "-H", "127.0.0.1", "-p", str(ports[0])
        return [sys.executable, "-m", "moto.server", *address], ports[0]
    keys = {"accessKey": KEY, "secretKey": SECRET}
    actions = ["Admin", "Read", "Write", "List"]
    users = [{"name": "test", "credentials": [keys], "actions": actions}]
    if scheme == "gs":
        users.append({"name": "anonymous", "actions": actions})
    (folder / "s3.json").write_text(json.dumps({"identities": users}))
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 0,
        **{f"{name}.port": port for name, port in zip(("s3", "master", "volume", "filer"), ports)},
    }
    return ["weed", "server", "-s3", *(f"-{k}={v}" for k, v in options.items())], ports[0]


class Bucket:
    """`s3://data` or `gs://data`, for a process that has `environment`."""

    def __init__(self, folder, scheme="s3"):
        import boto3
        from botocore.config import Config

        command, port = _command(folder, scheme)
        self.is_weed = command[0] == "weed"
        with (folder / "log").open("w") as log:
            self._server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        self.port = port
        self.root = f"{scheme}://data"
        self.proxy = Proxy(port, scheme)
        endpoint = f"http://127.0.0.1:{self.proxy.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "GOOGLE_BASE_URL": endpoint,
            "GOOGLE_SERVICE_ACCOUNT_KEY": GOOGLE_KEY,
        }

        def client(port):
            return boto3.client(
                "s3",
                "us-east-1",
                endpoint_url=f"http://127.0.0.1:{port}",
                aws_access_key_id=KEY,
                aws_secret_access_key=SECRET,
                config=Config(retries={"max_attempts": 0}, signature_version="s3v4", proxies={}),
            )

        self.client = client(port)
        self._through_proxy = client(self.proxy.port)
        self._wait_until_writable()

    def _wait_until_writable(self):
        deadline = time.monotonic() + 90
        while True:
            try:
                with contextlib.suppress(self.client.exceptions.BucketAlreadyOwnedByYou):
                    self.client.create_bucket(Bucket="data")
                self.put("ready", b"yes")
                return
            except Exception:
                if time.monotonic() > deadline or self._server.poll() is not None:
                    self.close()
                    raise
                time.sleep(0.3)

    def put(self, key, content):
        self.client.put_object(Bucket="data", Key=key, Body=content)

    def upload(self, folder, prefix):
        """Copies a folder in, and gives its URL."""
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.root}/{prefix}"

    def signed(self, key):
        return self._through_proxy.generate_presigned_url(
            "get_object", {"Bucket": "data", "Key": key}
        )

    def close(self):
        self.proxy.close()
        self._server.kill()
        self._server.wait()


class Proxy:
    """`trouble(request line)` may give a status to answer with, "cut", or "down"."""

    def __init__(self, upstream, scheme="s3"):
        self._upstream = upstream
        self._scheme = scheme
        self.reset()
        self._loop = asyncio.new_event_loop()
        start = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=4096, limit=1 << 20)
        self._server = self._loop.run_until_complete(start)
        self.port = self._server.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def reset(self, delay=0.0):
        self.delay = delay
        self.trouble = lambda line: None
        self.requests = []  # each one's first line, and the bytes in its answer's body
        self.most_at_once = self._at_once = 0

    def bytes(self, text=""):
        return sum(size for line, size in self.requests if text in line)

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    async def _serve(self, reader, writer):
        store_writer = None
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            while True:
                head, body = await _message(reader, has_body=True, is_response=False)
                # The client of GCS escapes even the dots and dashes of a path.
                path, mark, query = head.partition(b"\r\n")[0].decode().partition("?")
                line = urllib.parse.unquote(path) + mark + query
                trouble = self.trouble(line)
                if trouble == "down":
                    break

                self._at_once += 1
                self.most_at_once = max(self.most_at_once, self._at_once)
                await asyncio.sleep(self.delay)
                self._at_once -= 1

                if isinstance(trouble, int):
                    head, body = _refusal(trouble, line)
                else:
                    if store_writer is None:
                        store_reader, store_writer = await asyncio.open_connection(
                            "127.0.0.1", self._upstream, limit=1 << 20
                        )
                    if self._scheme == "gs":
                        head = _in_s3s_words(head)
                    store_writer.write(head + body)
                    has_body = not line.startswith("HEAD")
                    head, body = await _message(store_reader, has_body=has_body, is_response=True)
                if trouble == "cut":
                    body = body[: len(body) // 2]

                self.requests.append((line, len(body)))
                writer.write(head + body)
                await writer.drain()
                if trouble == "cut" or b"connection: close" in head.lower():
                    break
        if store_writer is not None:
            store_writer.close()


async def _message(reader, *, has_body, is_response):
    """Reads one HTTP request or response, and gives its head and its body as they were sent."""
    head = await reader.readuntil(b"\r\n\r\n")
    if not has_body:
        return head, b""

    length = re.search(rb"\r\ncontent-length: *(\d+)", head.lower())
    body = b""
    if length:
        body = await reader.readexactly(int(length[1]))
    elif b"transfer-encoding: chunked" in head.lower():
        size = None
        while size != 0:
            size_line = await reader.readline()
            size = int(size_line, 16)
            body += size_line + await reader.readexactly(size + 2)
    elif is_response and b"connection: close" in head.lower():
        body = await reader.read()
    return head, body


def _in_s3s_words(head):
    """The head of a request to GCS, as one to S3 from nobody."""
    head = re.sub(rb"(?i)\r\nauthorization:[^\r]*", b"", head)
    head = head.replace(b"\r\nx-goog-if-generation-match: 0", b"\r\nif-none-match: *")
    return head.replace(b"\r\nx-goog-copy-source:", b"\r\nx-amz-copy-source:")


def _refusal(status, line):
    """As S3 words it, with the id of the key."""
    code = {403: "InvalidAccessKeyId", 503: "SlowDown"}[status]
    body = f"<Error><Code>{code}</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId></Error>".encode()
    head = f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    return head, b"" if line.startswith("HEAD") else body
