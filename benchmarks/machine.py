"""What a run's figures depend on."""

import os
import platform
import re
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.bench import Bench, cores

_PACKAGES = "seqloader torch numpy av h5py pyzmq isal lz4 torchrl grain ale-py"
_MINERL_PACKAGES = "minerl torch numpy opencv-python-headless"


def describe(bench: Bench, repeats: int) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    full = bench.scale.name == "full"
    setting = {
        "Machine": f"{cores()} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Linux {platform.release()}, load {os.getloadavg()[0]:.1f} at the start",
        "Packages": f"Python {platform.python_version()}, {_versions(_PACKAGES)}",
        "MineRL data": "given with --data" if bench.minerl else "generated",
        "Run": f"{date.today()}, {repeats} repeat(s), "
        + ("full size" if full else "reduced sizes, so these are not the targets' workloads"),
    }
    if bench.minerl_python and bench.minerl_python.exists():
        sites = bench.minerl_python.parents[1].glob("lib/python*/site-packages")
        setting["minerl's environment"] = _versions(_MINERL_PACKAGES, path=list(map(str, sites)))
    return setting


def _versions(names: str, **where: list[str]) -> str:
    found = []
    for name in names.split():
        with suppress(StopIteration):
            package = next(iter(metadata.distributions(name=name, **where)))  # type: ignore[call-overload]
            found.append(f"{name} {package.version}")
    return ", ".join(found)
