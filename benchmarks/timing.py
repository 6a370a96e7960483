"""The ways to time a stream of batches."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from benchmarks.bench import WrongError
from benchmarks.checking import Delivery, Touches

T = TypeVar("T")

Timer = Callable[[Iterator[Delivery], Touches, float], float]

TRAINER_STEP = 0.020


def steady_seconds(items: Iterator[T], use: Callable[[T], object], seconds: float) -> float:
    """Use items for about `seconds`, and return the exact time.

    The clock starts at the end of a warm-up that takes items as fast as they come. So a queue is
    no fuller at the start than at the end, and prefetched work is never free.
    """
    next(items)
    discard(items, seconds / 3)
    return _drain(items, use, seconds)


def steady_rate(batches: Iterator[Delivery], touches: Touches, seconds: float) -> float:
    """Real steps a second, with start-up left out."""
    _check_form(next(batches))
    elapsed = steady_seconds(batches, touches.touch, seconds)
    return touches.checked_steps() / elapsed


def mean_wait(batches: Iterator[Delivery], touches: Touches, seconds: float) -> float:
    """Milliseconds a batch for a trainer whose steps leave the CPU idle, with the touch."""
    _check_form(next(batches))
    discard(batches, seconds / 3)
    count, waits = round(2 * seconds / TRAINER_STEP), []
    for _ in range(count + count // 5):
        time.sleep(TRAINER_STEP)
        began = time.perf_counter()
        touches.touch(next(batches))
        waits.append(time.perf_counter() - began)
    touches.checked_steps()
    return 1000 * sum(waits[-count:]) / count


def pass_rate(batches: Iterator[Delivery], touches: Touches) -> float:
    """Real steps a second up to the last batch. A generator's start-up is on the clock."""
    began = ended = time.perf_counter()
    for batch in batches:
        touches.touch(batch)
        ended = time.perf_counter()
    return touches.checked_steps() / (ended - began)


def discard(items: Iterator[T], seconds: float) -> None:
    _drain(items, lambda _: None, seconds)


def _drain(items: Iterator[T], use: Callable[[T], object], seconds: float) -> float:
    began = time.perf_counter()
    for item in items:
        use(item)
        if (elapsed := time.perf_counter() - began) >= seconds:
            return elapsed
    raise WrongError("the batches ran out")


def _check_form(batch: Delivery) -> None:
    data = batch.data
    contiguous = data.is_contiguous() if hasattr(data, "is_contiguous") else data.flags.c_contiguous
    if not contiguous or tuple(data.shape[:2]) != tuple(batch.step.shape):
        raise WrongError(f"a batch of shape {data.shape} is not time-major and contiguous")
