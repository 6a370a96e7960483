from itertools import product

import numpy as np
import pytest

from seqloader.worker.frames import copy_frames


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("shape", [(25, 3, 64, 64), (3, 1, 5, 7), (2, 2, 1, 4), (1, 1, 1, 1)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_any_view_is_copied_as_numpy_would(dtype, shape, channels_last):
    frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    if channels_last:
        frames = np.ascontiguousarray(frames.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    for channels, rows, columns, swapped in product((1, -1), (1, -1, 2), (1, -1), (False, True)):
        view = frames[:, ::channels, ::rows, ::columns]
        view = view.swapaxes(2, 3) if swapped else view
        batch = np.zeros((len(view), 2, *view.shape[1:]), dtype)
        copy_frames(batch[:, 1], view)
        assert np.array_equal(batch[:, 1], view)
        assert not batch[:, 0].any()
