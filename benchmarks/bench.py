"""What every contender is told: the main job, the sizes and the folders."""

import os
from dataclasses import dataclass
from pathlib import Path

STREAMS, BATCH, STEPS, CLUSTERS = 16, 4, 100, 120


class NotRunError(Exception):
    """A contender needs something that this machine lacks."""


class WrongError(Exception):
    """A contender delivered something other than the data."""


@dataclass(frozen=True)
class Scale:
    name: str
    seconds: float
    """How long a steady rate is timed."""
    episodes: int
    video_frames: int
    atari_played: int
    """Steps of real play, which the Atari files repeat."""
    atari_file: int
    atari_checkpoint: int
    clips: int
    many_episodes: int
    far_batch: int


FULL = Scale("full", 1.0, 48, 1162, 50_000, 250_000, 1_000_000, 200, 100_000, 1_000_000)
QUICK = Scale("quick", 0.3, 16, 300, 2_000, 6_000, 20_000, 20, 2_000, 10_000)


@dataclass(frozen=True)
class Bench:
    scale: Scale
    work: Path
    """Generated data and warm caches, which are kept between runs."""
    minerl: Path | None = None
    """The user's MineRL folder, in place of a generated one."""
    minerl_python: Path | None = None

    @property
    def cache(self) -> Path:
        """The default cache of every trial."""
        return self.work / "cache"


def cores() -> int:
    return len(os.sched_getaffinity(0))
