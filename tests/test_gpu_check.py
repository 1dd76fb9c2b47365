"""`make gpu-check` and `make gpu-wheels`, with everything but CUDA."""

import importlib
import os
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest
from helpers import ROOT

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it sets CPU affinity"),
    pytest.mark.timeout(500),
]

WITHOUT_DALI = "--parts tests training scaling"


def make(target, *settings, **variables):
    command = ["make", target, f"PYTHON={sys.executable}", *settings]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture
def check(tmp_path):
    """A function that runs it with the wheels in `tmp_path`: whether it passed, and its report."""

    def check(options="", **variables):
        report = tmp_path / "out" / "report.md"
        done = make(
            "gpu-check", f"REPORT={report}", f"ARGS=--wheels {tmp_path} {options}", **variables
        )
        return done.returncode == 0, report.read_text()

    return check


def write_wheel(folder, name, source="", padding=0):
    name = name.replace("-", "_")
    with zipfile.ZipFile(folder / f"{name}-9999-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr("padding", bytes(padding))
        info = f"{name}-9999.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 9999\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")


def results(report):
    parts = "machine|tests|training|scaling|dali-tests|dali-speed"
    return dict(re.findall(rf"^\| ({parts}) \| ([^|]+) \|", report, re.M))


@pytest.mark.slow
def test_every_part_runs_on_the_cpu(check):
    passed, report = check(f"--cpu --small {WITHOUT_DALI}")
    assert passed, report
    assert results(report) == dict.fromkeys(["machine", "tests", "training", "scaling"], "passed")
    assert "This ran on the CPU" in report
    assert re.search(r"test_cuda.py \| 0 \| 0 \| 0 \| [1-9]", report)
    assert re.search(r"test_hand_over.py \| [1-9]\d* \| 0 \| 0 \| 0", report)
    cores = [n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))]
    for first in ["JPEGs", "Ready arrays", *cores]:
        assert f"\n| {first} | asyncpipe |" in report
        assert f"\n| {first} | DataLoader, num_workers=" in report


@pytest.mark.slow
def test_dalis_parts_run_on_the_cpu(check):
    importlib.import_module("dali_graphs")  # It skips, or fails in CI, without DALI.
    passed, report = check("--cpu --small --parts dali-tests dali-speed")
    assert passed, report
    assert results(report) == dict.fromkeys(["machine", "dali-tests", "dali-speed"], "passed")
    assert re.search(r"test_dali_cuda.py \| [1-9]\d* \| 0 \| 0 \| [1-9]", report)
    assert re.search(r"\| ap.decoders.image.* \| [1-9].*\n.*\| DALI .* on the CPU \| [1-9]", report)


def test_without_dali_its_parts_are_reported_as_not_run(check, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['nvidia.dali'] = None")
    passed, report = check("--cpu --parts dali-tests dali-speed", PYTHONPATH=str(tmp_path))
    assert passed, report
    assert list(results(report).values()) == ["passed", *["not run: DALI is not installed"] * 2]


def test_with_no_gpu_it_says_so_and_fails(check):
    passed, report = check()
    assert not passed
    assert "torch finds no CUDA GPU" in report
    assert [each.partition(":")[0] for each in results(report).values()] == [
        "passed",
        *["not run"] * 5,
    ]


def test_the_gpu_can_be_optional(check):
    passed, report = check("--gpu-optional --parts training")
    assert (passed, results(report)) == (True, {"machine": "passed", "training": "skipped"})


def test_parts_that_run_out_of_time_still_leave_a_report(check):
    passed, report = check(f"--cpu --limit 0.001 {WITHOUT_DALI}")
    assert not passed
    assert list(results(report).values()) == ["passed", *["timed out after 0 s"] * 3]


def test_a_failure_is_logged_and_only_missing_packages_come_from_wheels(check, tmp_path):
    write_wheel(tmp_path, "numpy", "raise SystemExit('the wrong NumPy')")
    write_wheel(tmp_path, "lacking", "raise SystemExit('imported from a wheel')")
    passed, report = check("--cpu --small --parts tests", PYTEST_PLUGINS="lacking")
    assert not passed
    assert list(results(report).values()) == ["passed", "failed with exit status 1"]
    assert "From gathered wheels: lacking 9999." in report
    assert "imported from a wheel" in report.partition("## Log of tests")[2]


def test_a_missing_package_names_the_way_out(check, tmp_path):
    (tmp_path / "psutil.py").write_text("raise ImportError('No psutil')")
    passed, report = check("--cpu", PYTHONPATH=str(tmp_path))
    assert (passed, results(report)["tests"]) == (False, "not run")
    assert re.search("No psutil.*make gpu-wheels", report)


def test_wheels_are_gathered_up_to_fifty_megabytes(tmp_path):
    def gather():
        offline = {
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(tmp_path),
            "PIP_CONFIG_FILE": os.devnull,
        }
        return make("gpu-wheels", f"ARGS=--wheels {folder}", **offline)

    def gathered():
        return {wheel.name.partition("-")[0] for wheel in folder.iterdir()}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = {each.partition(">")[0].replace("-", "_") for each in project["dependencies"]}
    names -= {"torch", "numpy"}
    names |= {"psutil", "pytest", "pytest_timeout"}
    for name in names:
        write_wheel(tmp_path, name)
    (folder := tmp_path / "wheels").mkdir()
    write_wheel(folder, "stale")
    assert (gather().returncode, gathered()) == (0, names)
    write_wheel(tmp_path, "uvloop", padding=50_000_000)
    refused = gather()
    assert (refused.returncode != 0, gathered()) == (True, names)
    assert "may take 50" in refused.stderr
