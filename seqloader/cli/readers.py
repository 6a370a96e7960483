"""Running one function over many items in processes, any of which may crash or hang on a file."""

import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from typing import Any, Generic, TypeVar

from seqloader.episode import Episode
from seqloader.errors import SeqLoaderError
from seqloader.transport.clock import Clock
from seqloader.transport.local import usable_cores
from seqloader.transport.spawning import cause_of_death, environment

Item = TypeVar("Item")
Result = TypeVar("Result")
Tick = Callable[[], None]
Work = Callable[[Sequence[Item], Tick], Iterable[Result]]
"""Gives one result for each item, in order, and calls the tick for as long as it gets on."""

_START_SECONDS = 60.0
_PATIENCE_SECONDS = 120.0
_POLL_SECONDS = 0.25
_MOST_AT_ONCE = 64
_SHARES_PER_PROCESS = 8
_TRIES = 2  # a process can die through no fault of its item


@dataclass(frozen=True)
class Lost:
    """The result of an item that no process survived."""

    cause: str


def units(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """What is read at one go: an episode, or all those of a file that has no random access."""
    grouped: dict[object, list[Episode]] = {}
    for it in episodes:
        grouped.setdefault(it.recording if it.entry.access == "sequential" else it, []).append(it)
    return list(grouped.values())


class Readers(Generic[Item, Result]):
    """Iterating gives each item with its result, as they finish."""

    def __init__(self, work: Work[Item, Result], items: Sequence[Item], count: int | None) -> None:
        self._work, self._items = work, items
        self._count = min(usable_cores() if count is None else count, len(items))
        size = max(1, min(_MOST_AT_ONCE, len(items) // (self._count * _SHARES_PER_PROCESS or 1)))
        self._shares = deque(range(len(items))[at : at + size] for at in range(0, len(items), size))
        self._deaths = [0] * len(items)
        self._readers: list[_Reader] = []
        self._clock = Clock()

    def __iter__(self) -> Iterator[tuple[Item, Result | Lost]]:
        if not self._count:
            yield from zip(self._items, self._work(self._items, lambda: None), strict=True)
            return
        try:
            while self._shares or any(it.share for it in self._readers):
                while self._shares and len(self._readers) < self._count:
                    self._readers.append(_Reader(self._clock.now()))
                spoken = wait([it.pipe for it in self._readers], _POLL_SECONDS)
                for reader in list(self._readers):
                    yield from self._attend(reader, reader.pipe in spoken)
        finally:
            while self._readers:
                self._readers.pop().stop()

    def _attend(self, reader: "_Reader", spoken: bool) -> Iterator[tuple[Item, Result | Lost]]:
        try:
            if spoken:
                kind, value = reader.pipe.recv()
                reader.ready, reader.heard_at = True, self._clock.now()
                if kind == "error":
                    raise value
                if kind == "result":
                    number, reader.share = reader.share[0], reader.share[1:]
                    yield self._items[number], value
            if reader.ready and not reader.share:
                reader.heard_at = self._clock.now()
                if self._shares:
                    reader.share = self._shares.popleft()
                    reader.pipe.send((self._work, [self._items[it] for it in reader.share]))
        except (EOFError, OSError):
            yield from self._bury(reader, reader.cause_of_death())
            return
        patience = _PATIENCE_SECONDS if reader.ready else _START_SECONDS
        if self._clock.now() - reader.heard_at > patience:
            yield from self._bury(reader, f"made no progress for {patience:g} s")

    def _bury(self, reader: "_Reader", cause: str) -> Iterator[tuple[Item, Lost]]:
        self._readers.remove(reader)
        reader.stop()
        if not reader.ready:
            raise SeqLoaderError(f"A process {cause} as it started. Pass --processes 0.")
        if share := reader.share:
            self._deaths[share[0]] += 1
            if self._deaths[share[0]] >= _TRIES:
                yield self._items[share[0]], Lost(cause)
                share = share[1:]
        if share:
            self._shares.appendleft(share)


class _Reader:
    """One process. `share` is the items that it still owes."""

    def __init__(self, now: float) -> None:
        self.ready, self.heard_at, self.share = False, now, range(0)
        self.pipe: Any
        self.pipe, theirs = Pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "seqloader.cli.reader", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment(),
                start_new_session=True,  # Ctrl-C is the command's to handle
            )
        except OSError as error:
            raise SeqLoaderError(f"No process can start: {error}. Pass --processes 0.") from error
        finally:
            theirs.close()

    def cause_of_death(self) -> str:
        self.stop()
        return cause_of_death(self._process.returncode or 0)

    def stop(self) -> None:
        """With its pipe closed, a process tidies up and leaves. One that does not is killed."""
        self.pipe.close()
        for _ in range(2):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2 * _POLL_SECONDS)
            self._process.kill()
