"""ALOHA: a file per episode. Odd ones are compressed, as Mobile ALOHA does it."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import h5py
import numpy as np

CAMERAS = ("cam_high", "cam_left_wrist")


def write(folder: Path, lengths: Sequence[int], seed: int = 0) -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    episodes = []
    for number, length in enumerate(lengths):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            episodes.append(_write_episode(file, length, number % 2 == 1, rng))
    return episodes


def _write_episode(file, length, compress, rng):
    file.attrs.update(sim=False, compress=compress)
    steps = {}
    for key in ("action", "observations/qpos", "observations/qvel"):
        file[key] = rows = rng.normal(size=(length, 14)).astype(np.float32)
        steps[key.replace("observations", "obs")] = rows
    sizes = []
    for camera in CAMERAS:
        stored = frames = rng.integers(0, 256, (length, 24, 32, 3), np.uint8)
        if compress:
            files = [cv2.imencode(".jpg", it, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for it in frames]
            sizes.append([len(it) for it in files])
            stored = np.stack([np.pad(it.ravel(), (0, max(sizes[-1]) - len(it))) for it in files])
            frames = np.stack([cv2.imdecode(it, cv2.IMREAD_COLOR) for it in files])
        name = f"images/{camera}"
        file.create_dataset(f"observations/{name}", data=stored, chunks=(1, *stored.shape[1:]))
        steps[f"obs/{name}"] = frames.transpose(0, 3, 1, 2)
    if compress:
        file["compress_len"] = np.array(sizes, np.float32)
    return steps
