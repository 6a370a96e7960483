import cv2
import h5py
import numpy as np
import pytest

from seqloader import SeqLoaderError, open_episodes
from seqloader.testing import check_source
from tests.sources.hdf5.files import save
from tests.writers import aloha


def test_raw_and_compressed_cameras_keep_the_contract(tmp_path):
    check_source(tmp_path, aloha.write(tmp_path, [4, 5, 1, 1]))


def test_red_stays_red_and_the_base_action_is_an_extra(tmp_path):
    red = np.full((16, 16, 3), (255, 0, 0), np.uint8)
    padded = np.pad(cv2.imencode(".jpg", red)[1].ravel(), (0, 50))[None]
    datasets = {
        "action": np.zeros((1, 14)),
        "base_action": np.ones((1, 2)),
        "observations/qpos": np.zeros((1, 14)),
        "observations/images/top": padded,
    }
    steps = open_episodes(save(tmp_path / "episode_0.hdf5", datasets)).read(0)
    np.testing.assert_allclose(steps["obs/images/top"][0, :, 8, 8], (255, 0, 0), atol=2)
    assert steps["extras/base_action"].tolist() == [[1, 1]]


def test_a_damaged_frame_is_named(tmp_path):
    aloha.write(tmp_path, [2, 4])
    with h5py.File(tmp_path / "episode_1.hdf5", "a") as file:
        file["observations/images/cam_high"][2, 20:] = 0
    episodes = open_episodes(tmp_path)
    assert len(episodes.read(1, stop=2)["obs/images/cam_high"]) == 2
    with pytest.raises(SeqLoaderError, match=r"episode_1\.hdf5: row 2 of .*cam_high is not"):
        episodes.read(1)
