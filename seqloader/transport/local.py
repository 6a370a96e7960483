"""Workers on this host, which write into the loader's shared memory."""

import math
import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import zmq

from seqloader.progress import log
from seqloader.transport.arena import Arena
from seqloader.transport.base import HERE, Answered, Event, Joined, Lane, Left
from seqloader.transport.crew import Brief, Crew
from seqloader.worker.messages import Answer, Order
from seqloader.worker.worker import Worker


class Processes:
    def __init__(self, count: int, brief: Brief, arena: Arena, patience: float) -> None:
        self._crew = Crew(count, brief, arena, patience)
        self._lanes = [Lane(HERE, number) for number in range(count)]
        self._poller = zmq.Poller()
        self._poller.register(self._crew.socket, zmq.POLLIN)

    @property
    def progress(self) -> int:
        return self._crew.progress

    @property
    def complete(self) -> bool:
        return self._crew.ready

    def send(self, orders: Iterable[tuple[Lane, Order]]) -> None:
        for lane, order in orders:
            self._crew.send(lane.number, "order", 0, order)
        self._crew.flush()

    def poll(self, seconds: float) -> list[Event]:
        if seconds:
            self._poller.poll(math.ceil(seconds * 1000))
        events: list[Event] = []
        for number, message, frame in self._crew.receive():
            if message[0] == "ready":
                events.append(Joined(self._lanes[number], HERE))
            else:
                block = None if frame is None else np.frombuffer(frame.buffer, np.uint8)
                events.append(Answered(self._lanes[number], Answer.load(message[2]), block))
        for number, cause, culprit in self._crew.check():
            log.warning("worker %d %s, and was replaced", number, cause)
            events.append(Left(self._lanes[number], culprit))
        return events

    def states(self) -> dict[str, str]:
        return dict(zip(map(str, self._lanes), self._crew.states(), strict=True))

    def close(self) -> None:
        self._crew.close()


class InProcess:
    """`workers=0`: an order is filled when its answer is awaited."""

    complete = True
    progress = 0

    def __init__(self, brief: Brief, arena: Arena) -> None:
        assert brief.job
        self._worker, self._arena = Worker(brief.job, brief.episodes, brief.cache), arena
        self._lane = Lane(HERE, 0)
        self._orders: deque[Order] = deque()
        self._news: list[Event] = [Joined(self._lane, HERE)]

    def send(self, orders: Iterable[tuple[Lane, Order]]) -> None:
        self._orders.extend(order for _, order in orders)

    def poll(self, seconds: float) -> list[Event]:
        events, self._news = self._news, []
        if self._orders:
            order = self._orders.popleft()
            nbytes = self._worker.job.layout(order.width, order.floats).nbytes
            if order.offset is None:
                block = np.empty(nbytes, np.uint8)
                events.append(Answered(self._lane, self._worker.fill(order, block), block))
            else:
                block = self._arena.region(order.offset, nbytes)
                events.append(Answered(self._lane, self._worker.fill(order, block)))
        return events

    def states(self) -> dict[str, str]:
        return {str(self._lane): "in this process"}

    def close(self) -> None:
        self._worker.close()


def usable_cores() -> int:
    """The cores that this process may run on, within its cgroup's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    cgroup = Path("/sys/fs/cgroup")
    quotas = [
        [cgroup / "cpu.max"],
        [cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"],
    ]
    with suppress(OSError):
        own = cgroup / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        quotas += [[folder / "cpu.max"] for folder in (own, *own.parents)]
    for files in quotas:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
