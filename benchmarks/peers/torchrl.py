"""TorchRL's replay buffer with its `SliceSampler`, over tensors in memory."""

from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer, SliceSampler, TensorStorage

from benchmarks.bench import cores
from benchmarks.checking import Delivery
from benchmarks.gathering import Windows, delivery


def deliveries(windows: Windows, prefetch: bool) -> Iterator[Delivery]:
    table, (steps, width, *_) = windows.table, windows.shape
    columns = {name: torch.from_numpy(it) for name, it in table.columns.items()}
    buffer = ReplayBuffer(
        storage=TensorStorage(TensorDict(columns, [table.steps])),
        sampler=SliceSampler(slice_len=steps, traj_key="episode", cache_values=True),
        batch_size=steps * width,
        prefetch=cores() if prefetch else None,
    )
    while True:
        batch = {}
        for name, flat in buffer.sample().items():
            dtype = windows.dtype if name == table.main else table.columns[name].dtype
            turned = flat.unflatten(0, (width, steps)).transpose(0, 1)
            batch[name] = torch.from_numpy(np.empty(turned.shape, dtype)).copy_(turned)
        yield delivery(batch, table)
