"""Runs the CUDA tests, a ResNet-50 beside DataLoader, scaling over cores and DALI, into one report.

It installs nothing and needs no network. Each part is a process with a time limit of its own.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_report import NO_DALI, PASSED, SKIPPED, Outcome, page
from gpu_wheels import ROOT, WHEELS, unpack_missing

TOTAL_SECONDS = 460  # With the time to stop the last part, under 8 minutes.
MACHINE_SECONDS = 90  # The first import of torch can be slow.
# A part's limit is its share of the time that is left, so what one doesn't use goes to the rest.
SHARES = {"tests": 4, "training": 3, "scaling": 3, "dali-tests": 1, "dali-speed": 1.5}
TESTS = {
    "cuda": ["test_cuda.py"],
    "cpu": ["test_cuda.py", "test_hand_over.py", "test_gpu_guest.py"],
}
NO_GPU = "**torch finds no CUDA GPU, so CUDA was not checked.** `--cpu` tries the rest without one."
ON_CPU = "**This ran on the CPU. It says nothing about CUDA or a GPU's speed.**"
SMALL = "**This ran at a small size, so its figures mean nothing.**"


def environment(site: Path, scratch: Path) -> dict[str, str]:
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(site)]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's plugins are not ours.
        "PYTEST_ADDOPTS": "",
        "TMPDIR": str(scratch),  # So that a part that is killed leaves no files.
    }
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not os.path.exists(torch.cached):
        # It may be read-only, and then each of some thirty processes would compile it anew.
        env["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    return env


def arguments_of(part: str, args: argparse.Namespace, limit: float) -> list[str]:
    device = "cpu" if args.cpu else "cuda"
    size = f"--size={'small' if args.small else 'full'}"
    if part.endswith("tests"):
        options = ["-p", "pytest_timeout", "-p", "no:cacheprovider", "--timeout=60", "--color=no"]
        names = TESTS[device] if part == "tests" else ["test_dali_cuda.py"]
        files = [f"tests/adapters/{name}" for name in names]
        # Unlike pytest's own summary, `-v` tells what has passed even if the part is cut short.
        return ["-m", "pytest", *options, "-v", "--tb=short", "-rfE", *files]
    if part == "training":
        options = [f"--device={device}", f"--deadline={time.time() + limit}"]
        return ["benchmarks/gpu_training.py", *options, *["--small"] * args.small]
    if part == "scaling":
        return ["benchmarks/scaling.py", size]
    if part == "dali-speed":
        return ["benchmarks/gpu_dali.py", f"--device={device}", size]
    return ["benchmarks/gpu_machine.py"]


def run(arguments: list[str], env: dict[str, str], limit: float) -> Outcome:
    started = time.monotonic()
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **streams)
        try:
            code = process.wait(limit)
            status = f"failed with exit status {code}" if code else PASSED
        except subprocess.TimeoutExpired:
            status = f"timed out after {limit:.0f} s"
            process.send_signal(signal.SIGINT)  # So that it prints its failures, or where it was.
            wait_briefly(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers too.
            wait_briefly(process)
        log.seek(0)
        return Outcome(status, time.monotonic() - started, log.read())


def wait_briefly(process: subprocess.Popen[bytes]) -> None:
    """One that is stuck in the driver may never end, and must not hold up the report."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(3)


def check(args: argparse.Namespace, scratch: Path) -> bool:
    notes = [ON_CPU] * args.cpu + [SMALL] * args.small
    deadline = time.monotonic() + TOTAL_SECONDS
    parts = [part for part in SHARES if part in args.parts]
    outcomes = {part: Outcome() for part in ("machine", *parts)}
    if unpacked := unpack_missing(args.wheels, scratch / "site"):
        notes.append(f"From gathered wheels: {', '.join(unpacked)}.")
    env = environment(scratch / "site", scratch)

    def run_part(part: str, limit: float) -> Outcome:
        args.report.write_text(page(notes, outcomes))  # In case this process is killed.
        print(f"{part}, for up to {limit:.0f} s", file=sys.stderr, flush=True)
        outcomes[part] = run(arguments_of(part, args, limit), env, limit)
        return outcomes[part]

    if (machine := run_part("machine", MACHINE_SECONDS)).status != PASSED:
        parts = []
    elif machine.records[0]["DALI"] != "installed":
        outcomes |= {part: Outcome(NO_DALI) for part in parts if part.startswith("dali")}
        parts = [part for part in parts if not part.startswith("dali")]
    on_gpu = [] if args.cpu else [part for part in parts if part != "scaling"]
    if on_gpu and machine.records[0]["GPUs"] == "none":
        notes.insert(0, NO_GPU)
        if args.gpu_optional:
            outcomes |= {part: Outcome(SKIPPED) for part in on_gpu}
        parts = [part for part in parts if args.gpu_optional and part not in on_gpu]
    for number, part in enumerate(parts):
        share = SHARES[part] / sum(SHARES[each] for each in parts[number:])
        run_part(part, args.limit or share * (deadline - time.monotonic()))
    args.report.write_text(report := page(notes, outcomes))
    print(f"{report}\nThe report is in {args.report}")
    return all(outcome.status in (PASSED, SKIPPED, NO_DALI) for outcome in outcomes.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    parser.add_argument("--wheels", type=Path, default=WHEELS, help="from `make gpu-wheels`")
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument(
        "--limit", type=float, help="seconds for each of those, in place of its own"
    )
    parser.add_argument("--cpu", action="store_true", help="try everything but CUDA")
    parser.add_argument("--small", action="store_true", help="only show that the parts run")
    parser.add_argument("--gpu-optional", action="store_true", help="skip what needs a missing GPU")
    args = parser.parse_args()
    args.report.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that the part ends too.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        sys.exit(not check(args, Path(scratch)))
