"""What is wrong with episodes, found by reading all of their steps from the source files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import numpy as np

from seqloader import limits
from seqloader.cli.readers import Tick
from seqloader.episode import Episode
from seqloader.errors import DataError, SeqLoaderError, UnreachableError, UsageError
from seqloader.fields import Array, Field, under
from seqloader.pool import Pool
from seqloader.sources.access import reading
from seqloader.transforms.pipeline import check_same_fields

Kind = Literal["damaged", "unreachable", "crashed", "not finite", "different fields"]

_CHUNK_BYTES = 16 * limits.MIB


@dataclass(frozen=True)
class Finding:
    episode: str
    kind: Kind
    message: str
    """The file, the cause and the remedy."""

    @classmethod
    def of(cls, episode: str, error: SeqLoaderError) -> "Finding":
        kind: Kind = "unreachable" if isinstance(error, UnreachableError) else "damaged"
        return cls(episode, kind, str(error))

    @classmethod
    def crash(cls, episode: str, path: object, cause: str) -> "Finding":
        remedy = "Download it again, or remove it; if it is sound, check the memory and the mount."
        error = DataError(path, f"the process that read it {cause}, twice", remedy)
        return cls(episode, "crashed", str(error))


def examine(units: Sequence[list[Episode]], tick: Tick) -> Iterator[list[Finding]]:
    with closing(Pool(None, {}, tick=tick)) as pool:
        for unit in units:
            sequential = unit[0].entry.access == "sequential"
            found: dict[Episode, Finding] = {}
            try:
                for episode, name, start, rows in (
                    _unpack(unit) if sequential else _read(pool, unit)
                ):
                    tick()
                    if episode not in found and (flaw := _not_finite(episode, name, start, rows)):
                        found[episode] = flaw
            except SeqLoaderError as error:
                found = {it: Finding.of(it.id, error) for it in unit}
            yield list(found.values())


def odd_fields(episodes: Sequence[Episode]) -> Iterator[Finding]:
    """The episodes whose fields are not those of the most, and so cannot share a batch."""
    kinds = {id(it.fields): it.fields for it in episodes}
    plain = {
        key: frozenset((name, Field(it.shape, it.dtype)) for name, it in fields.items())
        for key, fields in kinds.items()
    }
    for usual, _ in Counter(plain[id(it.fields)] for it in episodes).most_common(1):
        for episode in episodes:
            if (own := plain[id(episode.fields)]) != usual:
                try:
                    check_same_fields(dict(sorted(usual)), dict(sorted(own)), "most", "these")
                except UsageError as error:
                    yield Finding(episode.id, "different fields", str(error))


Piece = tuple[Episode, str, int, Array]  # the episode, a field, the step of its first row, rows


def _read(pool: Pool, unit: list[Episode]) -> Iterator[Piece]:
    (episode,) = unit
    rows = max(1, _CHUNK_BYTES // max(1, sum(it.nbytes for it in episode.fields.values())))
    for start in range(0, episode.length, rows):
        # The last read takes in the observation that follows the last step.
        stop = start + rows if start + rows < episode.length else episode.length + 1
        for name, values in pool.read(episode, start, stop)[0].items():
            yield episode, name, start, np.array(values)  # the copy makes a mapped file be read


def _unpack(unit: list[Episode]) -> Iterator[Piece]:
    """Straight from the source, as a pool would first unpack the whole file to disk."""
    recording, episodes = unit[0].recording, {it.entry.key: it for it in unit}
    names = tuple(dict.fromkeys(name for it in unit for name in it.fields))
    seen: Counter[tuple[str, str]] = Counter()
    with reading(recording.path):
        for key, name, rows in recording.source.unpack(recording.path, names):
            if episode := episodes.get(key):
                yield episode, name, seen[key, name] - episode.entry.start, rows
                seen[key, name] += len(rows)
            else:
                yield unit[0], name, 0, rows[:0]  # passing over it is progress too
    for key, episode in episodes.items():
        for name in episode.fields:
            if seen[key, name] < (needed := episode.entry.start + episode.length):
                cause = (
                    f"{name} of {episode.id} has {seen[key, name]} rows, and {needed} are needed"
                )
                raise DataError(recording.path, cause)


def _not_finite(episode: Episode, name: str, start: int, rows: Array) -> Finding | None:
    """Extras are spared: a NaN there is often how a format says that a value is absent."""
    if rows.dtype.kind != "f" or under(name, "extras"):
        return None
    steps = start + np.flatnonzero(~np.isfinite(rows).all(axis=tuple(range(1, rows.ndim))))
    if not len(steps := steps[(steps >= 0) & (steps < episode.length)]):
        return None
    cause = f"{name} is NaN or infinite, first at step {steps[0]}"
    remedy = "Remove the episode, or leave it out with episodes.filter."
    error = DataError(episode.recording.path / episode.entry.key, cause, remedy)
    return Finding(episode.id, "not finite", str(error))
