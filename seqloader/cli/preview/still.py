"""The preview as a picture: a row for each stream, and a panel for each batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from seqloader.cli import plotting
from seqloader.cli.plotting import AMBER, FAINT, GREEN, INK, LINE, PANEL, RED, SERIES
from seqloader.cli.preview.page import MARGIN, TILES, Box, Page
from seqloader.cli.preview.reel import Reel
from seqloader.cli.terminal import printable
from seqloader.fields import Array

_LETTER = 4.5  # the width of a character of small type
_ROOM_FOR_A_NUMBER = 14


def write(reel: Reel, path: Path) -> None:
    with drawn(Page(reel)) as figure:
        plotting.save(figure, path)


@contextmanager
def drawn(page: Page) -> Iterator[Figure]:
    with plotting.figure(*page.size) as figure:
        _Sheet(page, figure).draw()
        yield figure


class _Sheet:
    def __init__(self, page: Page, figure: Figure) -> None:
        self._page, self._reel = page, page.reel
        self._axes = figure.add_axes((0, 0, 1, 1), autoscale_on=False)
        self._axes.set(xlim=(0, page.size[0]), ylim=(page.size[1], 0))
        self._axes.set_axis_off()
        reel = self._reel
        self._curves = None if reel.vector is None else _liveliest(_scaled(reel.vector, reel.mask))
        self._actions = _action_colours(reel)

    def draw(self) -> None:
        reel, page = self._reel, self._page
        self._text(MARGIN, 18, reel.caption, size=9, color=INK, family="monospace")
        for batch in range(reel.batches):
            panel, title = page.chunk(0, batch), f"batch {reel.skipped + batch}"
            self._text(panel.left, 40, title, size=10, weight="bold", color=INK)
        for stream in range(reel.streams):
            row = page.chunk(stream, 0)
            self._text(MARGIN, row.top - 7, f"stream {stream}", size=8.5, weight="bold", color=INK)
            for name, lane in zip(page.lanes, page.lanes_of(stream, 0), strict=True):
                self._text(MARGIN, lane.middle, name)
            for batch in range(reel.batches):
                self._chunk(stream, batch)
        self._legend(page.size[1] - 16)

    def _chunk(self, stream: int, batch: int) -> None:
        reel, box = self._reel, self._page.chunk(stream, batch)
        at = stream, slice(batch * reel.steps, (batch + 1) * reel.steps)
        seen, action, reward = self._page.lanes_of(stream, batch)
        if reel.frames is not None:
            self._frames(seen, reel.frames[at], reel.mask[at])
        elif self._curves is not None:
            self._lines(seen, self._curves[at])
        self._image(action, self._actions[at].transpose(1, 0, 2))
        if reel.action.ndim == 2 and box.width / reel.steps >= _ROOM_FOR_A_NUMBER:
            for step in np.flatnonzero(reel.mask[at]).tolist():
                centre = action.part(step + 0.5, step + 1, reel.steps).left
                self._text(centre, action.middle, reel.action[at][step], ha="center", color=INK)
        self._rewards(reward, reel.reward[at])
        if (real := int(reel.mask[at].sum())) < reel.steps:
            self._padding(box.part(real, reel.steps, reel.steps))
        for step in np.flatnonzero(reel.first[at]).tolist():
            self._start(box.part(step, step + 1, reel.steps))
        if batch and not reel.first[at][0]:
            self._carry(box.left - 10, seen.middle)
        self._names(box, reel.episode[at], reel.step[at])

    def _frames(self, lane: Box, frames: Array, mask: Array) -> None:
        """Where a chunk has more steps than tiles, each tile is the first step under it."""
        tiles = min(TILES, len(frames))
        for tile in range(tiles):
            box, step = lane.part(tile, tile + 1, tiles), tile * len(frames) // tiles
            if mask[step]:
                width = lane.width / TILES - 1
                left = box.left + (box.width - width) / 2
                self._image(box._replace(left=left, width=width), frames[step])

    def _lines(self, lane: Box, curves: Array) -> None:
        self._fill(lane, facecolor=PANEL)
        across = lane.left + (np.arange(len(curves)) + 0.5) * lane.width / len(curves)
        for curve, colour in zip(curves.T, SERIES, strict=False):
            up = lane.bottom - 3 - curve * (lane.height - 6)
            self._axes.plot(across, up, ".-", color=colour, lw=0.9, ms=1.2)

    def _rewards(self, lane: Box, rewards: Array) -> None:
        self._fill(lane, facecolor=PANEL)
        largest = np.abs(np.nan_to_num(self._reel.reward)).max()
        for step in np.flatnonzero(np.nan_to_num(rewards)).tolist():
            height = lane.height * max(0.15, min(1.0, abs(rewards[step]) / largest))
            bar = lane.part(step + 0.08, step + 0.92, len(rewards))
            colour = AMBER if rewards[step] > 0 else RED
            self._fill(bar._replace(top=lane.bottom - height, height=height), facecolor=colour)

    def _names(self, box: Box, episodes: Array, steps: Array) -> None:
        """Over each episode in the chunk, its steps and as much of the end of its id as fits."""
        real = int((episodes >= 0).sum())
        starts = sorted({0, *np.flatnonzero(steps == 0).tolist()}) if real else []
        for start, stop in zip(starts, [*starts[1:], real], strict=False):
            part = box.part(start, stop if stop < real else len(steps), len(steps))
            span = f"{steps[start]:,}\N{EN DASH}{steps[stop - 1]:,}"
            room = int(part.width / _LETTER) - len(span) - 4
            name = printable(self._reel.ids[episodes[start]])
            name = name if len(name) <= room else f"…{name[-room:]}" if room > 3 else ""
            if room >= -3:
                self._text(part.left, box.top - 7, f"{span}   {name}")

    def _legend(self, y: float) -> None:
        x = self._page.chunk(0, 0).left
        self._start(Box(x, y - 5, 8, 10))
        self._text(x + 12, y, "an episode starts: the state is reset", size=8)
        self._carry(x + 182, y)
        self._text(x + 193, y, "the state is carried", size=8)
        self._padding(Box(x + 296, y - 5, 18, 10))
        self._text(x + 320, y, "padding", size=8)
        for offset, colour, word in ((376, AMBER, "reward"), (440, RED, "negative reward")):
            self._fill(Box(x + offset, y - 4, 10, 7), facecolor=colour)
            self._text(x + offset + 15, y, word, size=8)

    def _start(self, box: Box) -> None:
        self._fill(box._replace(left=box.left - 2, width=3), facecolor=GREEN, zorder=5)
        self._axes.plot(box.left + 3, box.top + 4, ">", color=GREEN, ms=6, mew=0, zorder=5)

    def _carry(self, x: float, y: float) -> None:
        self._text(x, y, "→", size=12, ha="center")

    def _padding(self, box: Box) -> None:
        self._fill(box, facecolor=PANEL, edgecolor=LINE, hatch="////", zorder=4)

    def _fill(self, box: Box, **look: Any) -> None:
        self._axes.add_artist(Rectangle(box[:2], box.width, box.height, lw=0, **look))

    def _image(self, box: Box, pixels: Array) -> None:
        extent = box.left, box.right, box.bottom, box.top
        self._axes.imshow(pixels, extent=extent, aspect="auto", interpolation="nearest")

    def _text(self, x: float, y: float, text: object, **look: Any) -> None:
        self._axes.text(x, y, str(text), **{"size": 7, "color": FAINT, "va": "center", **look})


def _scaled(values: Array, mask: Array) -> Array:
    """Each dimension from 0 to 1 over the real steps. NaN in padding."""
    shown = np.where(mask[..., None] & np.isfinite(values), values, np.nan)
    low, high = np.fmin.reduce(shown, axis=(0, 1)), np.fmax.reduce(shown, axis=(0, 1))
    return np.asarray(0.5 + (shown - (low + high) / 2) / np.where(high > low, high - low, 1))


def _liveliest(curves: Array) -> Array:
    """The first dimensions that change at all, as many as there are colours."""
    still = ~(np.abs(curves - 0.5) > 0).any(axis=(0, 1))
    return curves[..., np.argsort(still, kind="stable")[: len(SERIES)]]


def _action_colours(reel: Reel) -> Array:
    """(stream, step, line, RGBA). A class is one line, and each number of a vector is another."""
    if reel.action.ndim == 2:
        pastels = [*colormaps["tab20"](range(1, 20, 2)), *colormaps["Set3"]([1, 0, 3, 9, 6, 5, 4])]
        return np.asarray(np.take(pastels, reel.action[..., None] % len(pastels), axis=0))
    return np.asarray(colormaps["Blues"](0.08 + 0.85 * _scaled(reel.action, reel.mask)))
