"""All that one worker process holds for one client."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seqloader import limits
from seqloader.catalog.discovery import discover
from seqloader.catalog.indexing import index
from seqloader.episode import Episode, dump_episodes, load_episodes
from seqloader.errors import UsageError
from seqloader.fields import Steps
from seqloader.pool import Pool
from seqloader.transport.crew import Brief
from seqloader.worker.job import Job
from seqloader.worker.worker import Worker


class Desk:
    """A local loader's job and episodes come in the brief. A remote one's come as plain data."""

    def __init__(
        self, brief: Brief, begin: Callable[[int], None], tick: Callable[[], None]
    ) -> None:
        self._brief, self._begin, self._tick = brief, begin, tick
        self._episodes: dict[int, Episode] = dict(enumerate(brief.episodes))
        self._job = brief.job
        self._plain_job: Any = None
        self._worker: Worker | None = None
        self._reader: tuple[object, Pool] | None = None

    @property
    def has_spare_work(self) -> bool:
        return self._worker is not None and self._worker.pool.filling

    def work_ahead(self) -> None:
        if self._worker:
            self._worker.pool.work_ahead()

    def assign(self, job: Any) -> None:
        """It is built at the first order, whose answer can carry any complaint."""
        self._plain_job = job

    def job(self) -> Job:
        self._job = self._job or Job.load(self._plain_job)
        return self._job

    def worker(self, news: tuple[Sequence[int], Any] | None) -> Worker:
        """The worker for an order, which has learnt of the episodes that came with it."""
        if news:
            if len(self._episodes) > limits.CLIENT_EPISODES:
                raise UsageError(
                    f"A client may name {limits.CLIENT_EPISODES:,} episodes. Use fewer."
                )
            self._episodes.update(zip(news[0], self._load(news[1]), strict=True))
        if self._worker is None:
            self._worker = Worker(
                self.job(), self._episodes, self._brief.cache, self._begin, self._tick
            )
        return self._worker

    def call(self, name: str, arguments: Sequence[Any]) -> object:
        calls: dict[str, Callable[..., object]] = {"catalog": self._catalog, "read": self._read}
        return calls[name](*arguments)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        if self._reader:
            self._reader[1].close()

    def _load(self, plain: Any) -> list[Episode]:
        assert self._brief.root
        return load_episodes(plain, self._brief.root)

    def _catalog(
        self, names: Sequence[str], format: str | None, options: Mapping[str, Any]
    ) -> object:
        root = self._brief.root
        assert root
        catalog = index(discover(names, format, options, root), self._brief.cache, self._tick)
        skipped = [(it.id, it.reason) for it in catalog.skipped]
        return dump_episodes(catalog.episodes, root), skipped

    def _read(self, plain: Any, names: Any, vocabulary: Any, start: int, stop: int) -> Steps:
        (episode,) = self._load(plain)
        step_bytes = sum(it.nbytes for name, it in episode.fields.items() if name in names)
        if (stop - start) * step_bytes > limits.READ_BYTES:
            raise UsageError(f"A read may have {limits.READ_BYTES:,} bytes. Ask for fewer steps.")
        if self._reader is None or self._reader[0] != (names, vocabulary):
            if self._reader:
                self._reader[1].close()
            self._reader = (names, vocabulary), Pool(names, vocabulary, tick=self._tick)
        return self._reader[1].read(episode, start, stop)[0]
