"""A client's session with one host. A state machine without I/O: messages in, events out.

A session is never mended. After a gap or a silence it ends, its lanes leave, and their orders go
to whoever is there, which may be a new session with the same host.
"""

from typing import Any, NamedTuple

import lz4.block
import numpy as np

from seqloader import limits
from seqloader.fields import Array
from seqloader.transport.base import Answered, Event, Joined, Lane, Left
from seqloader.transport.channel import PROTOCOL, Channel, GapError, Message
from seqloader.version import __version__
from seqloader.worker.messages import Answer, Failure, Order

_PING_SECONDS = 1.0


class Result(NamedTuple):
    """The outcome of a call."""

    failure: Failure | None
    payload: memoryview | None


class Link:
    """Whoever owns it sends what gathers in `outbox`, and drops it once `ended` says why."""

    def __init__(self, host: str, session: int, now: float, patience: float) -> None:
        self.host = host
        self.open = self.refused = self.silent = False
        self.ended: str | None = None
        self.progress = 0
        self.outbox: list[Message] = []
        self.results: dict[int, Result] = {}
        self.known: list[set[int]] = []
        """For each lane, the episodes that it has been told of."""
        self._channel, self._patience = Channel(session), patience
        self._heard_at = self._pinged_at = now
        self._cache = ""
        self._generations: list[int] = []
        self._sizes: list[dict[int, int]] = []
        self.say("hello", __version__)

    def say(self, kind: str, *body: object) -> None:
        self.outbox.append(self._channel.wrap(kind, *body))

    def order(self, lane: int, order: Order, nbytes: int, news: object) -> None:
        self._sizes[lane][order.id] = nbytes
        self.say("order", lane, self._generations[lane], order, nbytes, news)

    def received(self, message: Message, payload: memoryview | None, now: float) -> list[Event]:
        if self.ended or message.session != self._channel.session:
            return []
        try:
            if message.kind in ("refused", "reset") or message.protocol != PROTOCOL:
                self.refused = message.kind != "reset"
                return self.end(str(message.body[0]))
            if not self._channel.accept(message):
                return []
            self._heard_at = now
            return self._handle(message.kind, message.body, payload)
        except GapError:
            return self.end("lost a message")
        except (TypeError, ValueError, LookupError, lz4.block.LZ4BlockError) as error:
            return self.end(f"sent a malformed message ({error!r})")

    def tick(self, now: float) -> list[Event]:
        if not self.ended and now - self._heard_at > self._patience:
            self.silent = self.open
            return self.end(f"silent for {self._patience:g} s" if self.open else "does not answer")
        if self.open and now - self._pinged_at >= _PING_SECONDS:
            self._pinged_at = now
            self.say("ping")
        return []

    def end(self, reason: str) -> list[Event]:
        lanes = len(self._generations) if self.open else 0
        self.open, self.ended = False, self.ended or reason
        return [Left(Lane(self.host, number)) for number in range(lanes)]

    def _handle(self, kind: str, body: tuple[Any, ...], payload: memoryview | None) -> list[Event]:
        if kind == "answer":
            lane, answer = body[0], Answer.load(body[1])
            nbytes = self._sizes[lane].pop(answer.id)
            block = None if answer.failure else _block(payload, nbytes)
            return [Answered(Lane(self.host, lane), answer, block)]
        if kind == "welcome" and not self.open:
            return self._welcome(*body)
        if kind == "lost":
            number, self._generations[number], culprit = body
            self.known[number], self._sizes[number] = set(), {}
            lane = Lane(self.host, number)
            return [
                Left(lane, culprit and (int(culprit[0]), int(culprit[1]))),
                Joined(lane, self._cache),
            ]
        if kind == "alive":
            self.progress = int(body[0])
        elif kind == "result":
            self.results[body[0]] = Result(body[1] and Failure.load(body[1]), payload)
        else:
            raise ValueError(f"unexpected {kind!r}")
        return []

    def _welcome(self, generations: tuple[int, ...], cache: str) -> list[Event]:
        if not 0 < len(generations) <= limits.HOST_PROCESSES:
            raise ValueError(f"{len(generations)} processes")
        self.open, self._cache, self._generations = True, str(cache), list(generations)
        self.known, self._sizes = [set() for _ in generations], [{} for _ in generations]
        return [Joined(Lane(self.host, number), self._cache) for number in range(len(generations))]


def _block(payload: memoryview | None, nbytes: int) -> Array:
    """A payload that is shorter than its block has been through lz4."""
    if payload is None:
        raise ValueError("an answer without a block")
    if len(payload) < nbytes:
        payload = lz4.block.decompress(payload, uncompressed_size=nbytes, return_bytearray=True)
    block = np.frombuffer(payload, np.uint8)
    if len(block) != nbytes:
        raise ValueError(f"{len(block)} bytes for a block of {nbytes}")
    return block
