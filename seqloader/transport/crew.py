"""Worker processes on this host: started, watched, and replaced when they die or hang."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import zmq

from seqloader import limits, wire
from seqloader.cache.folder import Cache
from seqloader.episode import Episode
from seqloader.errors import UsageError, WorkerError
from seqloader.transport.arena import Arena, nameless_file
from seqloader.transport.clock import Clock
from seqloader.transport.sockets import readable, receive_frames
from seqloader.transport.spawning import cause_of_death, environment
from seqloader.worker.job import Job

# A process's vital signs are integers in shared memory, so they never queue up or block.
BEATS, PROGRESS, ORDER, EPISODE = range(4)
SIGNS_BYTES = 64

_CHECK_SECONDS = 0.05
_FROZEN_SECONDS = 8.0
_START_SECONDS = 60.0
_STOP_SECONDS = 1.0
_FAILED_STARTS = 8


class StartError(WorkerError):
    """Processes cannot be started here."""


@dataclass(frozen=True)
class Brief:
    """What every process is told. It may hold code, so it goes by stdin and never by socket."""

    cache: Cache | None
    root: Path | None = None
    job: Job | None = None
    episodes: list[Episode] = field(default_factory=list)


class Death(NamedTuple):
    number: int
    cause: str
    culprit: tuple[int, int] | None


@dataclass
class _Member:
    process: "subprocess.Popen[bytes]"
    identity: bytes
    signs: memoryview
    beat: tuple[int, float]
    moved: tuple[list[int], float]
    ready: bool = False
    outbox: list[object] = field(default_factory=list)


class Crew:
    """`patience` is how long a process may spend on an order with no sign of progress."""

    def __init__(self, count: int, brief: Brief, arena: Arena, patience: float) -> None:
        self._brief, self._arena, self._patience = _pickled(brief), arena, patience
        # Code that holds the GIL stops the beats too, so a long patience also lengthens this.
        self._frozen = min(patience, max(_FROZEN_SECONDS, patience / 8))
        self._clock, self._checked_at = Clock(), 0.0
        self._failed_starts = 0
        self._members: list[_Member] = []
        self._numbers: dict[bytes, int] = {}
        signs = arena.lease(count * SIGNS_BYTES)
        assert signs
        self._signs = signs
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        try:
            self.socket = self._context.socket(zmq.ROUTER)
            self.socket.sndhwm = self.socket.rcvhwm = 0  # unanswered orders are the bound
            # An abstract address leaves no file behind, and does not depend on TMPDIR.
            linux = sys.platform == "linux"
            self.socket.bind(
                f"ipc://@seqloader-{os.urandom(8).hex()}" if linux else "tcp://127.0.0.1:*"
            )
            for number in range(count):
                self._members.append(self._start(number))
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise StartError(f"Workers cannot be started: {error}. Pass workers=0.") from error

    @property
    def progress(self) -> int:
        return sum(member.signs[PROGRESS] for member in self._members)

    @property
    def ready(self) -> bool:
        return all(member.ready for member in self._members)

    def progress_of(self, number: int) -> int:
        return self._members[number].signs[PROGRESS]

    def states(self) -> list[str]:
        return [
            f"process {it.process.pid}, "
            + ("busy" if it.signs[ORDER] else "idle" if it.ready else "starting")
            for it in self._members
        ]

    def send(self, number: int, *message: object) -> None:
        """It leaves with the next `flush`."""
        self._members[number].outbox.append(message)

    def flush(self) -> None:
        for member in self._members:
            if member.outbox:
                self.socket.send(member.identity, zmq.SNDMORE)
                self.socket.send(wire.pack(member.outbox))
                member.outbox.clear()

    def receive(self) -> Iterator[tuple[int, tuple[Any, ...], zmq.Frame | None]]:
        """Each waiting message with its sender and its block. A process's first is `ready`."""
        while readable(self.socket):
            identity = self.socket.recv()
            header, *rest = receive_frames(self.socket)
            if (number := self._numbers.get(identity)) is not None:  # else dead, or a stranger
                self._members[number].ready, self._failed_starts = True, 0
                *earlier, last = wire.unpack(header.buffer)
                yield from ((number, message, None) for message in earlier)
                yield number, last, rest[0] if rest else None

    def check(self) -> list[Death]:
        """Replace dead, frozen and stuck processes. Each is reaped before it is reported."""
        if (now := self._clock.now()) - self._checked_at < _CHECK_SECONDS:
            return []
        self._checked_at = now
        causes = [(number, self._trouble(it, now)) for number, it in enumerate(self._members)]
        return [self._replace(number, cause) for number, cause in causes if cause]

    def close(self) -> None:
        for member in self._members:
            member.process.terminate()
        for member in self._members:
            with suppress(subprocess.TimeoutExpired):
                member.process.wait(_STOP_SECONDS)
            _reap(member.process)
        self._members.clear()
        self._context.destroy(linger=0)

    def _start(self, number: int) -> _Member:
        identity, at = os.urandom(16).hex(), number * SIGNS_BYTES
        signs = self._signs.block[at : at + SIGNS_BYTES].data.cast("q")
        signs[BEATS] = signs[ORDER] = 0
        address, memory = (
            self.socket.getsockopt_string(zmq.LAST_ENDPOINT),
            self._arena.file.fileno(),
        )
        launch = address, identity, os.getpid(), memory, self._signs.offset + at, self._brief
        with nameless_file() as stdin:
            stdin.write(wire.pack(launch))
            stdin.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-m", "seqloader_worker.process"],
                stdin=stdin,
                pass_fds=[memory],
                env=environment(),
                start_new_session=True,  # Ctrl-C is the trainer's to handle
            )
        self._numbers[identity.encode()] = number
        now = self._clock.now()
        return _Member(process, identity.encode(), signs, (0, now), ([], now))

    def _trouble(self, member: _Member, now: float) -> str | None:
        if (code := member.process.poll()) is not None:
            return cause_of_death(code)
        if member.signs[BEATS] != member.beat[0]:
            member.beat = member.signs[BEATS], now
        work = member.signs[PROGRESS : EPISODE + 1].tolist()
        if work != member.moved[0] or not member.signs[ORDER]:
            member.moved = work, now
        frozen = self._frozen if member.ready else _START_SECONDS
        if now - member.beat[1] > frozen:
            return f"was frozen for {frozen:g} s"
        if now - member.moved[1] > self._patience:
            return f"made no progress for {self._patience:g} s"
        return None

    def _replace(self, number: int, cause: str) -> Death:
        member = self._members[number]
        died = member.process.returncode is not None  # a hang may be the disk's fault
        if not _reap(member.process):
            raise WorkerError(
                f"Worker process {member.process.pid} {cause}, and cannot be killed. "
                "Check for a hung mount, then resume."
            )
        del self._numbers[member.identity]
        order, episode = member.signs[ORDER], member.signs[EPISODE] if died else -1
        self._failed_starts += not member.ready
        try:
            if self._failed_starts >= _FAILED_STARTS:
                raise OSError(f"the last of {_FAILED_STARTS} {cause} before it was ready")
            self._members[number] = self._start(number)
        except OSError as error:
            raise StartError(
                f"Workers cannot be started: {error}. See their output above, or pass workers=0."
            ) from error
        return Death(number, cause, (order, episode) if order else None)


def _reap(process: "subprocess.Popen[bytes]") -> bool:
    process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_START_SECONDS)
    return process.returncode is not None


def _pickled(brief: Brief) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(brief)
    except Exception as error:
        raise UsageError(
            f"The transforms cannot be copied to a worker process: {error}. "
            "Keep locks, open files and the like out of them, or pass workers=0."
        ) from error
    if len(pickled) > limits.REPLY_BYTES:
        raise UsageError("Over 2 GB of arrays would be copied to each worker. Pass workers=0.")
    return pickled
