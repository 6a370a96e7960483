"""MP4 video as a column of frames, decoded as a stream."""

import errno
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from seqloader import limits
from seqloader.errors import DataError
from seqloader.fields import Array, Field
from seqloader.sources.access import reading

# Reads overlap by the history and look-ahead of transforms, which must not cost a seek.
_RECENT_FRAMES = 16
_RECENT_BYTES = limits.MIB
# Demuxing, decoding and converting each go in runs, as they evict one another from the CPU's cache.
_RUN = 16
_REORDERED_FRAMES = 16  # the furthest that H.264 decodes a frame from where it is shown
# Newer PyAV converts colours on a thread pool unless told otherwise.
_ONE_THREAD = {"threads": 1} if "threads" in (VideoReformatter.reformat.__doc__ or "") else {}
# Older PyAV refuses a file whose tags are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__[:2]) < 19 else {}


class _Packet(NamedTuple):
    time: int
    duration: int | None
    key: bool
    shown: bool
    cut: bool


def _open(path: Path) -> InputContainer:
    # The format is forced, or a file could be a playlist that names other files.
    container: InputContainer = av.open(f"file:{path}", format="mp4", **_ANY_TAGS)
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise DataError(path, "it has no video stream that can be decoded")
    return container


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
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
    with _decoding(path), _open(path) as container:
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


def _decoded(container: InputContainer, start: int) -> Iterator[av.VideoFrame]:
    """Of the frames before the time `start`, only those that others refer to are decoded."""
    stream = container.streams.video[0]
    demuxed = container.demux(stream)
    packets = chain.from_iterable(iter(lambda: list(islice(demuxed, _RUN)), []))
    codec, skipping = stream.codec_context, False
    for packet in packets:
        if skipping != (packet.pts is not None and packet.pts < start):
            skipping = not skipping
            codec.skip_frame = "NONREF" if skipping else "DEFAULT"
        yield from codec.decode(packet)


class Video:
    """RGB frames as (T, 3, H, W). Reading forwards decodes on; any other read seeks.

    Each frame's timestamp is checked, so a frame that the decoder drops can shift no other.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._shown, self._keyframes = frame_times(path)
        self._times = self._shown
        self._container: InputContainer | None = None
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._converter = VideoReformatter()  # reused, as setting one up costs a third of a frame
        self._recent: deque[Array] = deque()
        self._next = 0

    def __len__(self) -> int:
        return len(self._times)

    def skip(self, count: int) -> None:
        """Leave out the first `count` frames. Call it before the first read."""
        self._times = self._shown[count:]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        try:
            with _decoding(self._path):
                if self._must_seek(start):
                    self._seek(start)
                first = len(self._recent) - (self._next - start)
                frames = list(islice(self._recent, first, first + stop - start))
                for row in range(start + len(frames), stop, _RUN):
                    frames += self._decode(range(row, min(row + _RUN, stop)))
                return np.array([frame.transpose(2, 0, 1) for frame in frames])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
        self._container, self._frames = None, iter(())
        self._recent.clear()

    def _keyframe_before(self, row: int) -> int:
        return self._keyframes[max(0, bisect_right(self._keyframes, self._times[row]) - 1)]

    def _must_seek(self, row: int) -> bool:
        """Seeking past every keyframe also makes a read's outcome independent of earlier reads."""
        if self._container is None or row < self._next - len(self._recent):
            return True
        return row > self._next and self._keyframe_before(row) > self._times[self._next]

    def _seek(self, row: int) -> None:
        self.close()
        self._container = _open(self._path)
        stream = self._container.streams.video[0]
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"err_detect": "explode"}
        if (time := self._keyframe_before(row)) > self._keyframes[0]:
            self._container.seek(time, stream=stream)
        start = max(time, self._times[0])  # not `row`'s, or damage would show in only some reads
        self._frames = self._as_listed(_decoded(self._container, start), start)
        self._next = row

    def _as_listed(self, frames: Iterator[av.VideoFrame], start: int) -> Iterator[av.VideoFrame]:
        """The frames from the time `start` on, for as long as each is the one that is due."""
        frames = dropwhile(lambda it: it.pts is not None and it.pts < start, frames)
        due = self._shown[bisect_left(self._shown, start) :]
        for time, frame in zip(due, frames, strict=False):
            if frame.pts != time or frame.is_corrupt:
                return
            yield frame

    def _decode(self, rows: range) -> list[Array]:
        if rows.start != self._next:
            self._recent.clear()
        frames, convert = list(map(self._frame, rows)), self._converter.reformat
        pixels = [convert(it, format="rgb24", **_ONE_THREAD).to_ndarray() for it in frames]
        self._recent.extend(pixels)
        while len(self._recent) > max(_RECENT_FRAMES, _RECENT_BYTES // pixels[0].nbytes):
            self._recent.popleft()
        self._next = rows.stop
        return pixels

    def _frame(self, row: int) -> av.VideoFrame:
        time = self._times[row]
        for frame in self._frames:
            if frame.pts == time:
                return frame
        raise DataError(self._path, f"the frame of step {row} is missing or corrupt")
