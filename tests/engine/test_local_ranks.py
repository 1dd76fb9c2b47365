"""Each rank's share of the node's cores and memory, under real launchers where there are any."""

import importlib.util
import os
import subprocess
import sys

import pytest
from helpers import script, torchrun

from asyncpipe.engine import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other ranks are found in /proc")

# A test machine has few cores, so here each of them stands for twelve.
REPORTS = """
    import os, pathlib, sys, time
    from asyncpipe.engine import machine

    real = os.sched_getaffinity
    os.sched_getaffinity = lambda pid: {12 * core + n for core in real(pid) for n in range(12)}

    def meet(step, ranks):
        pathlib.Path(f"{step}-{os.getpid()}").touch()
        while len(list(pathlib.Path().glob(f"{step}-*"))) < ranks:
            time.sleep(0.01)

    def report(ranks):
        meet("ready", ranks)
        os.write(1, f"share {machine.cores()} {machine.default_memory()}\\n".encode())
        meet("done", ranks)
"""
CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []


@pytest.fixture(autouse=True)
def _no_cpu_quota():
    if machine.cores() < len(CORES):
        pytest.skip("a CPU quota hides how the cores are divided")


def shares(folder, command, environments=({},)):
    """Each rank's cores, and by how many its memory is divided."""
    options = {"cwd": folder, "stdout": subprocess.PIPE, "text": True}
    base = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen(command, env=base | each, **options) for each in environments]
    try:
        lines = [line for rank in ranks for line in rank.communicate(timeout=240)[0].splitlines()]
    finally:
        for rank in ranks:
            rank.kill()
    found = (line.split()[1:] for line in lines if line.startswith("share "))
    return sorted((int(n), round(machine.default_memory() / int(memory))) for n, memory in found)


def srun(rank, **more):
    return {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_LOCALID": str(rank),
    } | more


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x8)", "SLURM_NODEID": "5", "LOCAL_WORLD_SIZE": "2"}, 2),
        ({"SLURM_TASKS_PER_NODE": "8", "SLURM_NTASKS_PER_NODE": "8", **srun(0)}, 1),  # No srun.
        ({"SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_PTY_PORT": "4000", **srun(0)}, 1),  # A shell.
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}, 6),
        ({"MPI_LOCALNRANKS": "2"}, 2),
        ({"WORLD_SIZE": "977", "RANK": "5"}, 1),  # One on each node.
        ({"LOCAL_WORLD_SIZE": "", "LOCAL_RANK": "-1"}, 1),
    ],
)
def test_ranks_that_cannot_be_seen_count_if_the_launcher_states_them(monkeypatch, variables, ranks):
    memory = machine.default_memory()
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(24)))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (machine.cores(), round(memory / machine.default_memory())) == (24 // ranks, ranks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(24 if pid else 4)))
    assert machine.cores() == 4


@pytest.mark.slow
def test_a_bound_rank_keeps_its_cores_when_another_has_ended(tmp_path):
    source = """
    os.sched_getaffinity = lambda pid: real(pid) and set(range(12))  # Its shell is bound too.
    meet("started", 2)
    machine.cores()
    meet("counted", 2)
    if os.environ["SLURM_LOCALID"] == "0":
        (other,) = {int(each.name[8:]) for each in pathlib.Path().glob("started-*")} - {os.getpid()}
        while os.path.exists(f"/proc/{other}"):
            time.sleep(0.01)
        report(1)
    """
    tasks = [srun(rank, SLURM_STEP_TASKS_PER_NODE="2") for rank in (1, 0)]
    assert shares(tmp_path, script(tmp_path, REPORTS + source), tasks) == [(12, 2)]


@pytest.mark.slow
@pytest.mark.skipif(len(CORES) < 2, reason="it binds ranks to two cores")
def test_ranks_share_only_the_cores_that_they_are_bound_to_together(tmp_path):
    source = """
    os.sched_setaffinity(0, [int(os.environ["CORE"])])
    report(4)
    """
    step = {"SLURM_STEP_TASKS_PER_NODE": "3", "SLURM_NODEID": "0"}
    tasks = [srun(rank, CORE=str(CORES[rank > 0]), **step) for rank in range(3)]
    another_job = srun(3, CORE=str(CORES[0]), SLURM_STEP_ID="1")
    found = shares(tmp_path, script(tmp_path, REPORTS + source), [*tasks, another_job])
    assert found == [(6, 3), (6, 3), (12, 1), (12, 3)]


@pytest.mark.slow
@pytest.mark.skipif(len(CORES) < 2, reason="it binds ranks to two cores")
def test_cores_are_not_divided_twice_under_torchrun(tmp_path):
    source = f"""
    os.sched_setaffinity(0, [{CORES}[int(os.environ["LOCAL_RANK"])]])
    report(2)
    """
    assert shares(tmp_path, torchrun(tmp_path, REPORTS + source, 2)) == [(12, 2)] * 2


@pytest.mark.slow
def test_mp_spawn(tmp_path):
    source = """
    def rank(number, group):
        if group:
            store = f"file://{os.getcwd()}/store"
            torch.distributed.init_process_group("gloo", store, rank=number, world_size=2)
        report(2)

    import torch
    if __name__ == "__main__":
        for method, group in ("spawn", False), ("fork", True):
            os.mkdir(method)
            os.chdir(method)
            torch.multiprocessing.start_processes(rank, (group,), 2, start_method=method)
    """
    assert shares(tmp_path, script(tmp_path, REPORTS + source)) == [(6 * len(CORES), 2)] * 4


@pytest.mark.slow
def test_lightnings_launcher(tmp_path):
    if importlib.util.find_spec("lightning_fabric") is None:
        pytest.skip("Lightning is not installed")
    source = """
    import warnings
    warnings.simplefilter("ignore")
    from lightning_fabric import Fabric

    Fabric(accelerator="cpu", devices=2, strategy="ddp").launch()
    report(2)
    """
    assert shares(tmp_path, script(tmp_path, REPORTS + source)) == [(6 * len(CORES), 2)] * 2
