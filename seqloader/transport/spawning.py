"""What all of our child processes have in common."""

import os
import sys
from pathlib import Path

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def environment() -> dict[str, str]:
    """A child imports what this process would, and computes on one thread."""
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    return {
        **os.environ,
        **dict.fromkeys(_THREAD_LIMITS, "1"),
        "PYTHONPATH": paths,
        "PYTHONSAFEPATH": "1",
    }


def cause_of_death(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
