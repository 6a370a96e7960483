"""Where a dataset's files are: on this host, or behind remote workers."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from seqloader.cache.folder import Cache
from seqloader.catalog.discovery import discover
from seqloader.catalog.indexing import Catalog, index
from seqloader.episode import Episode
from seqloader.fields import Steps
from seqloader.pool.pool import Pool, Vocabulary

Read = Callable[[Episode, int, int], Steps]


class Origin(Protocol):
    def catalog(
        self, names: Sequence[str], format: str | None, options: Mapping[str, Any]
    ) -> Catalog: ...

    def reader(
        self, names: Collection[str] | None, vocabulary: Vocabulary
    ) -> AbstractContextManager[Read]:
        """Give a function from (episode, start, stop) to the stored fields `names`."""


@dataclass(frozen=True)
class ThisHost:
    cache: Cache | None

    def catalog(
        self, names: Sequence[str], format: str | None, options: Mapping[str, Any]
    ) -> Catalog:
        return index(discover(names, format, options), self.cache, lambda: None)

    @contextmanager
    def reader(self, names: Collection[str] | None, vocabulary: Vocabulary) -> Iterator[Read]:
        with closing(Pool(names, vocabulary)) as pool:
            yield lambda episode, start, stop: pool.read(episode, start, stop)[0]
