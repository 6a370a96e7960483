"""Every file that a release wrote opens whole."""

import numpy as np
import pytest
import torch
import zmq

from seqloader import Codebook, Processor
from seqloader.transport import keys
from tests.compatibility.stored import CENTERS, DATA, HERE, LOADERS, SAVED_AT, train

VERSIONS = sorted(HERE.glob("v[0-9]*"))

pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda it: it.name)


@pytest.mark.parametrize("name", LOADERS)
def test_a_checkpoint_goes_on_as_an_unbroken_run_does(folder, name):
    with LOADERS[name]() as unbroken, LOADERS[name]() as resumed:
        resumed.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True))
        assert train(resumed, 20) == train(unbroken, SAVED_AT + 20)[SAVED_AT:]


def test_a_codebook_keeps_its_centres_and_its_id(folder):
    codebook = Codebook.load(folder / "codebook.npz")
    assert codebook.centers.tolist() == CENTERS
    assert codebook.id == "b171c17c2d4e"


def test_a_processor_keeps_its_statistics_and_its_codebook(folder):
    processor, observations = Processor.load(folder / "agent.processor"), np.load(DATA)["obs"]
    processor.reset()
    expected = (observations[0] - observations.mean(0)) / observations.std(0)
    np.testing.assert_allclose(processor.observe(observations[0]).vector[0, 0], expected, rtol=1e-3)
    assert processor.act(2).tolist() == CENTERS[2]
    assert processor.observe(observations[1], reward=7.0).extras["prev_reward"].item() == 1


def test_keys_still_pair_a_client_with_its_workers(folder):
    client = keys.client_keys(folder / "keys")
    assert keys.allow_list(folder / "keys") == {client.public}
    assert zmq.curve_public(keys.worker_secret(folder / "keys")) == client.worker
