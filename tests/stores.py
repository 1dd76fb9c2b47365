"""Every kind of store behind one face, with the servers that they need, all on loopback."""

import base64
import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import uuid
from urllib.parse import quote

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

    def storage(self, **settings):
        return ap.Storage(self.options, **settings)

    def files(self, pattern, **settings):
        return ap.files(f"{self.root}/{pattern}", storage=self.storage(**settings))

    def read(self, name, start=None, end=None, **settings):
        return ap.run(ap.read(f"{self.root}/{name}", start, end, storage=self.storage(**settings)))

    def names(self, pattern, **settings):
        return [file.url.rpartition("/data/")[2] for file in self.files(pattern, **settings)]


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
    else:
        if client == "s3fs":
            request.getfixturevalue("monkeypatch").setitem(sys.modules, "obstore", None)
        endpoint = request.getfixturevalue(name)
        connect = {"gcs": _gcs, "azure": _azure}.get(name, _s3)
        with Server(endpoint) as server, connect(endpoint, server.url, bucket) as parts:
            scheme, write, options = parts
            root = f"{scheme}://{bucket}/data"
            yield Store(kind, root, lambda path, data: write(f"data/{path}", data), options, server)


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
    with s3_client(endpoint) as s3:
        s3.create_bucket(Bucket=bucket)
        yield (
            "s3",
            lambda key, data: s3.put_object(Bucket=bucket, Key=key, Body=data),
            {"endpoint_url": front, "key": KEY, "secret": SECRET},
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
    from azure.storage.blob import ContainerClient

    def account(address):
        return f"AccountName=dummy;AccountKey={AZURE_KEY};BlobEndpoint={address}/dummy;"

    with ContainerClient.from_connection_string(account(endpoint), bucket) as container:
        container.create_container()
        yield (
            "az",
            lambda key, data: container.upload_blob(key, data, overwrite=True),
            {"connection_string": account(front)},
        )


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
