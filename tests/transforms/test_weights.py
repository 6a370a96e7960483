import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from seqloader import SeqLoaderError, open_episodes
from seqloader.transforms import SampleWeights
from tests.transforms.visiting import prepared, visit
from tests.writers import d4rl, mocapact


def reference(values, averaged, temperature, most=math.inf):
    mean = sum(math.exp(x / temperature) for x in averaged) / len(averaged)
    offset = temperature * math.log(mean)
    return [min(math.exp((x - offset) / temperature), most) for x in values]


def weights(episodes, number=0, **options):
    return visit(*prepared(episodes, SampleWeights(**options)), number=number)["extras/weight"]


@pytest.mark.parametrize("by", ["advantage", "q_value"])
def test_step_weights_average_over_all_rollouts_of_the_chosen_snippets(tmp_path, by):
    written = mocapact.write(tmp_path, [7, 3, 5, 4] * 3)
    values = [
        (it["extras/advantage"].astype(float) + it["extras/value"] * (by == "q_value")).tolist()
        for it in written
    ]
    episodes = open_episodes(tmp_path, clips="CMU_001_02", rsi_rollouts=0)
    expected = reference(values[4], [x for it in values[:8] for x in it], 2, most=1.2)
    found = weights(episodes, 2, by=by, temperature=2, max_weight=1.2)
    assert_allclose(found, expected, rtol=1e-5)
    assert min(expected) < max(expected) == 1.2


def test_return_weights_average_over_every_snippet_in_the_metrics_file(tmp_path):
    mocapact.write(tmp_path, [7, 3, 5, 4] * 3)
    returns = np.load(tmp_path / "dataset_metrics.npz", allow_pickle=True)["snippet_returns"].item()
    expected = reference([returns["CMU_002_02-0-82"]] * 7, list(returns.values()), 0.5)
    found = weights(open_episodes(tmp_path, clips="CMU_002_02"), by="return", temperature=0.5)
    assert_allclose(found, expected, rtol=1e-6)


def test_without_the_metrics_file_one_pass_gives_the_same_weights(tmp_path):
    mocapact.write(tmp_path, [7, 3, 5, 4] * 2)
    with_file = weights(tmp_path, by="q_value", temperature=3)
    (tmp_path / "dataset_metrics.npz").unlink()
    assert weights(tmp_path, by="q_value", temperature=3).tolist() == with_file.tolist()


def test_any_field_can_weigh_and_a_low_temperature_does_not_overflow(tmp_path):
    d4rl.write(tmp_path, [7, 5])
    found = [weights(tmp_path, number, by="reward", temperature=1e-3) for number in (0, 1)]
    assert_allclose(np.concatenate(found).mean(), 1, rtol=1e-3)
    given = weights(tmp_path, by="reward", temperature=1e-3, offset=-5, max_weight=20)
    assert given.tolist() == [20] * 7


@pytest.mark.parametrize("temperature", [None, math.inf])
def test_no_or_an_infinite_temperature_gives_ones(tmp_path, temperature):
    d4rl.write(tmp_path, [4])
    assert weights(tmp_path, temperature=temperature).tolist() == [1] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 1}, "needs a number a step in extras/advantage.*one of: reward"),
        ({"temperature": 1, "by": "return"}, "needs MoCapAct's metrics file"),
        ({"temperature": 0}, "temperature=0 is not valid"),
        ({"max_weight": math.nan}, "max_weight=nan is not valid"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, options, message):
    d4rl.write(tmp_path, [4])
    with pytest.raises(SeqLoaderError, match=message):
        weights(tmp_path, **options)
