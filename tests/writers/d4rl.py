"""D4RL: one flat, compressed file. Even episodes end in a terminal, and odd ones in a time-out."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np


def write(folder: Path, lengths: Sequence[int], seed: int = 0) -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    episodes = [_episode(length, number % 2 == 0, rng) for number, length in enumerate(lengths)]
    with h5py.File(folder / "hopper_medium-v2.hdf5", "w") as file:
        for key in episodes[0]:
            rows = np.concatenate([episode[key] for episode in episodes])
            file.create_dataset(key, data=rows, compression="gzip")
        file["metadata/algorithm"] = "SAC"
        file["metadata/policy/fc0/weight"] = rng.normal(size=(8, 11))
    return [
        {
            "obs/vector": episode["observations"],
            "action": episode["actions"],
            "reward": episode["rewards"],
            "extras/infos/qpos": episode["infos/qpos"],
        }
        for episode in episodes
    ]


def _episode(length, terminates, rng):
    observations = rng.normal(size=(length + 1, 11)).astype(np.float32)
    last = np.arange(length) == length - 1
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": rng.uniform(-1, 1, (length, 3)).astype(np.float32),
        "rewards": rng.random(length, np.float32),
        "terminals": last & terminates,
        "timeouts": last & (not terminates),
        "infos/qpos": rng.normal(size=(length, 6)),
    }
