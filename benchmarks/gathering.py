"""Batches of windows from a table, as fast as numpy makes them. Peers and limits share this."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from benchmarks.checking import Delivery
from benchmarks.table import Array, Columns, Table


class Windows:
    """Item i is a whole time-major batch, so there is nothing to collate.

    Its windows are full and drawn beforehand, its labels are stored, and nothing is flipped.
    """

    def __init__(self, table: Table, steps: int, width: int, dtype: str) -> None:
        self.table, self.dtype = table, dtype
        self.shape = (steps, width, *table.columns[table.main].shape[1:])
        self._starts = table.windows(steps, width)
        self._offsets = np.arange(steps)[:, None]

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> Columns:
        return self.fill(index, np.empty(self.shape, self.dtype))

    def map_pages(self) -> None:
        """Have every page of the table in memory, and mapped in this process."""
        for column in self.table.columns.values():
            column.reshape(-1).view("uint8")[::4096].sum()

    def rows(self, index: int) -> Array:
        rows: Array = self._starts[index % len(self._starts)] + self._offsets
        return rows

    def fill(self, index: int, out: Array) -> Columns:
        """The batch, with its largest array written to `out` in a single copy."""
        rows, columns, main = self.rows(index), self.table.columns, self.table.main
        if out.dtype == columns[main].dtype:
            columns[main].take(rows, axis=0, out=out, mode="clip")
        else:
            for column, start in enumerate(rows[0]):
                out[:, column] = columns[main][start : start + len(rows)]
        return {**self.small_columns(rows), main: out}

    def small_columns(self, rows: Array) -> Columns:
        return {
            name: it[rows] for name, it in self.table.columns.items() if name != self.table.main
        }

    def into_one_buffer(self) -> Iterator[Delivery]:
        """The limit for one core. No loader may do this, as each batch destroys the last."""
        out = np.empty(self.shape, self.dtype)
        return (delivery(self.fill(index, out), self.table) for index in count())


def delivery(batch: Mapping[str, Any], table: Table) -> Delivery:
    return Delivery(*(np.asarray(batch[name]) for name in (table.main, "episode", "step")))
