"""Small HDF5 files for one test each."""

import h5py
import numpy as np


def save(path, datasets, **storage):
    with h5py.File(path, "w") as file:
        for name, value in datasets.items():
            if isinstance(value, np.ndarray):
                file.create_dataset(name, data=value, **storage)
            else:
                file[name] = value
    return path


def flat(rows=6, **changes):
    """D4RL's columns, with one episode unless `terminals` is changed. None removes a column."""
    columns = {
        "observations": np.arange(2.0 * rows).reshape(rows, 2),
        "actions": np.arange(3 * rows, dtype=np.float32).reshape(rows, 3),
        "rewards": np.arange(rows) / 2,
        "terminals": np.arange(rows) == rows - 1,
    }
    return {name: it for name, it in (columns | changes).items() if it is not None}


def past_end(episodes, number):
    """An episode's rows and one more, which holds its final observation."""
    with episodes.origin.reader(None, episodes.vocabulary) as read:
        return read(episodes[number], 0, episodes[number].length + 1)
