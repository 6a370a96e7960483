"""The packs on disk: a shelf for each folder of source files, and one budget over them all.

Whoever uses a shelf holds a shared lock on it. When the budget runs out, whole shelves that nobody
uses are evicted, and after that nothing is admitted: LRU would never hit on a cyclic scan.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from seqloader import hashing
from seqloader.cache.locks import is_at, lock

_OURS = re.compile(r"[0-9a-f]{32}(\.pack|\.part)?")
_LEASE = "in-use"
_LEASES_HELD = 32
_RECOUNT_SECONDS = 30.0
_LEDGER_WAIT = 2.0


@dataclass(frozen=True)
class Shelf:
    """A report on the packs made from one folder."""

    path: Path
    source: str
    packs: int
    nbytes: int
    used_at: float


class Shelves:
    """Methods raise `OSError` where the folder is full, read-only or gone."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget = folder, budget
        self._leases: dict[Path, BinaryIO] = {}
        self._counted_at = -_RECOUNT_SECONDS

    def place(self, source: Path, name: str) -> Path:
        """Where the pack `name` of a recording in the folder `source` belongs."""
        shelf = self._folder / hashing.digest(os.fsencode(source))
        if shelf not in self._leases or not is_at(self._leases[shelf], shelf / _LEASE):
            with suppress(OSError):  # a read-only cache can still be read
                self._lease(shelf, source)
        return shelf / f"{hashing.digest(os.fsencode(name))}.pack"

    def charge(self, nbytes: int) -> bool:
        """Add to the bytes in use, or say that the budget has no room. Refunds are negative."""
        ledger = lock(self._folder / "ledger", wait=_LEDGER_WAIT)
        if ledger is None:
            return False
        with ledger:
            text = ledger.read(32)
            used = int(text) if text.strip().isdigit() else self._recount()
            full = nbytes > 0 and used + nbytes > self._budget
            if full and time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
                used = self._make_room(nbytes)
            granted = nbytes <= 0 or used + nbytes <= self._budget
            os.pwrite(ledger.fileno(), b"%20d" % max(0, used + nbytes * granted), 0)
            return granted

    def remove(self, path: Path) -> None:
        nbytes = path.stat().st_size
        path.unlink()
        self.charge(-nbytes)

    def survey(self) -> list[Shelf]:
        """All shelves, the least recently used first."""
        found = []
        for shelf in _ours(self._folder):
            sizes = [_size(path) for path in _ours(shelf)]
            source, used_at = "", 0.0
            with suppress(OSError):
                source = os.fsdecode((shelf / _LEASE).read_bytes())
                used_at = (shelf / _LEASE).stat().st_mtime
            found.append(Shelf(shelf, source, len(sizes), sum(sizes), used_at))
        return sorted(found, key=lambda shelf: shelf.used_at)

    def clear(self) -> None:
        """Remove every pack. Readers keep what they have open, and decode the rest again."""
        for shelf in _ours(self._folder):
            _empty(shelf)
        (self._folder / "ledger").unlink(missing_ok=True)

    def close(self) -> None:
        while self._leases:
            shelf, lease = self._leases.popitem()
            with lease, suppress(OSError):
                self._sweep(shelf)

    def _lease(self, shelf: Path, source: Path) -> None:
        if shelf in self._leases or len(self._leases) >= _LEASES_HELD:
            self._leases.pop(shelf if shelf in self._leases else next(iter(self._leases))).close()
        if lease := lock(shelf / _LEASE, shared=True, wait=_LEDGER_WAIT):
            self._leases[shelf] = lease
            lease.write(os.fsencode(source))
            self._sweep(shelf)

    def _sweep(self, shelf: Path) -> None:
        """Remove what killed writers left."""
        for path in _ours(shelf):
            if path.suffix == ".part" and (orphan := lock(path)):
                with orphan:
                    self.remove(path)

    def _recount(self) -> int:
        return sum(shelf.nbytes for shelf in self.survey())

    def _make_room(self, nbytes: int) -> int:
        shelves = self.survey()
        used = sum(shelf.nbytes for shelf in shelves)
        for shelf in shelves:
            if used + nbytes > self._budget and (unused := lock(shelf.path / _LEASE)):
                with unused:
                    _empty(shelf.path)
                used -= shelf.nbytes
        if used + nbytes > self._budget:
            self._counted_at = time.monotonic()
        return used


def _ours(folder: Path) -> Iterator[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        for path in folder.iterdir():
            if _OURS.fullmatch(path.name) and not path.is_symlink():
                yield path


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _empty(shelf: Path) -> None:
    for path in [*_ours(shelf), shelf / _LEASE]:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
    with suppress(OSError):
        shelf.rmdir()
