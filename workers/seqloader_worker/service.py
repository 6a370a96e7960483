"""The front of a host: it holds sessions, checks requests, and passes blocks on without a copy."""

import itertools
import time
from contextlib import suppress
from typing import Any

import zmq

from seqloader import limits, wire
from seqloader.progress import log
from seqloader.transport.channel import PROTOCOL, Channel, GapError, Message
from seqloader.transport.clock import Clock
from seqloader.transport.sockets import readable, receive_frames
from seqloader.version import __version__
from seqloader.worker.messages import Answer, Cost, Failure, Order
from seqloader_worker.clients import Client, Task
from seqloader_worker.door import Door
from seqloader_worker.floor import Done, Floor, Lost
from seqloader_worker.metrics import Metrics

_ALIVE_SECONDS = 0.25
_SILENT_SECONDS = 30.0
_DRAIN_SECONDS = 8.0
_MESSAGES_PER_TURN = 64


class Service:
    """`cache` is equal on hosts that share both their data and their cache."""

    def __init__(
        self, door: Door, floor: Floor, metrics: Metrics, cache: str, most_clients: int
    ) -> None:
        self._door, self._floor, self._metrics = door, floor, metrics
        self._cache, self._most_clients = cache, most_clients
        self._clients: dict[bytes, Client] = {}
        self._numbers = itertools.count(1)
        self._clock, self._upkeep_at, self._began = Clock(), 0.0, time.monotonic()
        self._drain_until: float | None = None
        metrics.processes.set(len(floor.generations))

    def drain(self) -> None:
        """Take no more work, finish what was accepted, then let `run` return."""
        self._drain_until = self._drain_until or time.monotonic() + _DRAIN_SECONDS

    def run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._door.socket, zmq.POLLIN)
        poller.register(self._floor.crew.socket, zmq.POLLIN)
        while not (self._drain_until and self._drained(time.monotonic() > self._drain_until)):
            poller.poll(2 if self._floor.short_of_memory else 50)
            now = self._clock.now()
            for outcome in self._floor.outcomes():
                self._lost(outcome) if isinstance(outcome, Lost) else self._done(outcome)
            outcome = None  # type: ignore[assignment]  # its block is ZeroMQ's alone now
            for _ in range(_MESSAGES_PER_TURN):
                if not readable(self._door.socket):
                    break
                self._receive(now)
            self._floor.start_tasks()
            if now >= self._upkeep_at:
                self._upkeep(now)

    def _receive(self, now: float) -> None:
        identity = self._door.socket.recv()
        frames = receive_frames(self._door.socket)
        client, session = self._clients.get(identity), 0
        try:
            message = Message.parse(frames[0].buffer)
            session = message.session
            if len(frames) > 1:
                raise ValueError("a request is one frame")
            if client is None:
                self._greet(identity, _peer(frames[0]), message, now)
            elif client.channel.accept(message):
                client.heard_at = now
                self._handle(client, message, len(frames[0]))
        except GapError:
            self._turn_away(identity, session, "reset", "lost a message")
        except (wire.MalformedError, TypeError, ValueError, LookupError) as error:
            self._metrics.refusals.inc()
            log.warning("refused a message from %s: %.200r", _peer(frames[0]), str(error))
            self._turn_away(identity, session, "refused", f"refuses the request: {error}")

    def _greet(self, identity: bytes, peer: str, message: Message, now: float) -> None:
        if message.kind != "hello":
            self._turn_away(identity, message.session, "reset", "does not know this session")
        elif (message.protocol, message.body[0]) != (PROTOCOL, __version__):
            raise ValueError(
                f"it runs seqloader {__version__} with protocol {PROTOCOL}, and the client "
                f"{message.body[0]!s:.20} with protocol {message.protocol}; install one on both"
            )
        elif len(self._clients) >= self._most_clients:
            reason = f"already has {self._most_clients} clients; raise its --max-clients"
            self._turn_away(identity, message.session, "reset", reason)
        else:
            client = Client(next(self._numbers), identity, peer, Channel(message.session), now)
            client.channel.accept(message)
            self._clients[identity] = client
            self._say(client, "welcome", self._floor.generations, self._cache)

    def _handle(self, client: Client, message: Message, size: int) -> None:
        kind, body = message.kind, message.body
        if kind == "bye":
            self._drop(client, "left")
        elif kind == "job" and client.job is None:
            (client.job,) = body
            log.info("client %d at %s joined", client.number, client.peer)
        elif kind == "call" and body[1] == "status":
            self._say(client, "result", body[0], None, payload=wire.pack(self._status()))
        elif kind == "call":
            number, name, arguments = body
            self._accept(
                self._floor.idlest(), Task(client, kind, _id(number), (name, arguments), size, 0)
            )
        elif kind == "order":
            self._take_order(client, size, *body)
        elif kind != "ping":
            raise ValueError(f"{kind:.20} is not a request")

    def _take_order(
        self,
        client: Client,
        size: int,
        lane: int,
        generation: int,
        plain: Any,
        nbytes: int,
        news: Any,
    ) -> None:
        order = Order(*plain)
        if type(nbytes) is not int or nbytes < 1 or lane < 0:
            raise ValueError("an order has no size, or no lane")
        if generation != self._floor.generations[lane]:
            return  # the client has been told that this lane's orders are lost
        if nbytes <= self._floor.largest_block:
            self._accept(lane, Task(client, "order", _id(order.id), (order, news), size, nbytes))
        else:
            message = f"A batch of {nbytes:,} bytes needs a --memory of twice that. Raise it."
            self._say(
                client, "answer", lane, Answer(order.id, Failure(0, "refused", message), (), Cost())
            )

    def _accept(self, lane: int, task: Task) -> None:
        client, most = task.client, limits.LANE_ORDERS * len(self._floor.generations)
        if (
            client.tasks >= most
            or client.task_bytes + task.request_bytes > 2 * limits.REQUEST_BYTES
        ):
            raise ValueError(
                f"a client may have {most} open orders, of {2 * limits.REQUEST_BYTES:,} bytes"
            )
        if not self._drain_until:
            self._floor.add(lane, task)

    def _done(self, done: Done) -> None:
        task = done.task
        if task.kind == "call":
            self._say(task.client, "result", task.id, done.outcome, payload=done.payload)
            return
        answer = Answer.load(done.outcome)
        self._metrics.spent(answer.cost)
        if answer.failure:
            self._metrics.failures.inc()
            log.warning("client %d: %.500r", task.client.number, answer.failure.message)
            self._say(task.client, "answer", done.lane, answer)
        else:
            self._say(task.client, "answer", done.lane, answer, payload=done.payload.data)
            self._metrics.steps.inc(max(0, sum(span[4] - span[3] for span in task.body[0].spans)))
            self._metrics.sent.inc(len(done.payload))
            self._metrics.saved.inc(task.block_bytes - len(done.payload))

    def _lost(self, lost: Lost) -> None:
        self._metrics.restarts.inc()
        for client in list(self._clients.values()):
            culprit = lost.culprit[1] if lost.culprit and lost.culprit[0] is client else None
            self._say(client, "lost", lost.lane, lost.generation, culprit)

    def _upkeep(self, now: float) -> None:
        self._upkeep_at = now + _ALIVE_SECONDS
        self._floor.upkeep()
        for client in list(self._clients.values()):
            if now - client.heard_at > _SILENT_SECONDS:
                self._drop(client, f"was silent for {_SILENT_SECONDS:g} s")
            else:
                self._say(client, "alive", client.progress)
        self._metrics.clients.set(sum(it.job is not None for it in self._clients.values()))
        self._metrics.busy.set(self._floor.busy)
        self._metrics.held.set(sum(it.outflow.held for it in self._clients.values()))

    def _drained(self, overdue: bool) -> bool:
        for client in list(self._clients.values()):
            if overdue or not client.tasks:
                self._turn_away(
                    client.identity, client.channel.session, "reset", "is shutting down"
                )
        return not self._clients

    def _status(self) -> dict[str, object]:
        about = {"version": __version__, "uptime_seconds": time.monotonic() - self._began}
        return {**about, "draining": bool(self._drain_until), **self._metrics.values()}

    def _say(self, client: Client, kind: str, *body: object, payload: Any = None) -> None:
        if self._clients.get(client.identity) is not client:
            return
        try:
            self._send(client.identity, client.channel.wrap(kind, *body), payload)
        except zmq.ZMQError:
            self._drop(client, "is gone")

    def _turn_away(self, identity: bytes, session: int, kind: str, reason: str) -> None:
        with suppress(zmq.ZMQError):
            self._send(identity, Message(PROTOCOL, session, 0, kind, (reason,)), None)
        if client := self._clients.get(identity):
            self._drop(client, f"was told that this host {reason!r}")

    def _send(self, identity: bytes, message: Message, payload: Any) -> None:
        frames = [identity, message.pack()] + [payload] * (payload is not None)
        self._door.socket.send_multipart(frames, zmq.DONTWAIT, copy=False)

    def _drop(self, client: Client, reason: str) -> None:
        del self._clients[client.identity]
        self._floor.dismiss(client)
        if client.job is not None:
            log.info("client %d at %s %s", client.number, client.peer, reason)


def _id(number: Any) -> int:
    if type(number) is not int or not 0 < number < 1 << 62:
        raise ValueError("an id is a positive integer")
    return number


def _peer(frame: zmq.Frame) -> str:
    with suppress(zmq.ZMQError):
        return str(frame.get("Peer-Address"))
    return "an unknown address"
