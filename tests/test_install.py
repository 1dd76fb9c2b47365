"""The project as a new user meets it: installed from a wheel or a git URL, and the demo."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from helpers import ROOT

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that no earlier build's leftovers can stand in for a missing file."""
    copy = tmp_path / "checkout"
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=leftovers)
    return copy


def check_install(requirement, folder):
    """Install into a new environment that borrows only the dependencies, and run the README."""
    venv.create(folder / "env", symlinks=True)  # A copy of conda's Python loses its libraries.
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(folder / "checkout")

    assert "peek" in run(folder / "env/bin/asyncpipe", "--help", cwd=folder)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (folder / "first.py").write_text(example + "print(ap.__file__)\n")
    assert run(python, "-W", "error", "first.py", cwd=folder).splitlines() == [
        "epoch 0: 16 batches",
        "epoch 1: 16 batches",
        str(packages / "asyncpipe/__init__.py"),
    ]


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        os.path.relpath(os.path.join(folder, name), checkout)
        for folder, _, names in os.walk(checkout / "asyncpipe", followlinks=True)
        for name in names
    }
    assert shipped == sources > {"asyncpipe/py.typed", "asyncpipe/adapters/torch/dataset.py"}
    check_install(wheel, tmp_path)


@pytest.mark.slow
def test_a_git_url(checkout, tmp_path):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *command)
    check_install(f"git+file://{checkout}", tmp_path)


@pytest.mark.slow
def test_the_demo_learns():
    output = run(sys.executable, ROOT / "examples/demo.py")
    assert re.search(r"at [\d,]+ samples/s", output)
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) > 90


@pytest.mark.slow
def test_the_demo_takes_a_users_shards_and_explains_a_wrong_url(tmp_path):
    demo = [sys.executable, ROOT / "examples/demo.py"]
    run(sys.executable, ROOT / "examples/shards.py", "digits", tmp_path)
    assert "held-out accuracy" in run(*demo, f"{tmp_path}/digits-{{0000..0003}}.tar")
    failed = subprocess.run([*demo, tmp_path / "*.tgz"], capture_output=True, text=True)
    assert failed.returncode == 1
    assert "No files match" in failed.stderr
    assert "Traceback" not in failed.stderr
