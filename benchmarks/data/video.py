"""Video like MineRL's: 64x64 H.264 High at 554 kb/s and 20 frames a second, with B-frames."""

from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.table import Array

_SIZE = 64
_ENCODER = {"b": "554k", "g": "200", "threads": "1"}


def write_video(path: Path, frames: int) -> None:
    with av.open(f"file:{path}", "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=20, options=_ENCODER)
        codec = stream.codec_context
        codec.height = codec.width = _SIZE
        for picture in _walk(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


def read_video(path: Path) -> Array:
    """(T, 3, H, W) RGB, through OpenCV, since seqloader decodes through PyAV."""
    capture, frames = cv2.VideoCapture(str(path)), []
    while (read := capture.read())[0]:
        frames.append(read[1])
    return np.stack(frames)[..., ::-1].transpose(0, 3, 1, 2)


def _walk(frames: int) -> Iterator[Array]:
    """A camera that turns and zooms over coloured blocks with a fine texture."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(30, 200, (32, 32, 3)).repeat(16, axis=0).repeat(16, axis=1)
    world = (blocks + rng.integers(0, 56, (512, 512, 1))).astype(np.uint8)
    place, speed = np.zeros(3), np.zeros(3)
    for time in range(frames):
        speed = 0.9 * speed + rng.normal(0, 1, 3)
        place += speed
        view = cv2.getRotationMatrix2D((32, 32), place[2], 0.8 + 0.3 * np.sin(time / 9))
        view = view + np.outer(place[:2], [0, 0, 1])
        yield cv2.warpAffine(world, view, (_SIZE, _SIZE), borderMode=cv2.BORDER_WRAP)
