"""What the actions of a dataset are like: how often each is taken, and where nothing happens."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from seqloader.catalog.episodes import Episodes
from seqloader.fields import Array, Field, Steps, under

_SAMPLE_NUMBERS = 2_000_000  # of one continuous action
_STRETCHES_KEPT = 10
_MOST_VALUES = 10_000  # an integer with more values is no class


class Stretch(NamedTuple):
    """Steps that all have the same action, and no reward."""

    length: int
    start: int
    episode: str
    episode_length: int


@dataclass
class Habits:
    steps: int = 0
    counts: dict[str, Counter[int]] = field(default_factory=dict)
    """For each discrete action, the steps by value."""
    samples: dict[str, list[Array]] = field(default_factory=dict)
    """For each other action, evenly spaced rows."""
    idle_steps: int = 0
    longest: list[Stretch] = field(default_factory=list)

    @classmethod
    def of(cls, episodes: Episodes, shortest_idle: int) -> "Habits":
        habits, total = cls(), episodes.steps
        actions = {name: it for name, it in episodes.fields.items() if under(name, "action")}
        if not actions:
            return habits
        names = [*actions, *["reward"] * ("reward" in episodes.fields)]
        for episode, steps in episodes.each(names, label="reading actions"):
            for name in actions:
                if name in steps and steps[name].shape[1:] == actions[name].shape:
                    habits._tally(name, actions[name], steps[name], total)
            found = [
                Stretch(length, start, episode.id, episode.length)
                for start, length in idle_runs(steps, shortest_idle)
            ]
            habits.steps += episode.length
            habits.idle_steps += sum(it.length for it in found)
            habits.longest = heapq.nlargest(_STRETCHES_KEPT, habits.longest + found)
        return habits

    def _tally(self, name: str, action: Field, rows: Array, total: int) -> None:
        rows = rows.reshape(len(rows), -1)
        if rows.shape[1] == 1 and np.dtype(action.dtype).kind != "f":
            values, counts = np.unique(rows.astype(np.int64), return_counts=True)
            if len(tally := self.counts.setdefault(name, Counter())) < _MOST_VALUES:
                tally.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        else:
            stride = 1 + total * rows.shape[1] // _SAMPLE_NUMBERS
            sample = rows[-self.steps % stride :: stride]
            self.samples.setdefault(name, []).append(sample.astype(np.float32))


def idle_runs(steps: Steps, shortest: int) -> list[tuple[int, int]]:
    """The start and length of each long enough run with one action and no reward."""
    if not steps:
        return []
    columns = {name: rows.reshape(len(rows), -1) for name, rows in steps.items()}
    length = len(next(iter(columns.values())))
    goes_on = np.ones(length - 1, bool)  # from each step to the next
    for name, rows in columns.items():
        same = (rows[1:] == 0) & (rows[:-1] == 0) if name == "reward" else rows[1:] == rows[:-1]
        goes_on &= same.all(axis=1)
    edges = np.concatenate([[0], np.flatnonzero(~goes_on) + 1, [length]])
    lengths = np.diff(edges)
    return [(int(edges[at]), int(lengths[at])) for at in np.flatnonzero(lengths >= shortest)]
