"""Grain, over a source whose items are whole batches."""

from collections.abc import Iterator

import grain

from benchmarks.bench import cores
from benchmarks.checking import Delivery
from benchmarks.gathering import Windows, delivery


def deliveries(windows: Windows, threads: bool) -> Iterator[Delivery]:
    """Threads are enough to use all cores, as numpy lets go of the GIL while it copies."""
    count = cores() if threads else 0
    options = grain.ReadOptions(num_threads=count, prefetch_buffer_size=count)
    batches = grain.MapDataset.source(windows).to_iter_dataset(options)
    return (delivery(batch, windows.table) for batch in batches)
