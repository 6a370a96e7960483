"""D4RL: flat columns that hold all episodes end to end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seqloader.errors import whole_number
from seqloader.sources.base import Entry
from seqloader.sources.boundaries import split_at_ends
from seqloader.sources.hdf5.base import Hdf5
from seqloader.sources.hdf5.ends import read_flags
from seqloader.sources.hdf5.stored import Table

if TYPE_CHECKING:
    from seqloader.sources.hdf5.node import Node


@dataclass(frozen=True)
class D4RL(Hdf5):
    """An episode ends at a terminal or a time-out. An unfinished last one is kept, as truncated."""

    layout = "HDF5 files with flat observations, actions and terminals"
    marks = ("observations", "actions", "terminals")
    usual_extras = ("infos",)

    max_episode_steps: int | None = None
    """The environment's step limit, at which to cut, for files that have no `timeouts`."""
    ignore_terminals: bool = False
    """For the mazes, where a terminal marks a goal and nothing is reset."""

    def __post_init__(self) -> None:
        if self.max_episode_steps is not None:
            whole_number("max_episode_steps", self.max_episode_steps)

    def entries(self, root: "Node") -> Iterator[Entry]:
        table = Table.of_actions(root.file, root["actions"])
        table.add_observations(root["observations"], root.get("next_observations"))
        table.add("reward", root.get("rewards"))
        self.add_extras(table, root)
        terminals = None if self.ignore_terminals else root["terminals"]
        return split_table(table, terminals, root.get("timeouts"), self.max_episode_steps)


def split_table(
    table: Table, terminals: "Node | None", timeouts: "Node | None", longest: int | None = None
) -> Iterator[Entry]:
    """The episodes of flat columns, keyed by their numbers. An empty table gives an empty one."""
    info = {"task": table.path.stem}
    if not table.length:
        yield table.entry("", False, info)
    ends = split_at_ends(read_flags(table, terminals), read_flags(table, timeouts))
    parts = (
        (range(first, min(first + (longest or stop), stop)), stop, terminated)
        for start, stop, terminated in ends
        for first in range(start, stop, longest or stop)
    )
    for number, (steps, stop, terminated) in enumerate(parts):
        yield table.entry(str(number), terminated and steps.stop == stop, info, steps)
