"""The one copy that a frame gets on its way into a batch, with its flips and its conversion."""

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
