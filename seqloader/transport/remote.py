"""Workers on other hosts, as a loader's transport."""

from collections.abc import Iterable, Sequence

from seqloader import limits, wire
from seqloader.episode import Episode, dump_episodes
from seqloader.errors import UsageError
from seqloader.sources.memory import Memory
from seqloader.transport.base import Event, Lane
from seqloader.transport.connections import Connections
from seqloader.transport.hosts import Hosts
from seqloader.worker.job import Job
from seqloader.worker.messages import Order


class RemoteWorkers:
    def __init__(self, hosts: Hosts, job: Job, episodes: Sequence[Episode]) -> None:
        if any(isinstance(episode.recording.source, Memory) for episode in episodes):
            raise UsageError(
                "Remote workers cannot read arrays in memory. Pass a number of workers."
            )
        packed = wire.pack(job.dump())
        self._job, self._episodes = job, episodes
        self._connections = Connections(
            hosts.addresses, hosts.keys, hosts.timeout, lambda link: link.say("job", packed)
        )

    @property
    def progress(self) -> int:
        return self._connections.progress

    @property
    def complete(self) -> bool:
        return self._connections.complete

    def send(self, orders: Iterable[tuple[Lane, Order]]) -> None:
        for lane, order in orders:
            nbytes = self._job.layout(order.width, order.floats).nbytes
            if nbytes > limits.REPLY_BYTES:
                raise UsageError(
                    f"A batch of {nbytes:,} bytes is too large to send. Lower batch_size or steps."
                )
            link = self._connections.link(lane.host)
            link.order(lane.number, order, nbytes, self._describe)
            self._connections.flush(link)

    def poll(self, seconds: float) -> list[Event]:
        return self._connections.poll(seconds)

    def states(self) -> dict[str, str]:
        return self._connections.states()

    def close(self) -> None:
        self._connections.close()

    def _describe(self, numbers: list[int]) -> bytes:
        return wire.pack((numbers, dump_episodes(self._episodes[it] for it in numbers)))
