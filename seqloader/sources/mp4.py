"""What an MP4 holds, and whether it is whole, as far as can be told without decoding it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from seqloader import limits
from seqloader.errors import DataError
from seqloader.fields import Field
from seqloader.sources.access import reading

_REORDERED_FRAMES = 16  # the furthest that H.264 decodes a frame from where it is shown
# Older PyAV refuses a file whose tags are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__[:2]) < 19 else {}


class _Packet(NamedTuple):
    time: int
    duration: int | None
    key: bool
    shown: bool
    cut: bool


def open_video(path: Path) -> InputContainer:
    # The format is forced, or a file could be a playlist that names other files.
    container: InputContainer = av.open(f"file:{path}", format="mp4", **_ANY_TAGS)
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise DataError(path, "it has no video stream that can be decoded")
    return container


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """FFmpeg reports much damage as -1, which reads as EPERM, and absurd sizes as ENOMEM."""
    with reading(path):
        try:
            yield
        except av.FFmpegError as error:
            if error.errno not in (errno.EPERM, errno.ENOMEM):
                raise
            path.open("rb").close()  # these two fail if it is what it seems
            np.empty(limits.STEP_BYTES, np.uint8)
            raise ValueError("FFmpeg cannot make sense of it") from error


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    with decoding(path), open_video(path) as container:
        yield container


def frame_field(path: Path) -> Field:
    """The field of a video's frames, from its header."""
    with _opened(path) as container:
        codec = container.streams.video[0].codec_context
        return Field((3, codec.height, codec.width), "uint8")


def frame_times(path: Path) -> tuple[list[int], list[int]]:
    """The timestamps of the frames that are shown, and of the keyframes, without decoding.

    The header's count will not do: it includes frames that an edit list hides, and frames that a
    truncated file has lost.
    """
    with _opened(path) as container:
        stream = container.streams.video[0]
        packets = [
            _Packet(it.pts, it.duration, it.is_keyframe, not it.is_discard, it.is_corrupt)
            for it in container.demux(stream)
            if it.pts is not None
        ]
        shown = sorted(it.time for it in packets if it.shown and not it.cut)
        # A cut between two packets looks like the end. An edit list may leave some out altogether.
        edited = len(shown) < len(packets)
        listed = len(getattr(stream, "index_entries", ())) if edited else stream.frames
    if len(packets) < listed or any(it.cut for it in packets):
        raise DataError(path, f"the video is cut short after {len(shown)} frames")
    if not shown or not _in_order(packets) or (edited and _hides_a_middle_frame(packets)):
        raise DataError(path, "the timestamps of its frames are missing or out of order")
    return shown, [it.time for it in packets if it.key]


def _in_order(packets: list[_Packet]) -> bool:
    """No frame is shown on the wrong side of a keyframe, where a seek would hide that."""
    times = np.array([it.time for it in packets])
    latest_before = np.maximum.accumulate(times)[:-1]
    earliest_after = np.minimum.accumulate(times[::-1])[::-1][1:]
    keys = np.array([it.key for it in packets])
    distinct = len(np.unique(times)) == len(times)
    return bool(distinct and keys.any() and (latest_before < earliest_after)[keys[1:]].all())


def _hides_a_middle_frame(packets: list[_Packet]) -> bool:
    """An edit list trims the ends. It also hides a frame whose time is far off, leaving a gap."""
    places = np.array([at for at, it in enumerate(packets) if it.shown])
    times = np.array([packets[at].time for at in places])
    gaps = np.diff(times[order := times.argsort()])
    if not gaps.size or len({it.duration for it in packets[:-1]}) > 1:  # its rate varies anyway
        return False
    hidden = np.array([at for at, it in enumerate(packets) if not it.shown])
    before_gaps = places[order[:-1]][gaps > 1.5 * gaps.min()]
    return any(np.abs(hidden - at).min() <= _REORDERED_FRAMES for at in before_gaps)
