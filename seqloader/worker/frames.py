"""The one copy that a frame gets on its way into a batch, with its flips and its conversion."""

import numpy as np

from seqloader.fields import Array

_SCRATCH_BYTES = 1 << 17  # stays in the CPU's second-level cache


def copy_frames(target: Array, frames: Array) -> None:
    """Copy (T, C, H, W) frames, which may be any view."""
    if frames.dtype == np.uint8 and frames.strides[2] == 1 and frames.strides[3] != 1:
        _copy_transposed(target, frames)
    else:
        target[...] = frames


def _copy_transposed(target: Array, frames: Array) -> None:
    """numpy transposes a byte at a time. OpenCV is faster, but takes only plain matrices."""
    import cv2

    signs = [1 if stride > 0 else -1 for stride in frames.strides]
    stored = frames[:, :: signs[1], :, :: signs[3]].swapaxes(2, 3)
    _, channels, height, width = stored.shape
    count = max(1, _SCRATCH_BYTES // (channels * height * width))
    for start in range(0, len(frames), count):
        turned = cv2.transpose(stored[start : start + count].reshape(-1, width))
        turned = turned.reshape(width, -1, channels, height).transpose(1, 2, 0, 3)
        target[start : start + count] = turned[:, :: signs[1], :, :: signs[3]]
