import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from seqloader.transforms import ClipReward, NextObs, PrevReward, Resize
from tests.transforms.visiting import prepared, visit

SMALL = st.integers(1, 5)


@settings(max_examples=80)
@given(st.integers(1, 9), SMALL, SMALL, SMALL, st.booleans())
def test_next_observations_equal_a_plain_loop(length, n, stack, chunk, final):
    images = np.random.default_rng(0).integers(1, 256, (length + final, 3, 2, 2), np.uint8)
    vectors = np.arange(length + final)[:, None]
    arrays = {"obs": {"pov": images, "vector": vectors}, "action": np.zeros(length)}
    steps = visit(*prepared(arrays, NextObs(n), frame_stack=stack), chunk)
    for t in range(length):
        later = min(t + n, len(images) - 1)
        seen = [*images, images[-1]][: min(t + n, length) + 1]  # the last may stand in as final
        frames = ([np.zeros_like(images[0])] * stack + seen)[-stack:]
        assert np.array_equal(steps["extras/next_obs/pov"][t], np.concatenate(frames))
        assert steps["extras/next_obs/vector"][t] == later


def test_next_observations_pass_through_transforms_listed_after_them():
    images = np.random.default_rng(0).integers(0, 256, (5, 3, 8, 8), np.uint8)
    steps = visit(*prepared({"obs": images}, NextObs(), Resize(4, 4)))
    assert np.array_equal(steps["extras/next_obs/screen"][:-1], steps["obs/screen"][1:])


def test_the_previous_reward_crosses_chunks_and_starts_at_zero():
    arrays = {"action": np.zeros(7), "reward": np.arange(1, 8)}
    steps = visit(*prepared(arrays, ClipReward(0, 5), PrevReward()))
    assert steps["extras/prev_reward"].tolist() == [0, 1, 2, 3, 4, 5, 5]
