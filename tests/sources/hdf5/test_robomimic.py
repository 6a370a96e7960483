import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from seqloader import SeqLoaderError, open_episodes
from seqloader.testing import check_source
from tests.sources.hdf5.files import past_end, save
from tests.writers import robomimic


def test_it_keeps_the_contract_with_demos_in_numeric_order(tmp_path):
    check_source(tmp_path, robomimic.write(tmp_path, [4, 1, 6] * 4))


def test_a_split_holds_the_demos_of_its_mask(tmp_path):
    robomimic.write(tmp_path, [2] * 7)
    assert [it.entry.key for it in open_episodes(tmp_path, split="valid")] == ["demo_2", "demo_5"]
    assert len(open_episodes(tmp_path, split="train")) == 5
    with pytest.raises(SeqLoaderError, match=r"image\.hdf5 .*'test'.* train, valid"):
        open_episodes(tmp_path, split="test")


def test_next_obs_gives_the_final_observation(tmp_path):
    robomimic.write(tmp_path, [5])
    episodes = open_episodes(tmp_path)
    steps = past_end(episodes, 0)
    with h5py.File(tmp_path / "image.hdf5") as file:
        following = file["data/demo_0/next_obs"]
        assert_array_equal(steps["obs/object"][1:], following["object"])
        images = steps["obs/agentview_image"][1:].transpose(0, 2, 3, 1)
        assert_array_equal(images, following["agentview_image"])
    assert episodes[0].terminated
    assert json.loads(episodes.info["env_args"])["env_name"] == episodes[0].info["task"] == "Lift"


def test_libero_tasks_mix_and_are_named_by_their_instructions(tmp_path):
    for task, width in (("open the drawer", 9), ("stack the bowls", 11)):
        demo = {
            "actions": np.zeros((3, 7)),
            "obs/agentview_rgb": np.zeros((3, 8, 8, 3), np.uint8),
            "dones": np.array([0, 0, 1], np.uint8),
            "states": np.zeros((3, width)),
        }
        datasets = {f"data/demo_0/{key}": rows for key, rows in demo.items()}
        with h5py.File(save(tmp_path / f"{task}_demo.hdf5", datasets), "a") as file:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": task})
    first, second = open_episodes(tmp_path)
    assert (first.info["task"], second.info["task"]) == ("open the drawer", "stack the bowls")
    assert first.fields == second.fields


def test_a_raw_file_is_observed_through_its_states(tmp_path):
    demo = {"data/demo_1/actions": np.zeros((2, 7)), "data/demo_1/states": np.eye(2)}
    episodes = open_episodes(save(tmp_path / "demo.hdf5", demo))
    assert_array_equal(episodes.read(0)["obs/states"], np.eye(2))
    assert not episodes[0].terminated


def test_a_demo_whose_columns_differ_in_length_is_skipped(tmp_path):
    robomimic.write(tmp_path, [4, 4, 4])
    with h5py.File(tmp_path / "image.hdf5", "a") as file:
        file["data/demo_1/obs/object"] = file.pop("data/demo_1/obs/object")[:3]
    episodes = open_episodes(tmp_path)
    assert [it.entry.key for it in episodes] == ["demo_0", "demo_2"]
    assert "demo_1/obs/object has 3 rows, but there are 4 actions" in str(*episodes.skipped)


def test_real_isaac_lab_demos_equal_a_direct_read(real_data):
    path = real_data / "hdf5/robomimic/isaaclab_reach_indy7.hdf5"
    episodes = open_episodes(path, extras=["states", "initial_state"])
    assert (len(episodes), episodes.steps) == (50, 2325)
    with h5py.File(path) as file:
        for number, (episode, steps) in enumerate(episodes.each()):
            demo, robot = file[f"data/demo_{number}"], "states/articulation/robot"
            expected = {f"obs/{name}": rows[:] for name, rows in demo["obs"].items()}
            expected |= {f"extras/{robot}/{name}": rows[:] for name, rows in demo[robot].items()}
            np.testing.assert_equal(steps, expected | {"action": demo["actions"][:]})
            assert episode.terminated == demo.attrs["success"]
