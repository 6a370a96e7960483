"""Stable Baselines' expert recordings: one `.npz`, whose observations may be image files."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from seqloader.errors import DataError
from seqloader.fields import Array, Field
from seqloader.sources.access import reading
from seqloader.sources.base import Column, Entry
from seqloader.sources.flat import pictures
from seqloader.sources.flat.archive import Rows, row_readers
from seqloader.sources.flat.layout import field_name
from seqloader.sources.flat.npz import FlatNpz
from seqloader.sources.npy import Npz

_IMAGES = "images"


class _Images(NamedTuple):
    """An episode's image files, as they were when the dataset was opened."""

    first: int
    last: int
    shift: int = pictures.AS_RECORDED
    shape: tuple[int, ...] = ()
    stamp: str = ""
    """The cache files an episode under its `where`, so a replaced image means a fresh copy."""


@dataclass(frozen=True)
class StableBaselines(FlatNpz):
    """`episode_starts` splits the steps. Nothing tells a time-out from a true end."""

    layout = "an .npz with obs, actions and episode_starts"
    members: ClassVar[Mapping[str, str]] = {
        "obs": "obs",
        "actions": "action",
        "rewards": "reward",
        "episode_starts": "episode_starts",
        "episode_returns": "episode_returns",
    }
    required = "obs", "actions", "episode_starts"
    telling = {"episode_starts", "obs"}, {"episode_returns", "obs"}, {"episode_starts", "actions"}

    def index(self, path: Path) -> list[Entry]:
        entries = super().index(path)
        with Npz(path) as archive:
            if archive.header("obs").dtype.kind not in "US":
                return entries
        for number, entry in enumerate(entries):
            where = dict(entry.where)
            where[_IMAGES] = _Images(*where.pop("obs/vector")[1:])
            entries[number] = replace(entry, access="decoded", where=where)
        return self._with_images(path, entries)

    def choose(self, found: dict[Path, list[Entry]]) -> dict[Path, list[Entry]]:
        """Look at the images again, since the index is kept for as long as the archive stays."""
        fresh = dict(found)
        for path, entries in found.items():
            if _IMAGES in entries[0].where:
                with suppress(DataError), reading(path):  # each episode reports it when read
                    fresh[path] = self._with_images(path, entries)
        return fresh

    def open(self, path: Path, entry: Entry, names: Collection[str]) -> dict[str, Column]:
        columns = super().open(path, entry, [name for name in names if name in entry.where])
        for name in set(names) - columns.keys():
            images = _Images(*entry.where[_IMAGES])
            recorded = row_readers(path, ["obs"])["obs"](images.first, images.last)
            files = pictures.locate(recorded, path.parent, images.shift)
            columns[name] = self._column(files, np.empty(images.shape, entry.fields[name].dtype))
        return columns

    def _with_images(self, path: Path, entries: list[Entry]) -> list[Entry]:
        with Npz(path) as archive:
            recorded = archive.read("obs")
        shift = pictures.find_shift(recorded, path.parent)
        spans = [_Images(*entry.where[_IMAGES])[:2] for entry in entries]
        firsts = recorded[[first for first, _ in spans]]
        picture = _any_picture(pictures.locate(firsts, path.parent, shift))
        sample = self._arranged(picture[None])
        fields = {field_name("obs", sample): Field.of(sample)}
        fields |= {name: it for name, it in entries[0].fields.items() if name in entries[0].where}

        def refreshed(entry: Entry, first: int, last: int) -> Entry:
            stamp = pictures.stamp_of(pictures.locate(recorded[first:last], path.parent, shift))
            images = tuple(_Images(first, last, shift, picture.shape, stamp))
            return replace(entry, fields=fields, where={**entry.where, _IMAGES: images})

        return [refreshed(entry, *span) for entry, span in zip(entries, spans, strict=True)]

    def _column(self, files: list[Path], like: Array) -> Column:
        for file in files:
            pictures.require(file)
        return Rows(
            len(files), lambda a, b: self._arranged(pictures.read_pictures(files[a:b], like))
        )

    def _arranged(self, images: Array) -> Array:
        return replace(self, channels="last").arrange("obs", images)


def _any_picture(files: list[Path]) -> Array:
    """One damaged image must not cost the other episodes."""
    for file in files[:-1]:
        with suppress(DataError):
            return pictures.read_picture(file)
    return pictures.read_picture(files[-1])
