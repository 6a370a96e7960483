"""Minari: chunked vector episodes. Even ones terminate, and odd ones are truncated."""

import json
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np


def write(folder: Path, lengths: Sequence[int], seed: int = 0) -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(seed)
    (folder / "data").mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "data" / "main_data.hdf5", "w", track_order=True) as file:
        episodes = [_write_episode(file, *numbered, rng) for numbered in enumerate(lengths)]
    metadata = {
        "dataset_id": "cartpole/random-v0",
        "data_format": "hdf5",
        "total_episodes": len(lengths),
        "total_steps": int(sum(lengths)),
        "action_space": json.dumps({"type": "Discrete", "dtype": "int64", "start": 0, "n": 2}),
    }
    (folder / "data" / "metadata.json").write_text(json.dumps(metadata))
    return episodes


def _write_episode(file, number, length, rng):
    last = np.arange(length) == length - 1
    columns = {
        "observations": rng.normal(size=(length + 1, 4)).astype(np.float32),
        "actions": rng.integers(0, 2, length),
        "rewards": rng.random(length),
        "terminations": last & (number % 2 == 0),
        "truncations": last & (number % 2 == 1),
        "infos/success": rng.random(length + 1) < 0.5,
    }
    group = file.create_group(f"episode_{number}")
    group.attrs.update(id=number, seed=number + 100, total_steps=length)
    for name, rows in columns.items():
        group.create_dataset(name, data=rows, chunks=True, maxshape=(None, *rows.shape[1:]))
    return {
        "obs/vector": columns["observations"][:-1],
        "action": columns["actions"],
        "reward": columns["rewards"],
        "extras/infos/success": columns["infos/success"][:-1],
    }
