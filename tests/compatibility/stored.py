"""What users keep. After a format's version rises: python -m tests.compatibility.stored FOLDER

The folders that are already there never change. Their keys protect nothing.
"""

import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from seqloader import BatchSeqLoader, Codebook, WindowLoader
from seqloader.transforms import ClipReward, Normalize, NStepReturn, PrevReward
from seqloader.transport import keys

HERE = Path(__file__).parent
DATA = HERE / "expert.npz"
CENTERS = [[-1.0, -1.0], [0.0, 0.5], [1.0, 0.25]]
SAVED_AT = 5


def zero_state(count):
    return {"sum": torch.zeros(count, 2), "chunks": (torch.zeros(1, count, dtype=torch.int64),)}


def streams():
    transforms = [Normalize(), ClipReward(), NStepReturn(3, 0.5), PrevReward()]
    options = {"codebook": CENTERS, "transforms": transforms, "seed": 3, "workers": 0}
    return BatchSeqLoader(3, DATA, 4, zero_state, batch_size=2, **options)


def windows():
    return WindowLoader(DATA, 3, batch_size=4, burn_in=1, seed=3, workers=0)


LOADERS = {"streams": streams, "windows": windows}


def train(loader, count):
    """The labels and the starting state of the next batches."""
    seen = []
    for batch in islice(loader, count):
        hidden = batch.hidden
        seen.append(repr((batch.episode.tolist(), batch.step.tolist(), hidden)))
        if hidden:
            total = hidden["sum"] + torch.stack([batch.step.sum(0), batch.action.sum(0)], 1)
            loader.put_back({"sum": total, "chunks": (hidden["chunks"][0] + 1,)})
    return seen


def write(folder):
    folder.mkdir()
    for name, make in LOADERS.items():
        with make() as loader:
            train(loader, SAVED_AT)
            torch.save(loader.state_dict(), folder / f"{name}.pt")
    with streams() as loader:
        loader.processor.save(folder / "agent.processor")
    Codebook(np.array(CENTERS)).save(folder / "codebook.npz")
    keys.generate(folder / "keys")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
