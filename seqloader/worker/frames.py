"""The one copy that a frame gets on its way into a batch, with its flips and its conversion."""

import numpy as np

from seqloader.fields import Array

try:
    from seqloader.worker._frames import copy as _streaming_copy

    COMPILED = True
except ImportError:  # installed without a C compiler, or not on x86-64
    COMPILED = False


def copy_frames(target: Array, frames: Array) -> None:
    """Copy (T, C, H, W) frames, which may be any view."""
    if not (COMPILED and _streaming_copy(target, frames)):
        target[...] = frames


def clear_frames(target: Array) -> None:
    """Zero (T, C, H, W) frames. The compiled copy does so without evicting the CPU's cache."""
    row = np.zeros(target.shape[-1], np.uint8)
    if not (COMPILED and _streaming_copy(target, np.broadcast_to(row, target.shape))):
        target[...] = 0
