"""Prints the machine's facts as JSON, and fails if the GPU check can't import what it needs."""

import importlib
import importlib.util
import json
import os
import platform
import shutil
import sys

NEEDED = ("torch", "torchvision", "numpy", "PIL", "psutil", "pytest", "pytest_timeout", "asyncpipe")


def has_dali() -> bool:
    """Without importing it, so that a broken one fails only its own parts."""
    return all(map(importlib.util.find_spec, ("nvidia", "nvidia.dali")))


if __name__ == "__main__":
    try:
        torch, torchvision, *_ = map(importlib.import_module, NEEDED)
    except ImportError as error:
        sys.exit(
            f"{error}. {sys.executable} must have torch, torchvision, NumPy and Pillow. "
            "`make gpu-wheels` gathers the rest, on a machine with a network."
        )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    facts = {
        "GPUs": ", ".join(map(torch.cuda.get_device_name, range(count))) or "none",
        "Cores": len(os.sched_getaffinity(0)),
        "/dev/shm": f"{shutil.disk_usage('/dev/shm').total / 1e9:.1f} GB",
        "System": platform.platform(),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "torchvision": torchvision.__version__,
        "DALI": "installed" if has_dali() else "not installed",
    }
    print(json.dumps(facts))
