import contextlib
import gc
import os
import sys
from unittest import mock

import psutil
import pytest
from helpers import ROOT
from servers import Server
from stores import ALL, AZURE_KEY, KEY, SECRET, open_store, program, serving

import asyncpipe as ap

SAMPLES = ROOT.parent / "shared" / "samples"
CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_")


@pytest.fixture(autouse=True, scope="session")
def _no_real_cloud():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
            patch.delenv(name)
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("NO_GCE_CHECK", "true")
        yield


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """Indexes go there. Models are still found where they were downloaded."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or f"{home}/huggingface")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def _own_environment():
    """Libraries leave variables, as Ray does PYTHONBREAKPOINT, and files run in any order."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True, scope="module")
def _own_scaler():
    """Making a video leaves one in PyAV, on which a fork from another thread would hang."""
    yield
    if (frames := sys.modules.get("av.video.frame")) is not None:
        vars(frames._thread_local).clear()


@pytest.fixture(autouse=True, scope="module")
def _own_filesystems():
    """A host is sent those that are registered, and some that tests register can't be pickled."""
    yield
    registry = getattr(sys.modules.get("fsspec.registry"), "_registry", {})
    for name in [name for name, kind in registry.items() if "<locals>" in kind.__qualname__]:
        del registry[name]


@pytest.fixture
def workers():
    """A function that lists the workers started since the test began, or else their templates."""
    gc.collect()
    before = set(psutil.Process().children())

    def workers():
        found = []
        for template in set(psutil.Process().children()) - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += template.children() or [template]
        return found

    return workers


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def file_of(tmp_path):
    """A function that makes the source of one file with these bytes."""

    def file_of(data, name="file", **settings):
        (tmp_path / name).write_bytes(data)
        return ap.files(tmp_path / name, storage=ap.Storage(**settings))

    return file_of


@pytest.fixture
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("the public sample files are not beside the checkout")
    return SAMPLES


@pytest.fixture(params=ALL)
def store(request):
    with open_store(request.param, request) as store:
        yield store


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    """The endpoint of an S3 emulator."""

    def command(port):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]

    with serving(command, tmp_path_factory.mktemp("moto")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The endpoint of a real S3 server, which checks signatures."""
    path = program("minio")
    with serving(
        lambda port: [path, "server", "--address", f"127.0.0.1:{port}", "-S", "certs", "data"],
        tmp_path_factory.mktemp("minio"),
        "/minio/health/cluster",
        MINIO_ROOT_USER=KEY,
        MINIO_ROOT_PASSWORD=SECRET,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_CALLHOME_ENABLE="off",
        MINIO_API_REQUESTS_MAX="1000",
    ) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    def command(port):
        options = ["start", "--host", "127.0.0.1", "--port", port, "--in-memory"]
        return [sys.executable, "-m", "gcp_storage_emulator", *options]

    with serving(command, tmp_path_factory.mktemp("gcs")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    path = program("azurite-blob")
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with serving(
        lambda port: [path, "--blobHost", "127.0.0.1", "--blobPort", port, *flags],
        tmp_path_factory.mktemp("azure"),
        AZURITE_ACCOUNTS=f"dummy:{AZURE_KEY}",
    ) as endpoint:
        yield endpoint
