"""Every kind of store behind one face, with the servers that they need, all on loopback."""

import base64
import contextlib
import gzip
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest
from helpers import eventually
from servers import Server

import asyncpipe as ap

KEY, SECRET = "dummy-key", "dummy-secret"
AZURE_KEY = base64.b64encode(b"dummy-azure-secret").decode()

S3 = ["moto-obstore", "moto-s3fs", "minio-obstore", "minio-s3fs"]
HTTP_AND_S3 = ["http", *S3]
REMOTE = [*HTTP_AND_S3, "gcs", "azure"]
ALL = ["local", "memory", *REMOTE]


def on(*kinds, quick=None):
    """Runs a test that takes `store` on these kinds of it. All but the `quick` ones are slow."""
    return pytest.mark.parametrize("store", slow_but(kinds, quick or kinds), indirect=True)


def slow_but(values, quick):
    """Parameters of which `make test` runs only the `quick` ones."""
    assert all(value in values for value in quick)
    return [v if v in quick else pytest.param(v, marks=pytest.mark.slow) for v in values]


class Store:
    """`server` sees, and can fail, every request that a pipeline makes to a remote one."""

    def __init__(self, kind, root, write, options=None, server=None):
        self.kind, self.root, self.options, self.server = kind, root, options, server
        self._write = write

    def put(self, **objects):
        for name, data in objects.items():
            self._write(name, data)

    def put_encoded(self, name, data, encoding="gzip"):
        """`data` is stored as it is, with this Content-Encoding. Over HTTP, all objects get it."""
        if self.kind == "http":
            self.server.headers["Content-Encoding"] = encoding
            self._write(name, data)
        else:
            self._write(name, data, encoding)

    def storage(self, **settings):
        return ap.Storage(self.options, **settings)

    def files(self, pattern, **settings):
        return ap.files(f"{self.root}/{pattern}", storage=self.storage(**settings))

    def read(self, name, start=None, end=None, **settings):
        return ap.run(ap.read(f"{self.root}/{name}", start, end, storage=self.storage(**settings)))

    def names(self, pattern, **settings):
        return [file.url.rpartition("/data/")[2] for file in self.files(pattern, **settings)]


def writable(store):
    if store.server is None:
        return store.storage()
    front, real = store.server.url, store.server.upstream  # The proxy passes on only reads.
    return ap.Storage({k: v.replace(front, real) for k, v in store.options.items()})


@contextlib.contextmanager
def open_store(kind, request):
    bucket = uuid.uuid4().hex
    name, _, client = kind.partition("-")
    if name in ("local", "memory"):
        base = request.getfixturevalue("tmp_path") if name == "local" else f"memory://{bucket}"
        yield Store(kind, f"{base}/data", lambda path, data: _write(f"{base}/data/{path}", data))
    elif name == "http":
        with Server() as server:
            root = f"{server.url}/data"
            yield Store(kind, root, lambda path, data: server.put(f"data/{path}", data), {}, server)
    elif kind == "gcs-mock":
        with Server() as server:
            gcs = server.fault = GcsMock()
            yield Store(kind, "gs://bucket/data", gcs.put, gcs.options(server.url), server)
    else:
        if client == "s3fs":
            request.getfixturevalue("monkeypatch").setitem(sys.modules, "obstore", None)
        endpoint = request.getfixturevalue(name)
        connect = {"gcs": _gcs, "azure": _azure}.get(name, _s3)
        with Server(endpoint) as server, connect(endpoint, server.url, bucket) as parts:
            scheme, write, options = parts
            root = f"{scheme}://{bucket}/data"
            yield Store(
                kind, root, lambda path, *more: write(f"data/{path}", *more), options, server
            )


def _write(url, data):
    import fsspec

    with fsspec.open(url, "wb") as file:
        file.write(data)


def s3_client(endpoint):
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    config = Config(signature_version="s3v4")
    return contextlib.closing(boto3.client("s3", endpoint_url=endpoint, config=config, **keys))


@contextlib.contextmanager
def _s3(endpoint, front, bucket):
    def write(key, data, encoding=None):
        more = {"ContentEncoding": encoding} if encoding else {}
        s3.put_object(Bucket=bucket, Key=key, Body=data, **more)

    with s3_client(endpoint) as s3:
        s3.create_bucket(Bucket=bucket)
        yield "s3", write, {"endpoint_url": front, "key": KEY, "secret": SECRET}


class GcsMock:
    """A `Server`'s `fault` that does what the emulator doesn't: generations and transcoding."""

    def __init__(self, keeps_versions=False):
        self.keeps_versions = keeps_versions
        self.versions = {}

    def options(self, url):
        return {"endpoint_url": url, "token": "anon", "project": "dummy"}

    def put(self, name, data, encoding=None):
        self.versions.setdefault(f"data/{name}", []).append((data, encoding))

    def __call__(self, request):
        address = urlsplit(request.path)
        query, name = dict(parse_qsl(address.query)), unquote(address.path.partition("/o/")[2])
        if not name:
            names = [each for each in self.versions if each.startswith(query.get("prefix", ""))]
            page = {"kind": "storage#objects", "items": [self._about(each) for each in names]}
            return 200, {}, json.dumps(page).encode()
        versions = self.versions.get(name, [])
        generation = int(query.get("generation", len(versions)))
        if not versions or not (self.keeps_versions or generation == len(versions)):
            return 404
        if query.get("alt") != "media":
            return 200, {}, json.dumps(self._about(name)).encode()
        data, encoding = versions[generation - 1]
        headers = {"X-Goog-Generation": generation}
        if encoding == "gzip" and "gzip" not in request.headers.get("Accept-Encoding", ""):
            return 200, headers, gzip.decompress(data)
        headers["Content-Encoding"] = encoding
        if "Range" not in request.headers:
            return 200, headers, data
        first, _, last = request.headers["Range"].removeprefix("bytes=").partition("-")
        start, end = int(first), min(len(data), int(last or len(data)) + 1)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return (206, headers, data[start:end]) if start < len(data) else 416

    def _about(self, name):
        (data, encoding), generation = self.versions[name][-1], str(len(self.versions[name]))
        about = {"name": name, "size": str(len(data)), "generation": generation}
        return (
            about
            | {"etag": f"tag{generation}"}
            | ({"contentEncoding": encoding} if encoding else {})
        )


@contextlib.contextmanager
def _gcs(endpoint, front, bucket):
    def post(path, body, kind):
        with contextlib.closing(http.client.HTTPConnection(endpoint[7:])) as connection:
            connection.request("POST", path, body, {"Content-Type": kind})
            assert connection.getresponse().status == 200

    def write(key, data):
        upload = f"/upload/storage/v1/b/{bucket}/o?uploadType="
        if data:
            return post(f"{upload}media&name={quote(key, safe='')}", data, "application/x-data")
        # The emulator takes an empty object only in this form, which garbles some names.
        about = b'Content-Type: application/json\r\n\r\n{"name": "%s"}' % key.encode()
        content = b"Content-Type: application/octet-stream\r\n\r\n" + data
        body = b"--edge-0\r\n%s\r\n--edge-0\r\n%s\r\n--edge-0--" % (about, content)
        return post(f"{upload}multipart", body, "multipart/related; boundary=edge-0")

    post("/storage/v1/b", f'{{"name": "{bucket}"}}', "application/json")
    yield "gs", write, {"endpoint_url": front, "token": "anon", "project": "dummy"}


@contextlib.contextmanager
def _azure(endpoint, front, bucket):
    from azure.storage.blob import ContainerClient, ContentSettings

    def account(address):
        return f"AccountName=dummy;AccountKey={AZURE_KEY};BlobEndpoint={address}/dummy;"

    def write(key, data, encoding=None):
        settings = ContentSettings(content_encoding=encoding)
        container.upload_blob(key, data, overwrite=True, content_settings=settings)

    with ContainerClient.from_connection_string(account(endpoint), bucket) as container:
        container.create_container()
        yield "az", write, {"connection_string": account(front)}


def program(name):
    """Its path. `.ci/run` installs these programs, and sets the variable that requires them."""
    if (path := shutil.which(name)) is None:
        stop = pytest.fail if os.environ.get("ASYNCPIPE_REQUIRE_SERVERS") else pytest.skip
        stop(f"{name} is not on PATH")
    return path


@contextlib.contextmanager
def serving(command, folder, ready="/", **variables):
    """Runs `command(port)`, and gives its address once `ready` gets an answer that is no 5xx."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", ready)
            return connection.getresponse().status < 500

    options = {"env": os.environ | variables, "cwd": folder, "stderr": subprocess.STDOUT}
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(list(map(str, command(port))), stdout=log, **options) as process,
    ):
        try:
            eventually(answers, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
