"""robomimic: one file of demos with next observations. Every third demo is in the `valid` split."""

import json
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np


def write(folder: Path, lengths: Sequence[int], seed: int = 0) -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "image.hdf5", "w") as file:
        data = file.create_group("data")
        data.attrs["total"] = sum(lengths)
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {}})
        episodes = [
            _write_demo(data.create_group(f"demo_{number}"), length, rng)
            for number, length in enumerate(lengths)
        ]
        names = np.array([f"demo_{number}" for number in range(len(lengths))], "S")
        file["mask/train"], file["mask/valid"] = np.delete(names, np.s_[2::3]), names[2::3]
    return episodes


def _write_demo(demo, length, rng):
    observations = {
        "agentview_image": rng.integers(0, 256, (length + 1, 12, 16, 3), np.uint8),
        "object": rng.normal(size=(length + 1, 10)),
        "robot0_eef_pos": rng.normal(size=(length + 1, 3)),
        "robot0_eye_in_hand_image": rng.integers(0, 256, (length + 1, 12, 16, 3), np.uint8),
    }
    success = np.arange(length) >= length - 3
    steps = {"action": rng.uniform(-1, 1, (length, 7)), "reward": success.astype(float)}
    demo.attrs["num_samples"] = length
    demo["actions"], demo["rewards"] = steps["action"], steps["reward"]
    demo["dones"], demo["states"] = success.astype(int), rng.normal(size=(length, 32))
    for name, rows in observations.items():
        demo[f"obs/{name}"], demo[f"next_obs/{name}"] = rows[:-1], rows[1:]
        steps[f"obs/{name}"] = rows[:-1].transpose(0, 3, 1, 2) if rows.ndim == 4 else rows[:-1]
    return steps
