"""Telling time spent on the disk from time spent on, or waiting for, a core."""

import os
import time
from contextlib import suppress

_NEGLIGIBLE = 0.1  # a share of the time for which asking the scheduler is not worth its cost


class Stopwatch:
    """Belongs to the thread that makes it."""

    def __init__(self) -> None:
        self._schedstat: int | None = None
        with suppress(OSError):
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._queued = self._total_queued()
        self.start()

    def start(self) -> None:
        self._wall, self._running = time.perf_counter(), time.thread_time()

    def stop(self) -> tuple[float, float]:
        """The seconds since `start`, and for how many of them at least the thread was blocked."""
        wall = time.perf_counter() - self._wall
        away = wall - (time.thread_time() - self._running)
        if away < _NEGLIGIBLE * wall:
            return wall, 0.0
        before, self._queued = self._queued, self._total_queued()
        return wall, max(0.0, away - (self._queued - before))

    def close(self) -> None:
        if self._schedstat is not None:
            os.close(self._schedstat)
        self._schedstat = None

    def _total_queued(self) -> float:
        if self._schedstat is not None:
            with suppress(OSError):
                return int(os.pread(self._schedstat, 80, 0).split()[1]) / 1e9
        return 0.0
