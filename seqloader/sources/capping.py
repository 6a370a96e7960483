"""A cap on the steps that are taken from a run of episodes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from seqloader.sources.base import Entry


class Cap:
    """Room for `steps` steps, or for any number. The episode that fills it is cut."""

    def __init__(self, steps: int | None) -> None:
        self._room = steps

    @property
    def full(self) -> bool:
        return self._room == 0

    def take(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if self._room is None:
                yield entry
            elif self._room:
                length = min(entry.length, self._room)
                self._room -= length
                whole = length == entry.length
                yield entry if whole else replace(entry, length=length, terminated=False)
