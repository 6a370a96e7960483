import os
import shutil

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from seqloader import SeqLoaderError, open_episodes
from seqloader.testing import check_source
from tests.sources.hdf5.files import past_end
from tests.writers import mocapact

SNIPPETS = ["CMU_001_02-0-82", "CMU_001_02-49-259", "CMU_002_02-0-82"]


@pytest.fixture
def written(tmp_path):
    return mocapact.write(tmp_path, [5, 1, 7, 3] * 3)


def keys(episodes):
    return [episode.entry.key for episode in episodes]


def test_it_keeps_the_contract(tmp_path, written):
    check_source(tmp_path, written)


def test_sampled_actions_are_the_executed_ones(tmp_path, written):
    for steps in written:
        steps["action"] = steps.pop("executed_action")
    episodes = open_episodes(tmp_path, mean_actions=False)
    assert "executed_action" not in episodes.fields
    assert_array_equal(episodes.read(6)["action"], written[6]["action"])


def test_a_fall_terminates_and_the_final_observation_is_kept(tmp_path, written):
    episodes = open_episodes(tmp_path)
    assert [it.terminated for it in episodes] == [False, True] * 6
    with h5py.File(tmp_path / "CMU_001_02.hdf5") as file:
        stored = file[f"{SNIPPETS[0]}/2/observations/proprioceptive"][:, 5:6]
    assert_array_equal(past_end(episodes, 2)["obs/walker/body_height"], stored)


def test_clips_snippets_and_rollouts_can_be_chosen(tmp_path, written, caplog):
    def chosen(**options):
        return keys(open_episodes(tmp_path, start_rollouts=1, rsi_rollouts=0, **options))

    assert chosen() == [f"{it}/0" for it in SNIPPETS]
    assert chosen(clips="CMU_001_02") == [f"{it}/0" for it in SNIPPETS[:2]]
    assert chosen(clips=[SNIPPETS[1], "CMU_002_02", "typo"]) == [f"{it}/0" for it in SNIPPETS[1:]]
    assert "typo" in caplog.text
    capped = open_episodes(tmp_path, clips=SNIPPETS[0], start_rollouts=9, rsi_rollouts=1)
    assert keys(capped) == [f"{SNIPPETS[0]}/{it}" for it in (0, 1, 2)]


def test_short_snippets_are_visited_more_often(tmp_path, written):
    def weights(**options):
        return {it.info["snippet"]: it.weight for it in open_episodes(tmp_path, **options)}

    assert list(weights().values()) == [1, 1, 1]
    assert list(weights(upsample=True).values()) == [25, 10, 25]
    assert weights(upsample=True, max_clip_len=20) == {SNIPPETS[0]: 2, SNIPPETS[2]: 2}


@pytest.mark.parametrize(("mean_actions", "key"), [(True, "mean_act"), (False, "act")])
def test_what_a_model_is_built_from_is_in_info(tmp_path, written, mean_actions, key):
    info = open_episodes(tmp_path, mean_actions=mean_actions).info
    metrics = np.load(tmp_path / "dataset_metrics.npz")
    assert list(info["ref_steps"]) == mocapact.REF_STEPS
    assert list(info["observable_indices"]) == list(mocapact.INDICES)
    for name, columns in mocapact.INDICES.items():
        assert_array_equal(info["observable_indices"][name], columns)
        statistics = info["statistics"][f"obs/{name}"]
        assert_array_equal(statistics["mean"], metrics["proprio_mean"][columns])
        assert_array_equal(statistics["var"], metrics["proprio_var"][columns])
        assert statistics["count"] == metrics["count"]
    assert_array_equal(info["statistics"]["action"]["var"], metrics[f"{key}_var"])


def test_the_metrics_file_may_be_elsewhere_or_missing(tmp_path, written):
    assert "statistics" in open_episodes(tmp_path).info
    moved = shutil.move(tmp_path / "dataset_metrics.npz", tmp_path / "other.bin")
    assert "statistics" not in open_episodes(tmp_path).info
    assert "statistics" in open_episodes(tmp_path, metrics=moved).info
    with pytest.raises(SeqLoaderError, match=r"no metrics file at .*typo\.npz"):
        open_episodes(tmp_path, metrics=tmp_path / "typo.npz")


def test_a_pickle_in_the_metrics_file_is_not_run(tmp_path, written):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "dataset_metrics.npz"
    metrics = dict(np.load(path, allow_pickle=True)) | {"snippet_returns": {"a": MakesFolder()}}
    np.savez(path, **metrics)
    with pytest.raises(SeqLoaderError, match=r"dataset_metrics\.npz.*mkdir"):
        open_episodes(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_scattered_indices_and_compressed_rollouts_are_read(tmp_path):
    mocapact.write(tmp_path, [4, 3])
    with h5py.File(tmp_path / "CMU_001_02.hdf5", "a") as file:
        file["observable_indices/walker/odd"] = [7, 3, 1]
        key = f"{SNIPPETS[0]}/1/observations/proprioceptive"
        stored = file.pop(key)[:]
        file.create_dataset(key, data=stored, compression="gzip")
        first = file[f"{SNIPPETS[0]}/0/observations/proprioceptive"][:]
    episodes = open_episodes(tmp_path)
    for number, wide in enumerate([first, stored]):
        steps = episodes.read(number)
        assert_array_equal(steps["obs/walker/odd"], wide[:-1, [7, 3, 1]])
        assert_array_equal(steps["obs/walker/joints_vel"], wide[:-1, 6:11])


def test_a_missing_rollout_is_skipped_by_name(tmp_path, written):
    with h5py.File(tmp_path / "CMU_001_02.hdf5", "a") as file:
        del file[f"{SNIPPETS[1]}/2"]
    episodes = open_episodes(tmp_path)
    assert len(episodes) == 11
    assert f"{SNIPPETS[1]}/2" in str(*episodes.skipped)


@pytest.mark.parametrize("option", [{"rsi_rollouts": -1}, {"max_clip_len": 0}, {"clips": 3}])
def test_a_wrong_option_is_named(tmp_path, written, option):
    with pytest.raises(SeqLoaderError, match=f"{next(iter(option))}=.* is not valid"):
        open_episodes(tmp_path, **option)
