"""The one copy that a frame gets on its way into a batch, with its flips and its conversion."""

import numpy as np

from seqloader.fields import Array

try:
    from seqloader.worker._frames import copy as _streaming_copy

    COMPILED = True
except ImportError:  # installed without a C compiler, or on a CPU without AVX2
    COMPILED = False


def copy_frames(target: Array, frames: Array) -> None:
    """Copy (T, C, H, W) frames, which may be any view."""
    if not (COMPILED and (_streaming_copy(target, frames) or _copy_as_rows(target, frames))):
        target[...] = frames


def _copy_as_rows(target: Array, frames: Array) -> bool:
    """The compiled copy needs widths in sixteens. Unflipped frames can be taken as any shape."""
    if not (frames.flags.c_contiguous and target[:1].flags.c_contiguous):
        return False
    shape = len(frames), 1, 1, -1
    return _streaming_copy(target.reshape(shape), frames.reshape(shape))


def clear_frames(target: Array) -> None:
    """Zero (T, C, H, W) frames. The compiled copy does so without evicting the CPU's cache."""
    zeros: Array = np.ndarray(target.shape, np.uint8, bytes(target.shape[-1]), 0, (0, 0, 0, 1))
    if not (COMPILED and _streaming_copy(target, zeros)):
        target[...] = 0
