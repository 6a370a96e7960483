"""A dataset in figures, as the terminal, the JSON and the report all give it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seqloader.cache.folder import Cache
from seqloader.catalog.episodes import Episodes
from seqloader.catalog.indexing import common_root
from seqloader.cli.cache import decoded_bytes
from seqloader.cli.terminal import count
from seqloader.episode import Recording
from seqloader.fields import Array, Field, screen_name, vector_names
from seqloader.progress import format_bytes
from seqloader.sources.registry import SOURCES

_WORDS_SHOWN = 6


@dataclass(frozen=True)
class Overview:
    episodes: Episodes
    cache: Cache | None
    returns: Array | None
    """None if there are no rewards, or they were not read."""

    @classmethod
    def of(cls, episodes: Episodes, cache: Cache | None, read: bool) -> "Overview":
        known = read and "reward" in episodes.fields
        return cls(episodes, cache, episodes.returns() if known else None)

    @cached_property
    def recordings(self) -> list[Recording]:
        return list(dict.fromkeys(it.recording for it in self.episodes))

    @property
    def root(self) -> Path:
        paths = [it.path for it in self.recordings]
        return paths[0] if len(paths) == 1 else common_root(paths)

    @property
    def formats(self) -> list[str]:
        sources = {type(it.source): it.source for it in self.recordings}
        return [SOURCES.name_of(it) or type(it).__name__ for it in sources.values()]

    @cached_property
    def stored_bytes(self) -> int:
        total = 0
        for path in {file for it in self.recordings for file in it.source.files(it.path)}:
            with suppress(OSError):
                total += path.stat().st_size
        return total

    @cached_property
    def tasks(self) -> dict[str, dict[str, int]]:
        tasks: dict[str, dict[str, int]] = {}
        for it in self.episodes:
            if "task" in it.info:
                task = tasks.setdefault(str(it.info["task"]), {"episodes": 0, "steps": 0})
                task["episodes"] += 1
                task["steps"] += it.length
        return tasks

    def measures(self) -> dict[str, Array]:
        """What each episode has one number of."""
        measures = {"length": np.array([it.length for it in self.episodes], float)}
        if self.returns is not None and (finite := np.isfinite(self.returns)).any():
            measures["return"] = self.returns[finite]
        return measures

    @staticmethod
    def spread(values: Array) -> dict[str, float]:
        middle = {"median": float(np.median(values)), "mean": float(values.mean())}
        return {"min": float(values.min()), **middle, "max": float(values.max())}

    def facts(self) -> dict[str, str | None]:
        total, ended = len(self.episodes), sum(it.terminated for it in self.episodes)
        unread = 0 if self.returns is None else int((~np.isfinite(self.returns)).sum())
        damaged = len(self.episodes.skipped) + unread
        return {
            "format": ", ".join(self.formats),
            "episodes": f"{total:,} ({ended:,} terminated, {total - ended:,} truncated)",
            "steps": f"{self.episodes.steps:,}",
            "on disk": f"{format_bytes(self.stored_bytes)} in "
            + count(len(self.recordings), "recording"),
            "cache": self._cache_need(),
            "damaged": f"{damaged:,} or more; `seqloader check` lists them" if damaged else None,
        }

    def field_rows(self) -> list[tuple[str, str, str, str]]:
        fields = self.episodes.fields
        places = dict.fromkeys(vector_names(fields), "vector") | {screen_name(fields): "screen"}
        return [
            (name, str(it.shape), _type(it), f"batch.{places.get(name) or _place(name)}")
            for name, it in sorted(fields.items(), key=lambda it: _rank(it[0]))
        ]

    def task_rows(self, most: int) -> list[tuple[str, str, str]]:
        """Nothing where there is one task, and it is no news."""
        rows = [(name, it["episodes"], it["steps"]) for name, it in self.tasks.items()]
        if len(rest := rows[most:]) > 1:
            sums = sum(it[1] for it in rest), sum(it[2] for it in rest)
            rows[most:] = [(f"{len(rest):,} more tasks", *sums)]
        return [(name, f"{many:,}", f"{steps:,}") for name, many, steps in rows if len(rows) > 1]

    def plain(self) -> dict[str, Any]:
        spreads = {name: self.spread(it) for name, it in self.measures().items()}
        return {
            "path": self.root,
            "formats": self.formats,
            "episodes": len(self.episodes),
            "terminated": sum(it.terminated for it in self.episodes),
            "steps": self.episodes.steps,
            "length": spreads["length"],
            "return": spreads.get("return"),
            "fields": {
                name: {"shape": it.shape, "dtype": it.dtype, "words": it.words}
                for name, it in self.episodes.fields.items()
            },
            "tasks": self.tasks,
            "stored_bytes": self.stored_bytes,
            "cache_bytes": decoded_bytes(self.episodes),
            "skipped": [{"episode": it.id, "message": it.reason} for it in self.episodes.skipped],
        }

    def _cache_need(self) -> str:
        if not (need := decoded_bytes(self.episodes)):
            return "none needed: it is read in place"
        budget = f", of a budget of {format_bytes(self.cache.budget)}" if self.cache else ""
        return f"needs about {format_bytes(need)}{budget}"


def _type(field: Field) -> str:
    if not field.words:
        return field.dtype
    more = ", ..." * (len(field.words) > _WORDS_SHOWN)
    return f"one of {', '.join(field.words[:_WORDS_SHOWN])}{more}"


def _place(name: str) -> str:
    section, _, key = name.replace("executed_action", "prev_action").partition("/")
    return f"{section}[{key!r}]" if key else section


def _rank(name: str) -> int:
    order = ["obs", "action", "executed_action", "reward"]
    return order.index(section) if (section := name.partition("/")[0]) in order else len(order)
