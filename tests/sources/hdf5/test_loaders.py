"""MoCapAct's transforms through both loaders, beside a plain loop over the files."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from seqloader import BatchSeqLoader, WindowLoader, open_episodes
from seqloader.transforms import Normalize, SampleWeights, Select
from tests.writers import mocapact

LENGTHS = [7, 1, 4, 5, 3, 9, 4, 2]
OBSERVABLES = ["walker/joints_vel", "walker/body_height"]
TRANSFORMS = [
    Select(OBSERVABLES),
    Normalize(actions=True),
    SampleWeights("advantage", temperature=2, max_weight=1.5),
]


def reference(folder, key, step):
    metrics = np.load(folder / "dataset_metrics.npz", allow_pickle=True)

    def scaled(row, name):
        return (row - metrics[f"{name}_mean"]) / (np.sqrt(metrics[f"{name}_var"]) + 1e-4)

    advantages = np.concatenate(list(metrics["advantages"].item().values()))
    offset = 2 * np.log(np.exp(advantages / 2).mean())
    with h5py.File(folder / "CMU_001_02.hdf5", locking=False) as file:
        rollout = file[key]
        seen = scaled(rollout["observations/proprioceptive"][step], "proprio")
        return (
            np.concatenate([seen[mocapact.INDICES[name]] for name in OBSERVABLES]),
            scaled(rollout["mean_actions"][step], "mean_act"),
            scaled(rollout["actions"][step - 1], "act") if step else np.zeros(3),
            min(np.exp((rollout["advantages"][step] - offset) / 2), 1.5),
        )


def streams(episodes, **options):
    return BatchSeqLoader(3, episodes, 4, **options)


def windows(episodes, **options):
    return WindowLoader(episodes, 4, min_steps=1, batch_size=5, **options)


@pytest.mark.parametrize(("make", "workers"), [(streams, 0), (windows, 0), (windows, 1)])
def test_every_step_equals_the_reference_at_chunk_and_episode_edges(tmp_path, make, workers):
    mocapact.write(tmp_path, LENGTHS)
    episodes = open_episodes(tmp_path)
    expected = {
        (number, step): reference(tmp_path, episode.entry.key, step)
        for number, episode in enumerate(episodes)
        for step in range(episode.length)
    }
    seen = set()
    with make(episodes, transforms=TRANSFORMS, epochs=1, workers=workers) as loader:
        for batch in loader:
            columns = batch.vector, batch.action, batch.prev_action, batch.extras["weight"]
            assert not any(column[~batch.mask].any() for column in columns)
            for at in map(tuple, batch.mask.nonzero().tolist()):
                seen.add(place := (int(batch.episode[at]), int(batch.step[at])))
                for column, wanted in zip(columns, expected[place], strict=True):
                    assert_allclose(column[at], wanted, rtol=1e-5, atol=1e-6)
    assert seen == expected.keys()


def test_upsampling_repeats_each_window_of_a_snippet(tmp_path):
    mocapact.write(tmp_path, LENGTHS)
    episodes = open_episodes(tmp_path, upsample=True, max_clip_len=42)
    with WindowLoader(episodes, 4, min_steps=2, batch_size=16, epochs=1, workers=0) as loader:
        drawn = np.concatenate([batch.episode[0] for batch in loader])
    visits = [5] * 4 + [2] * 4
    starts = [times * (length - 2 + 1) for times, length in zip(visits, LENGTHS, strict=True)]
    assert np.bincount(drawn).tolist() == starts
