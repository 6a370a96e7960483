"""MP4 video as a column of frames, decoded as a stream."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from seqloader import limits
from seqloader.errors import DataError
from seqloader.fields import Array
from seqloader.frames import in_planes
from seqloader.sources.mp4 import decoding, frame_times, open_video

# Reads overlap by the history and look-ahead of transforms, which must not cost a seek.
_RECENT_FRAMES = 16
_RECENT_BYTES = limits.MIB
# Demuxing, decoding and converting each go in runs, as they evict one another from the CPU's cache.
_RUN = 16
# Newer PyAV converts colours on a thread pool unless told otherwise.
_ONE_THREAD = {"threads": 1} if "threads" in (VideoReformatter.reformat.__doc__ or "") else {}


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
            with decoding(self._path):
                if self._must_seek(start):
                    self._seek(start)
                first = len(self._recent) - (self._next - start)
                frames = list(islice(self._recent, first, first + stop - start))
                for row in range(start + len(frames), stop, _RUN):
                    frames += self._decode(range(row, min(row + _RUN, stop)))
                return np.array(frames)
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
        self._container = open_video(self._path)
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
        pixels = list(map(self._pixels, list(map(self._frame, rows))))
        self._recent.extend(pixels)
        while len(self._recent) > max(_RECENT_FRAMES, _RECENT_BYTES // pixels[0].nbytes):
            self._recent.popleft()
        self._next = rows.stop
        return pixels

    def _pixels(self, frame: av.VideoFrame) -> Array:
        """A copy, so that FFmpeg's buffer is used again while it is still in the CPU's cache."""
        plane = self._converter.reformat(frame, format="rgb24", **_ONE_THREAD).planes[0]
        shape, strides = (3, plane.height, plane.width), (1, plane.line_size, 3)
        return in_planes(np.ndarray(shape, np.uint8, memoryview(plane), 0, strides))

    def _frame(self, row: int) -> av.VideoFrame:
        time = self._times[row]
        for frame in self._frames:
            if frame.pts == time:
                return frame
        raise DataError(self._path, f"the frame of step {row} is missing or corrupt")
