"""Runs jobs of several ranks as forks of one process, which imports the heavy libraries once.

Each rank is a process of its own, with the variables that torchrun sets. Rank 0 hosts the store.
"""

import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys

from helpers import LOOPBACK, script

QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Launcher:
    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | LOOPBACK | QUIET,
            start_new_session=True,
        )

    def run(self, folder, source, ranks, imports=()):
        """What each rank has written, as JSON, to a file that is named by its rank."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        job = [script(folder, source)[-1], ranks, port, ["torch", "asyncpipe", *imports]]
        try:
            print(json.dumps(job), file=self._server.stdin, flush=True)
            succeeded = json.loads(self._server.stdout.readline())
        except BaseException:  # As on a test's timeout. The next job needs a server that is free.
            print((folder / "log").read_text())
            self.close()
            self.__init__()
            raise
        assert succeeded, (folder / "log").read_text()
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]

    def close(self):
        with self._server:
            os.killpg(self._server.pid, signal.SIGKILL)


def _become_rank(path, rank, ranks, port):
    os.chdir(os.path.dirname(path))
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GROUP_RANK": 0}
    os.environ.update({name: str(value) for name, value in (place | job).items()})
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")
    sys.exit()


def _serve():
    for line in sys.stdin:
        path, ranks, port, imports = json.loads(line)
        open(os.path.join(os.path.dirname(path), "log"), "w").close()
        for name in imports:
            importlib.import_module(name)
        running, succeeded = set(), True
        for rank in range(ranks):
            running.add(os.fork() or _become_rank(path, rank, ranks, port))
        while running:
            pid, status = os.wait()
            running.discard(pid)
            if status and succeeded:
                succeeded = False
                for other in running:
                    os.kill(other, signal.SIGKILL)
        print(json.dumps(succeeded), flush=True)


if __name__ == "__main__":
    _serve()
