"""A host's processes and its memory, shared fairly among its clients."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from seqloader import limits
from seqloader.errors import UsageError
from seqloader.fields import Array
from seqloader.progress import log
from seqloader.transport.arena import Arena, Lease
from seqloader.transport.crew import Brief, Crew
from seqloader.worker.messages import Failure
from seqloader_worker.clients import Client, Outflow, Task, Turns

_AT_A_TIME = 2  # one task in hand and one to follow, so that a process never waits for us
_SHARES = 4


class Done(NamedTuple):
    task: Task
    lane: int
    outcome: Any
    """An order's answer, or a call's failure."""
    payload: Any


class Lost(NamedTuple):
    lane: int
    generation: int
    culprit: tuple[Client, tuple[int, int]] | None


@dataclass
class _Lane:
    generation: int = 0
    ready: bool = False
    progress: int = 0
    waiting: Turns = field(default_factory=Turns)
    running: deque[tuple[Task, Array | None]] = field(default_factory=deque)
    briefed: set[int] = field(default_factory=set)


class Floor:
    def __init__(self, processes: int, brief: Brief, memory: int, patience: float) -> None:
        try:
            self._arena = Arena(memory + limits.MIB)
        except (OSError, OverflowError) as error:
            raise UsageError(
                f"{memory:,} bytes cannot be mapped: {error}. Lower --memory."
            ) from error
        self.crew = Crew(processes, brief, self._arena, patience)
        self.lanes, self.largest_block = processes, memory // 2
        self._share = memory // _SHARES
        self._lanes = [_Lane() for _ in range(processes)]
        self._lease: Lease | None = None
        self._outflows: set[Outflow] = set()

    @property
    def generations(self) -> list[int]:
        """How often each process has been replaced. An order for an earlier one is void."""
        return [lane.generation for lane in self._lanes]

    @property
    def busy(self) -> int:
        return sum(bool(lane.running) for lane in self._lanes)

    @property
    def held(self) -> int:
        """Bytes in the making or on the wire, also for clients that have gone."""
        return sum(outflow.held for outflow in self._outflows)

    @property
    def short_of_memory(self) -> bool:
        return any(it.ready and it.waiting and len(it.running) < _AT_A_TIME for it in self._lanes)

    def idlest(self) -> int:
        loads = [(not lane.ready, len(lane.running)) for lane in self._lanes]
        return loads.index(min(loads))

    def add(self, lane: int, task: Task) -> None:
        task.client.tasks += 1
        task.client.task_bytes += task.request_bytes
        self._lanes[lane].waiting.add(task)

    def dismiss(self, client: Client) -> None:
        client.gone = True
        for number, lane in enumerate(self._lanes):
            lane.waiting.remove(client)
            if client.number in lane.briefed:
                lane.briefed.remove(client.number)
                self.crew.send(number, "leave", client.number)

    def start_tasks(self) -> None:
        for number, lane in enumerate(self._lanes):
            while (
                lane.ready
                and len(lane.running) < _AT_A_TIME
                and (task := lane.waiting.take(self._reserve))
            ):
                self._start(number, lane, task)
        self.crew.flush()

    def outcomes(self) -> Iterator[Done | Lost]:
        for number, message, frame in self.crew.receive():
            lane = self._lanes[number]
            if message[0] == "ready":
                lane.ready = True
                continue
            task, block = lane.running.popleft()
            _finish(task)
            if block is None:
                assert frame is not None
                result = np.frombuffer(frame.buffer, np.uint8)
                self._hold(task.client, result)
                yield Done(task, number, message[3], result.data)
            else:
                task.client.outflow.sending(block, message[3])
                yield Done(task, number, message[2], block[: message[3]].data)
        for number, cause, culprit in self.crew.check():
            log.warning("process %d %s, and was replaced", number, cause)
            yield from self._replace(number, cause, culprit)

    def upkeep(self) -> None:
        """Credit progress to those whom it brings nearer their turn, and return unused memory."""
        for number, lane in enumerate(self._lanes):
            if lane.progress != (progress := self.crew.progress_of(number)):
                lane.progress = progress
                for client in {*lane.waiting.clients, *(task.client for task, _ in lane.running)}:
                    client.progress += 1
        self._outflows = {outflow for outflow in self._outflows if outflow.held}
        if not any(lane.briefed for lane in self._lanes):
            self._arena.trim(0)

    def close(self) -> None:
        self.crew.close()
        self._arena.close()

    def _reserve(self, task: Task) -> bool:
        """A client that does not read its answers holds only its own share."""
        held = task.client.outflow.held
        if held and held + task.block_bytes > self._share:
            return False
        self._lease = self._arena.lease(task.block_bytes) if task.block_bytes else None
        return self._lease is not None or not task.block_bytes

    def _hold(self, client: Client, block: Array) -> None:
        client.outflow.hold(block)
        self._outflows.add(client.outflow)

    def _start(self, number: int, lane: _Lane, task: Task) -> None:
        client, lease, self._lease = task.client, self._lease, None
        if client.number not in lane.briefed:
            lane.briefed.add(client.number)
            self.crew.send(number, "job", client.number, client.job)
        if lease:
            order, news = task.body
            self._hold(client, lease.block)
            remote = task.block_bytes, news, client.outflow.slow
            self.crew.send(
                number, "order", client.number, order._replace(offset=lease.offset), remote
            )
        else:
            self.crew.send(number, "call", client.number, task.id, *task.body)
        lane.running.append((task, lease.block if lease else None))

    def _replace(
        self, number: int, cause: str, culprit: tuple[int, int] | None
    ) -> Iterator[Done | Lost]:
        lane = self._lanes[number]
        self._lanes[number] = _Lane(lane.generation + 1)
        running = [task for task, _ in lane.running]
        blamed = next((task for task in running if culprit and task.id == culprit[0]), None)
        for task in (*running, *lane.waiting.remove()):
            _finish(task)
            if task.kind == "call" and task is blamed:
                message = f"The worker process {cause}. Check the host's log and memory."
                yield Done(task, number, Failure(0, "unreachable", message), None)
            elif task.kind == "call" and not task.client.gone:
                self.add(number, task)
        yield Lost(
            number, lane.generation + 1, (blamed.client, culprit) if blamed and culprit else None
        )


def _finish(task: Task) -> None:
    task.client.tasks -= 1
    task.client.task_bytes -= task.request_bytes
