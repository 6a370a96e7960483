"""Episodes that are already in memory."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from seqloader.fields import Steps
from seqloader.sources.base import Column, Entry, Source


@dataclass(frozen=True, eq=False)
class Memory(Source):
    """Columns by episode key. It has no files, and reaches local workers as a copy."""

    layout = "arrays in memory"

    episodes: Mapping[str, tuple[Entry, Steps]] = field(compare=False, repr=False)

    def claims(self, path: Path) -> bool:
        return False

    def files(self, path: Path) -> list[Path]:
        return []

    def index(self, path: Path) -> Iterable[Entry]:
        return [entry for entry, _ in self.episodes.values()]

    def open(self, path: Path, entry: Entry, names: Collection[str]) -> Mapping[str, Column]:
        columns = {name: self.episodes[entry.key][1][name].view() for name in names}
        for column in columns.values():
            column.flags.writeable = False
        return columns
