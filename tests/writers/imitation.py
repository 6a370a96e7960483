"""Rollouts as the `imitation` library saves them in an `.npz`."""

import numpy as np


def record(lengths, seed=0):
    random = np.random.default_rng(seed)
    rows = sum(lengths)
    return {
        "obs": random.normal(size=(rows + len(lengths), 3)).astype(np.float32),
        "acts": random.normal(size=(rows, 2)).astype(np.float32),
        "infos": np.array([{} for _ in range(rows)]),
        "terminal": np.arange(len(lengths)) % 2 == 0,
        "indices": np.cumsum(lengths[:-1]),
        "rews": random.normal(size=rows),
    }


def episodes_of(arrays):
    """Each episode with its T+1 observations."""
    cuts = arrays["indices"].astype(int)
    observations = np.split(arrays["obs"], cuts + np.arange(len(cuts)) + 1)
    parts = observations, np.split(arrays["acts"], cuts), np.split(arrays["rews"], cuts)
    return [
        {"obs/vector": obs, "action": acts, "reward": rews}
        for obs, acts, rews in zip(*parts, strict=True)
    ]


def write(folder, lengths, seed=0, *, save=np.savez_compressed):
    arrays = record(lengths, seed)
    folder.mkdir(parents=True, exist_ok=True)
    save(folder / "final.npz", **arrays)
    return [it | {"obs/vector": it["obs/vector"][:-1]} for it in episodes_of(arrays)]
