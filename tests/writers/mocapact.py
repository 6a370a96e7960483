"""MoCapAct: a file per clip, two snippets a clip, and the metrics file beside them.

Every snippet has the same number of rollouts, as in the real files: the most, up to four, that
divides the number of episodes.
"""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

WIDTHS = {
    "walker/joints_pos": 5,
    "walker/body_height": 1,
    "walker/joints_vel": 5,
    "walker/reference_rel_bodies_pos_local": 6,
}
INDICES = dict(
    zip(
        WIDTHS,
        np.split(np.arange(sum(WIDTHS.values())), np.cumsum(list(WIDTHS.values()))[:-1]),
        strict=True,
    )
)
REF_STEPS = [1, 2, 3, 4, 5]


def write(folder: Path, lengths: Sequence[int], seed: int = 0) -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    count = next(it for it in (4, 3, 2, 1) if len(lengths) % it == 0)
    rollouts = [_rollout(rng, length) for length in lengths]
    snippets = {}
    for number, first in enumerate(range(0, len(lengths), count)):
        name = f"CMU_{number // 2 + 1:03}_02-" + ("0-82", "49-259")[number % 2]
        snippets[name] = rollouts[first : first + count]
        with h5py.File(folder / f"{name.partition('-')[0]}.hdf5", "wa"[number % 2]) as file:
            _write_snippet(file, name, snippets[name])
    _write_metrics(folder / "dataset_metrics.npz", snippets, rng)
    return [_steps(rollout) for rollout in rollouts]


def _rollout(rng, length):
    width = sum(WIDTHS.values())
    mean_actions = rng.uniform(-0.8, 0.8, (length, 3))
    columns = {
        "observations/proprioceptive": rng.normal(np.arange(width), 2, (length + 1, width)),
        "actions": mean_actions + rng.normal(0, 0.1, (length, 3)),
        "mean_actions": mean_actions,
        "rewards": rng.random(length),
        "values": rng.normal(10, 2, length),
        "advantages": rng.normal(0, 1, length),
    }
    return {name: column.astype(np.float32) for name, column in columns.items()}


def _steps(rollout):
    seen = rollout["observations/proprioceptive"][:-1]
    return {f"obs/{name}": seen[:, columns] for name, columns in INDICES.items()} | {
        "action": rollout["mean_actions"],
        "executed_action": rollout["actions"],
        "reward": rollout["rewards"],
        "extras/value": rollout["values"],
        "extras/advantage": rollout["advantages"],
    }


def _write_snippet(file, name, rollouts):
    starts = (len(rollouts) + 1) // 2
    if "ref_steps" not in file:
        file["ref_steps"] = REF_STEPS
        file["n_start_rollouts"], file["n_rsi_rollouts"] = starts, len(rollouts) - starts
        for observable, columns in INDICES.items():
            file[f"observable_indices/{observable}"] = columns
    for number, rollout in enumerate(rollouts):
        for key, column in rollout.items():
            file[f"{name}/{number}/{key}"] = column
    file[f"{name}/early_termination"] = np.arange(len(rollouts)) % 2 == 1
    for kind, own in (("start", rollouts[:starts]), ("rsi", rollouts[starts:])):
        file[f"{name}/{kind}_metrics/episode_lengths"] = [len(it["rewards"]) for it in own]
        file[f"{name}/{kind}_metrics/episode_returns"] = [it["rewards"].sum() for it in own]


def _write_metrics(path, snippets, rng):
    def joined(key, rollouts):
        return np.concatenate([rollout[key] for rollout in rollouts])

    rollouts = [rollout for own in snippets.values() for rollout in own]
    count = sum(len(rollout["rewards"]) + 1 for rollout in rollouts)
    metrics = {"count": count, "snippet_returns": {it: np.float64(rng.random()) for it in snippets}}
    keys = {"proprio": "observations/proprioceptive", "act": "actions", "mean_act": "mean_actions"}
    for name, key in keys.items():
        metrics[f"{name}_mean"] = mean = joined(key, rollouts).sum(0) / count
        metrics[f"{name}_var"] = (joined(key, rollouts) ** 2).sum(0) / count - mean**2
    for key in ("values", "advantages"):
        metrics[key] = {name: joined(key, own) for name, own in snippets.items()}
    np.savez(path, **metrics)
