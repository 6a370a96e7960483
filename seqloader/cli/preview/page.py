"""Where things go on a preview, in points from its top left corner."""

from dataclasses import dataclass
from typing import NamedTuple

from seqloader.cli.preview.reel import Reel

MARGIN, TILES = 14.0, 6

_GUTTER, _HEADER, _FOOTER = 58.0, 50.0, 24.0
_PANEL, _BETWEEN_PANELS, _BETWEEN_ROWS = 276.0, 20.0, 8.0
_NAME, _CURVES, _CLASSES, _NUMBERS, _REWARD, _SEAM = 13.0, 54.0, 12.0, 26.0, 7.0, 2.0
_NARROWEST = 640.0


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    @property
    def middle(self) -> float:
        return self.top + self.height / 2

    def part(self, start: float, stop: float, of: int) -> "Box":
        step = self.width / of
        return self._replace(left=self.left + start * step, width=(stop - start) * step)


@dataclass(frozen=True)
class Page:
    """Each stream has a row of three lanes. A video adds a monitor at the end of each row."""

    reel: Reel
    video: bool = False

    @property
    def lanes(self) -> dict[str, float]:
        """Their heights."""
        seen = {"vector": _CURVES}
        if self.reel.frames is not None:
            seen = {"screen": min(_PANEL / TILES / self._aspect, 2 * _CURVES)}
        action = _CLASSES if self.reel.action.ndim == 2 else _NUMBERS
        return {**seen, "action": action, "reward": _REWARD}

    @property
    def size(self) -> tuple[float, float]:
        last = self.reel.streams - 1
        end = self.monitor(last) or self.chunk(last, self.reel.batches - 1)
        return max(_NARROWEST, end.right + MARGIN), end.bottom + _BETWEEN_ROWS + _FOOTER

    def chunk(self, stream: int, batch: int) -> Box:
        height = sum(self.lanes.values()) + 2 * _SEAM
        left = MARGIN + _GUTTER + batch * (_PANEL + _BETWEEN_PANELS)
        return Box(
            left, _HEADER + _NAME + stream * (_NAME + height + _BETWEEN_ROWS), _PANEL, height
        )

    def lanes_of(self, stream: int, batch: int) -> list[Box]:
        box, boxes = self.chunk(stream, batch), []
        for height in self.lanes.values():
            boxes.append(box._replace(height=height))
            box = box._replace(top=box.top + height + _SEAM)
        return boxes

    def monitor(self, stream: int) -> Box | None:
        if not self.video or self.reel.frames is None:
            return None
        last = self.chunk(stream, self.reel.batches - 1)
        height = last.height + _NAME
        width = min(height * self._aspect, _PANEL)
        return Box(last.right + _BETWEEN_PANELS, last.top - _NAME, width, height)

    @property
    def _aspect(self) -> float:
        assert self.reel.frames is not None
        height, width = self.reel.frames.shape[2:4]
        return float(width / height)
