import numpy as np
import pytest

from seqloader import SeqLoaderError
from seqloader.transforms import DiscreteActions
from tests.transforms.visiting import prepared, visit

BINS = (0, -3, 3, -10, 10)  # nearest to 0 first, which settles ties


def played(rows, seed=0):
    random = np.random.default_rng(seed)
    action = {name: random.integers(0, 2, rows) for name in ("left", "right", "attack")}
    action["camera"] = random.choice([-50, -6.5, -1.5, 0, 1.5, 2, 6.5, 7], (rows, 2))
    action["craft"] = np.where(np.arange(rows) == 4, "stick", "none")
    return {"action": action}


def binned(camera):
    return [[min(BINS, key=lambda it: abs(angle - it)) for angle in row] for row in camera]


def round_trip(episodes, pipeline, chunk=300):
    labels = visit(episodes, pipeline, chunk)["action"]
    return labels, pipeline.transforms[0].restore_action({"action": labels}, {})


def test_with_classes_enough_every_action_comes_back_with_its_camera_binned():
    episodes, pipeline = prepared(played(600), DiscreteActions(256))
    labels, restored = round_trip(episodes, pipeline)
    stored = episodes.read(0)
    np.testing.assert_equal(restored, stored | {"action/camera": binned(stored["action/camera"])})
    assert labels.dtype == np.int64
    assert np.array_equal(labels, visit(episodes, pipeline, chunk=7)["action"])


def test_with_few_classes_a_rare_action_is_kept_and_class_zero_does_nothing():
    episodes, pipeline = prepared(played(600), DiscreteActions(20))
    labels, restored = round_trip(episodes, pipeline)
    assert labels.max() < 20
    assert np.flatnonzero(restored["action/craft"]).tolist() == [4]
    idle = pipeline.transforms[0].restore_action({"action": np.array([0])}, {})
    assert not any(part.any() for part in idle.values())


def test_a_symmetric_table_holds_the_mirror_image_of_each_action():
    arrays = {"action": {"left": [1], "right": [0], "camera": [[3.0, 10.0]]}}
    _, pipeline = prepared(arrays, DiscreteActions(4, symmetric=True))
    table = pipeline.transforms[0].restore_action({"action": np.arange(4)}, {})
    rows = np.column_stack([table[f"action/{it}"] for it in ("left", "right", "camera")])
    assert sorted(rows.tolist()) == [[0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 3, -10], [1, 0, 3, 10]]


def test_a_fitted_one_keeps_its_classes_on_other_data_with_the_same_words():
    (fitted,) = prepared(played(50), DiscreteActions())[1].transforms
    assert prepared(played(50, seed=1), fitted)[1].transforms == (fitted,)
    with pytest.raises(SeqLoaderError, match="other actions: action/craft"):
        prepared(played(3), fitted)


def test_real_treechop_actions_come_back(real_data):
    with np.load(real_data / "minerl" / "treechop_rendered.npz") as arrays:
        _, restored = round_trip(*prepared(arrays, DiscreteActions()))
        stored = {name.replace("$", "/"): arrays[name] for name in arrays if name != "reward"}
    np.testing.assert_equal(restored, stored | {"action/camera": binned(stored["action/camera"])})


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"action": np.ones((2, 3))}, {}, "pass codebook"),
        ({"obs": [1]}, {}, "the action is missing"),
        ({"action": {"speed": [0.5]}}, {}, "action/speed holds fractions"),
        ({"action": {"camera": [[0, np.nan]]}}, {}, "action/camera holds NaN"),
        (played(600), {"classes": 8}, "more than 12"),
        (played(1), {"camera_bins": [-1, 1]}, "with 0"),
        (played(1), {"camera_bins": 11}, "List angles"),
    ],
)
def test_actions_that_have_no_classes_are_refused(arrays, options, message):
    with pytest.raises(SeqLoaderError, match=message):
        prepared(arrays, DiscreteActions(**options))


@pytest.mark.parametrize("label", [-100, 128, 0.5])
def test_padding_is_not_taken_for_an_action(label):
    (fitted,) = prepared(played(5), DiscreteActions())[1].transforms
    with pytest.raises(SeqLoaderError, match="below 128"):
        fitted.restore_action({"action": np.array([label])}, {})
