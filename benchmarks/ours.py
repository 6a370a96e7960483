"""seqloader as a trainer drives it, with its defaults wherever a workload names no setting."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.bench import BATCH, STEPS, STREAMS, WrongError
from benchmarks.checking import Delivery, Touches, check_batch
from benchmarks.data.minerl import MineRL
from benchmarks.table import Table
from benchmarks.timing import Timer, discard, pass_rate, steady_rate
from seqloader import Batch, BatchSeqLoader, WindowLoader

AnyLoader = BatchSeqLoader | WindowLoader

_STATE_SIZE = 512
_CHECKED_IN_FULL = 4


def streams(names: Any, envs: int = STREAMS, steps: int = STEPS, **options: Any) -> BatchSeqLoader:
    """Batches of 4, with an LSTM's state carried, which no peer does."""
    model = torch.nn.LSTM(1, _STATE_SIZE, device=options.get("device"))
    return BatchSeqLoader(envs, names, steps, model, batch_size=BATCH, **options)


def main_job(data: MineRL, dtype: str = "float32", **options: Any) -> BatchSeqLoader:
    """As float32 it has the three flips, and as uint8 no transforms."""
    if dtype == "uint8":
        options = {"image_dtype": torch.uint8, "transforms": []} | options
    return streams(options.pop("names", data.folder), codebook=data.centers, **options)


def batches(loader: AnyLoader) -> Iterator[Batch]:
    """Asking for the next one pays for `put_back`, `get_batch` and building `hidden`."""
    for batch in loader:
        hidden = batch.hidden
        yield batch
        del batch
        loader.put_back(hidden)


def delivery(batch: Batch) -> Delivery:
    tensors = batch.vector if batch.screen is None else batch.screen, batch.episode, batch.step
    return Delivery(*(it.numpy() if it.is_cpu else it for it in tensors))


def steady(
    loader: AnyLoader, table: Table, seconds: float, flips: bool = False, timer: Timer = steady_rate
) -> float:
    """Time a warm loader, then check that nothing was decoded, and a few batches in full."""
    with loader:
        next(deliveries := map(delivery, batches(loader)))
        discard(deliveries, seconds)  # workers map their files, as the peers' are beforehand
        figure = timer(deliveries, Touches(table, flips), seconds)
        if (hits := loader.stats().cache_hit_rate) is not None and hits < 1:
            raise WrongError(f"the cache was not warm: {hits:.1%} of the chunks came from it")
        for _ in range(_CHECKED_IN_FULL):
            check_batch(loader.get_batch(), table, flips)
    return figure


def fill_cache(names: Any, cache: Path) -> None:
    """One pass, which fills the cache or brings it back into memory."""
    plain: dict[str, Any] = {"transforms": [], "codebook": None, "image_dtype": torch.uint8}
    with BatchSeqLoader(STREAMS, names, STEPS, epochs=1, cache=cache, workers=0, **plain) as loader:
        for _ in loader:
            pass


def first_pass(
    make: Callable[[], BatchSeqLoader], table: Table, steps: int, flips: bool, keep: bool = True
) -> float:
    """Steps a second, from making the loader to its last batch.

    With `keep`, a few batches are held, to be checked in full once the clock has stopped.
    """
    kept: list[Batch] = []
    gap = max(1, steps // (STEPS * BATCH * _CHECKED_IN_FULL))

    def run() -> Iterator[Delivery]:
        with make() as loader:
            for number, batch in enumerate(batches(loader)):
                if keep and number % gap == 0:
                    kept.append(batch)
                yield delivery(batch)

    rate = pass_rate(run(), touches := Touches(table, flips))
    touches.check_one_pass(steps)
    for batch in kept:
        check_batch(batch, table, flips)
    return rate
