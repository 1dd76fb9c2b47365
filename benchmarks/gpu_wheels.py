"""Gathers what the GPU check needs beyond torch, torchvision, NumPy and Pillow, as wheels."""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".gpu-wheels"
MAX_BYTES = 50_000_000
PRESENT = ("torch", "numpy")
FOR_THE_TESTS = ("psutil", "pytest", "pytest-timeout")
# pip takes only the tags that it is given. torch itself needs glibc 2.28.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 29))]


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    own = [each for each in project["dependencies"] if re.split(r"\W", each)[0] not in PRESENT]
    return [*own, *FOR_THE_TESTS]


def gather(folder: Path, python_version: str) -> None:
    """Replaces the wheels in `folder`, unless it fails."""
    target = [f"--python-version={python_version}", "--implementation=cp", "--only-binary=:all:"]
    target += [f"--platform={platform}" for platform in PLATFORMS]
    with tempfile.TemporaryDirectory() as fresh:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", fresh]
        if subprocess.run([*pip, *target, *requirements()]).returncode:
            sys.exit("pip could not gather the wheels.")
        wheels = list(Path(fresh).glob("*.whl"))
        size = sum(wheel.stat().st_size for wheel in wheels)
        if size > MAX_BYTES:
            sys.exit(f"The wheels take {size / 1e6:.1f} MB, and may take {MAX_BYTES / 1e6:.0f}.")
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in wheels:
            shutil.move(wheel, folder)
    print(f"{len(wheels)} wheels, {size / 1e6:.1f} MB, are in {folder}")


def unpack_missing(folder: Path, site: Path) -> list[str]:
    """Unpacks the wheels of the packages that this Python lacks, and returns their names."""
    unpacked = []
    for wheel in sorted(folder.glob("*.whl")):
        name, version, *_ = wheel.name.split("-")
        if not any(importlib.metadata.distributions(name=name)):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
            unpacked.append(f"{name} {version}")
    return unpacked


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=WHEELS, help="the folder to fill")
    parser.add_argument("--python-version", default="3.12", help="that of the GPU's machine")
    args = parser.parse_args()
    gather(args.wheels, args.python_version)
