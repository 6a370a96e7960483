"""The one copy that a frame gets on its way into a batch, with its flips and its conversion."""

from seqloader.fields import Array


def copy_frames(target: Array, frames: Array) -> None:
    target[...] = frames
