"""Atari replay as downloaded: `Breakout/1/replay_logs/$store$_COLUMN_ckpt.N.gz`."""

import gzip
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

Steps = dict[str, np.ndarray]

PADDING = 3
FILES = 3


def write(folder: Path, lengths: Sequence[int], seed: int = 0) -> list[Steps]:
    """Up to three dumps of one buffer. All but the first have wrapped around."""
    rng = np.random.default_rng(seed)
    episodes = [episode(rng, length) for length in lengths]
    added = 0
    for number, part in enumerate(np.array_split(range(len(episodes)), min(FILES, len(episodes)))):
        rows = sum(lengths[i] + PADDING for i in part)
        buffer = CircularBuffer(rows if added else rows + 5)
        buffer.add_count = added
        for i in part:
            buffer.add_episode(episodes[i])
        buffer.save(Path(folder, "Breakout", "1", "replay_logs"), number)
        added = buffer.add_count
    return episodes


def episode(rng, length, frame=(84, 84), actions=4) -> Steps:
    """Frames are a flat colour under a row of noise, so that they pack well and all differ."""
    frames = np.empty((length, 1, *frame), np.uint8)
    frames[:] = rng.integers(1, 256, (length, 1, 1, 1))
    frames[:, 0, 0] = rng.integers(1, 256, (length, frame[1]))
    return {
        "obs/screen": frames,
        "action": rng.integers(0, actions, length, np.int32),
        "reward": rng.integers(-1, 2, length).astype(np.float32),
    }


class CircularBuffer:
    """Stores rows as Dopamine's replay buffer does."""

    def __init__(self, capacity, frame=(84, 84), padding=PADDING):
        self.add_count, self.padding = 0, padding
        self.store = {
            "observation": np.zeros((capacity, *frame), np.uint8),
            "action": np.zeros(capacity, np.int32),
            "reward": np.zeros(capacity, np.float32),
            "terminal": np.zeros(capacity, np.uint8),
        }

    def add(self, *row):
        for column, value in zip(self.store.values(), row, strict=True):
            column[self.add_count % len(column)] = value
        self.add_count += 1

    def add_episode(self, steps, terminated=True):
        for _ in range(self.padding):
            self.add(0, 0, 0, 0)
        for t, action in enumerate(steps["action"]):
            last = t == len(steps["action"]) - 1
            self.add(steps["obs/screen"][t, 0], action, steps["reward"][t], last and terminated)

    def save(self, folder, number):
        for name, column in self.store.items():
            save(folder / f"$store$_{name}_ckpt.{number}.gz", column)
        cursor = self.add_count + np.arange(-1, 4)
        save(folder / f"add_count_ckpt.{number}.gz", np.array(self.add_count))
        save(folder / f"invalid_range_ckpt.{number}.gz", cursor % len(self.store["action"]))


def save_short(folder, number, columns):
    """Under the short names, `COLUMN_N.gz`, with no counter."""
    for name, column in columns.items():
        save(folder / f"{name}_{number}.gz", column)


def save(path, array):
    data = io.BytesIO()
    np.save(data, array)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data.getvalue(), 1, mtime=0))
