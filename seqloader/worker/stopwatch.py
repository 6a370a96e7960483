"""Telling time spent on the disk from time spent on, or waiting for, a core."""

import os
import time
from contextlib import suppress


class Stopwatch:
    """Belongs to the thread that makes it."""

    def __init__(self) -> None:
        self._schedstat: int | None = None
        with suppress(OSError):
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._started = self._now()

    def start(self) -> None:
        self._started = self._now()

    def stop(self) -> tuple[float, float]:
        """The seconds since `start`, and how many of them the thread was blocked for."""
        wall, runnable = self._now()
        wall -= self._started[0]
        return wall, max(0.0, wall - (runnable - self._started[1]))

    def close(self) -> None:
        if self._schedstat is not None:
            os.close(self._schedstat)
        self._schedstat = None

    def _now(self) -> tuple[float, float]:
        queued = 0
        if self._schedstat is not None:
            with suppress(OSError):
                queued = int(os.pread(self._schedstat, 80, 0).split()[1])
        return time.perf_counter(), time.thread_time() + queued / 1e9
