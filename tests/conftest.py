import gc
import os
import socket
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, eventually
from servers import Server

SAMPLES = ROOT.parent / "shared" / "samples"


@pytest.fixture(autouse=True, scope="session")
def _no_real_cloud():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture
def workers():
    """A function that lists the worker processes started since the test began."""
    gc.collect()
    before = set(psutil.Process().children())
    return lambda: [child for child in psutil.Process().children() if child not in before]


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("the public sample files are not beside the checkout")
    return SAMPLES


@pytest.fixture(scope="session")
def moto():
    """The endpoint of an S3 emulator."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(listening, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
