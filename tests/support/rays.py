"""The surroundings in which tests start Ray: on loopback, and asking nothing of any other host."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from helpers import ROOT
from servers import Server


@contextlib.contextmanager
def ray_on_loopback():
    """Gives a folder for Ray's files. Fails if Ray has tried to reach another host over HTTP."""
    folder = tempfile.mkdtemp(prefix="ray")  # Short, since sockets go there.
    # Without this file in its home, Ray asks the clouds' metadata addresses where it is running.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    paths = [str(ROOT / "tests" / name) for name in ("support", "bridge", "adapters")]
    with Server() as proxy:
        variables = {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it to 127.0.0.1.
            "RAY_USAGE_STATS_ENABLED": "0",
            # A cluster would still report that it has them off.
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            # Ray's default of 15 puts a host's workers at 19. Beside another test's busy process,
            # they then get 1.5% of a core, and take minutes to import torch.
            "RAY_worker_niceness": "0",
            "PYTHONPATH": os.pathsep.join([*paths, *filter(None, [os.getenv("PYTHONPATH")])]),
            **dict.fromkeys(["http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY"], proxy.url),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1,localhost"),
        }
        try:
            with mock.patch.dict(os.environ, variables):
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    assert not proxy.connections, [request.path for request in proxy.requests]
