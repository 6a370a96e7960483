"""torch's DataLoader, over a dataset whose items are whole batches."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from benchmarks.bench import cores
from benchmarks.checking import Delivery
from benchmarks.gathering import Windows, delivery


class _Batches(Dataset[dict[str, Any]]):
    def __init__(self, windows: Windows, pinned: bool, threads: bool) -> None:
        self._windows, self._pinned, self._threads = windows, pinned, threads

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The small arrays stay numpy, as each tensor from a worker costs a file descriptor."""
        windows, out = self._windows, self._allocate()
        if not self._threads:
            return {**windows.fill(index, out.numpy()), windows.table.main: out}
        rows, stored = windows.rows(index), windows.table.columns[windows.table.main]
        for column, start in enumerate(rows[0]):
            out[:, column] = torch.from_numpy(stored[start : start + len(rows)])
        return {**windows.small_columns(rows), windows.table.main: out}

    def _allocate(self) -> torch.Tensor:
        """In the memory where the batch is needed, so that it is not copied again."""
        shape, dtype = self._windows.shape, getattr(torch, self._windows.dtype)
        if get_worker_info():  # as torch's own collate does
            shared: Any = torch.UntypedStorage
            storage = shared._new_shared(math.prod(shape) * dtype.itemsize)
            return torch.empty(0, dtype=dtype).set_(storage).view(shape)
        if self._pinned:
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        return torch.from_numpy(np.empty(shape, self._windows.dtype))  # fewer page faults


def loader(
    windows: Windows, workers: bool, pinned: bool = False, threads: bool = False
) -> DataLoader[dict[str, Any]]:
    """With `threads`, torch copies on all cores. Otherwise numpy does, on one."""
    batches = _Batches(windows, pinned, threads)
    count = cores() if workers else 0
    return DataLoader(
        batches, None, num_workers=count, collate_fn=dict, pin_memory=pinned and workers
    )


def deliveries(
    windows: Windows, workers: bool = False, threads: bool = False
) -> Iterator[Delivery]:
    return (delivery(it, windows.table) for it in loader(windows, workers, threads=threads))
