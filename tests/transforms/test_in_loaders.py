"""The transforms together, as each loader serves them."""

import numpy as np
import pytest
import torch

from seqloader import BatchSeqLoader, WindowLoader
from seqloader.transforms import (
    ClipReward,
    DiscreteActions,
    Mirror,
    NextObs,
    NStepReturn,
    PrevReward,
    RandomShift,
)

LENGTHS, STACK, N = [1, 4, 5, 11], 3, 2
LOADERS = {
    "pad": lambda names, **options: BatchSeqLoader(2, names, 4, **options),
    "pack": lambda names, **options: BatchSeqLoader(2, names, 4, tail="pack", **options),
    "windows": lambda names, **options: WindowLoader(
        names, 3, batch_size=4, min_steps=1, burn_in=2, **options
    ),
}


def episode(length):
    random = np.random.default_rng(length)
    return {
        "obs": random.integers(1, 256, (length + 1, 1, 5, 5), np.uint8),
        "action": {name: random.integers(0, 2, length) for name in ("left", "right")},
        "reward": random.normal(size=length),
    }


def stacked(images, step):
    return np.concatenate([images[max(t, 0)] * (t >= 0) for t in range(step + 1 - STACK, step + 1)])


@pytest.mark.parametrize("kind", LOADERS)
def test_every_step_equals_a_plain_loop_at_chunk_and_episode_edges(kind):
    episodes, seen = [episode(length) for length in LENGTHS], set()
    transforms = [NextObs(N), ClipReward(), NStepReturn(N, 0.5), PrevReward()]
    transforms += [Mirror(probability=1)]
    options = {"transforms": transforms, "frame_stack": STACK, "epochs": 1, "workers": 0}
    with LOADERS[kind](episodes, **options) as loader:
        batches = list(loader)
    for batch in batches:
        for at in map(tuple, batch.mask.nonzero().tolist()):
            number, t = int(batch.episode[at]), int(batch.step[at])
            stored, length = episodes[number], LENGTHS[number]
            images, signs = stored["obs"][..., ::-1], np.sign(stored["reward"])
            following = stacked(images, min(t + N, length))
            assert np.array_equal(batch.screen[at], stacked(images, t))
            assert np.array_equal(batch.extras["next_obs"]["screen"][at], following)
            assert batch.extras["return_n"][at] == signs[t] + 0.5 * signs[t + 1 : t + 2].sum()
            assert batch.extras["done_n"][at] == (t + N >= length)
            assert batch.extras["prev_reward"][at] == (signs[t - 1] if t else 0)
            assert batch.prev_action["left"][at] == (stored["action"]["right"][t - 1] if t else 0)
            seen.add((number, t))
        assert not batch.extras["return_n"][~batch.mask].any()
    assert len(seen) == sum(LENGTHS)


@pytest.mark.parametrize("kind", ["pad", "windows"])
def test_a_worker_and_a_resume_give_the_same_batches(kind):
    names = [episode(length) for length in LENGTHS]
    transforms = [RandomShift(1), Mirror(), DiscreteActions(symmetric=True)]
    transforms += [NextObs(), NStepReturn(3)]

    def values(batch):
        return batch.obs, batch.action, batch.prev_action, batch.step, batch.extras

    with LOADERS[kind](names, transforms=transforms, workers=0, cache=None) as loader:
        loader.get_batch()
        state = loader.state_dict()
        expected = [values(loader.get_batch()) for _ in range(8)]
    with LOADERS[kind](names, transforms=transforms, workers=1) as loader:
        loader.load_state_dict(state)
        found = [values(loader.get_batch()) for _ in range(8)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
