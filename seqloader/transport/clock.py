"""A clock for time-outs."""

import time

_LONGEST_STEP = 1.0


class Clock:
    """Counts only time that somebody was watching.

    A process that was suspended, or a trainer that was away, must not conclude on waking that
    everyone else has been silent for an hour.
    """

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, _LONGEST_STEP)
        return self._seconds
