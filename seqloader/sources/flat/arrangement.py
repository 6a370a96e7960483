"""From the shapes that environments use to the shapes of fields."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from seqloader.errors import one_of, whole_number
from seqloader.fields import Array, has_channels_last, under


@dataclass(frozen=True)
class Arrangement:
    """The options that all flat arrays take."""

    channels: Literal["auto", "first", "last"] = "auto"
    """Where the stored images have their channels."""
    flatten: bool = False
    """Make each observation one vector, in its stored order, even if it looks like an image."""
    max_episode_steps: int | None = None
    """The environment's step limit. An episode that reaches it ends there, as truncated."""

    def __post_init__(self) -> None:
        one_of("channels", self.channels, "auto", "first", "last")
        one_of("flatten", self.flatten, False, True)
        if self.max_episode_steps is not None:
            whole_number("max_episode_steps", self.max_episode_steps)

    def arrange(self, name: str, rows: Array) -> Array:
        """Stored rows of the field or section `name`, in that field's shape. It may be a view."""
        shape = rows.shape[1:]
        if name == "reward":
            if math.prod(shape) != 1:
                raise ValueError(f"the rewards have the shape {list(shape)} a step, not one number")
            return rows.reshape(len(rows))
        if under(name, "action", "executed_action"):
            return rows[:, 0] if shape == (1,) and rows.dtype.kind != "f" else rows
        if not under(name, "obs"):
            return rows
        if self.flatten:
            return rows.reshape(len(rows), math.prod(shape))
        if len(shape) == 2 and rows.dtype == np.uint8:
            return rows[:, None]
        if len(shape) == 3 and self._channels_last(shape):
            return rows.transpose(0, 3, 1, 2)
        return rows

    def _channels_last(self, shape: tuple[int, ...]) -> bool:
        return has_channels_last(shape) if self.channels == "auto" else self.channels == "last"


def field_name(name: str, arranged: Array) -> str:
    """A lone observation is named for the part of the batch that it becomes."""
    if name != "obs":
        return name
    return "obs/screen" if arranged.ndim == 4 else "obs/vector"
