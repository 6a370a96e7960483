"""Sockets to remote hosts: the I/O shell that keeps a link to each address, whatever happens."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import zmq
from zmq.utils.monitor import recv_monitor_message

from seqloader import limits
from seqloader.errors import WorkerError
from seqloader.progress import log
from seqloader.transport.addresses import Address, Resolver
from seqloader.transport.base import Event
from seqloader.transport.channel import Message
from seqloader.transport.clock import Clock
from seqloader.transport.keys import ClientKeys
from seqloader.transport.link import Link
from seqloader.transport.sockets import readable, receive_frames
from seqloader.wire import MalformedError

_PATIENCE_SECONDS = 4.0
_RETRY_SECONDS = 0.25
_UPKEEP_SECONDS = 0.05
_GOODBYE_MILLISECONDS = 100
_KEYS = "pass keys= the folder that the worker was given, or none if it has none"
_TROUBLES = {
    zmq.EVENT_CONNECT_RETRIED: "refuses connections; is seqloader-worker running there?",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: f"hung up during the handshake; {_KEYS}",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: f"does not accept this kind of security; {_KEYS}",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "does not have this client's key on its allow-list",
    zmq.EVENT_DISCONNECTED: "closed the connection",
}
_FINAL = (zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.EVENT_HANDSHAKE_FAILED_AUTH)


@dataclass
class _Connection:
    socket: zmq.Socket[bytes]
    monitor: zmq.Socket[bytes]
    link: Link


@dataclass
class _Peer:
    name: str
    patience: float
    connection: _Connection | None = None
    trouble: str | None = None
    refused: bool = False
    retry_at: float = 0.0


class Connections:
    """`greet` is called with each new link, to queue whatever must follow its hello."""

    def __init__(
        self,
        addresses: Sequence[Address],
        keys: ClientKeys | None,
        timeout: float,
        greet: Callable[[Link], None] = lambda link: None,
    ) -> None:
        self._keys, self._timeout, self._greet = keys, timeout, greet
        self._resolver = Resolver(addresses)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._poller = zmq.Poller()
        self._peers: dict[Address, _Peer] = {}
        self._clock, self._upkeep_at = Clock(), 0.0
        self.links: dict[str, Link] = {}
        self._sockets: dict[Link, zmq.Socket[bytes]] = {}

    @property
    def complete(self) -> bool:
        """Whether every address is either serving us or has refused to."""
        peers = self._peers.values()
        here = all(it.refused or (it.connection and it.connection.link.open) for it in peers)
        return here and bool(peers) and not self._resolver.problems

    @property
    def settled(self) -> bool:
        """Whether each address has been tried once."""
        peers = self._peers.values()
        return all(it.trouble or (it.connection and it.connection.link.open) for it in peers)

    def states(self) -> dict[str, str]:
        states = {str(name): problem for name, problem in self._resolver.problems.items()}
        for peer in self._peers.values():
            serving = peer.connection and peer.connection.link.open
            states[peer.name] = "connected" if serving else peer.trouble or "connecting"
        return states

    def flush(self, link: Link) -> None:
        for message in link.outbox:
            data = message.pack()
            if len(data) > limits.REQUEST_BYTES:
                raise WorkerError(
                    f"A message of {len(data):,} bytes for {link.host} is above the limit of "
                    f"{limits.REQUEST_BYTES:,}. Name a folder instead of each file in it."
                )
            with suppress(zmq.Again):  # the host sees the gap
                self._sockets[link].send(data, zmq.DONTWAIT)
        link.outbox.clear()

    def poll(self, seconds: float) -> list[Event]:
        if not self._sockets:
            time.sleep(min(seconds, _UPKEEP_SECONDS / 5))
        ready = dict(self._poller.poll(math.ceil(seconds * 1000))) if self._sockets else {}
        now, events = self._clock.now(), []
        for link, socket in self._sockets.items():
            if socket in ready:
                events += self._receive(link, socket, now)
        if now >= self._upkeep_at or any(link.ended for link in self._sockets):
            self._upkeep_at = now + _UPKEEP_SECONDS * bool(self._peers)
            events += self._upkeep(now)
        return events

    def close(self) -> None:
        self._resolver.close()
        for peer in self._peers.values():
            self._hang_up(peer)
        self._context.term()

    def _receive(self, link: Link, socket: zmq.Socket[bytes], now: float) -> list[Event]:
        events = []
        while readable(socket):
            header, *rest = receive_frames(socket)
            try:
                events += link.received(
                    Message.parse(header.buffer), rest[0].buffer if rest else None, now
                )
            except MalformedError as error:
                events += link.end(f"sent what is {error}")
        return events

    def _upkeep(self, now: float) -> list[Event]:
        found, events = self._resolver.found, []
        for address, name in found.items():
            label = str(name) if name == address else f"{name} ({address.host})"
            self._peers.setdefault(address, _Peer(label, min(_PATIENCE_SECONDS, self._timeout / 3)))
        for address, peer in list(self._peers.items()):
            if peer.connection:
                events += self._watch(peer, peer.connection, now)
            elif address not in found:
                del self._peers[address]
            elif now >= peer.retry_at:
                self._dial(address, peer, now)
        if self.complete and all(peer.refused for peer in self._peers.values()):
            states = "".join(f"\n  {name}: {state}" for name, state in self.states().items())
            raise WorkerError(f"Every worker refuses this client:{states}")
        return events

    def _watch(self, peer: _Peer, connection: _Connection, now: float) -> list[Event]:
        link, was_open = connection.link, peer.trouble is None and peer.retry_at > 0
        events = link.tick(now)
        while readable(connection.monitor):
            event = recv_monitor_message(connection.monitor)["event"]
            link.refused |= event in _FINAL and not link.ended
            events += link.end(_TROUBLES[event])  # type: ignore[index]
        if link.ended:
            if was_open or (link.refused and not peer.refused):
                log.warning("not using worker %s: %s", peer.name, link.ended)
            peer.trouble, peer.refused, peer.retry_at = (
                link.ended,
                link.refused,
                now + _RETRY_SECONDS,
            )
            if link.silent:  # perhaps one large message just takes that long
                peer.patience = min(2 * peer.patience, self._timeout / 2)
            self._hang_up(peer)
        else:
            self.flush(link)
            if link.open:
                peer.trouble, peer.refused, peer.retry_at = None, False, math.inf
        return events

    def _dial(self, address: Address, peer: _Peer, now: float) -> None:
        socket = self._context.socket(zmq.DEALER)
        socket.linger, socket.ipv6, socket.maxmsgsize = 0, ":" in address.host, limits.REPLY_BYTES
        socket.sndhwm = socket.rcvhwm = limits.LANE_ORDERS * limits.HOST_PROCESSES
        if self._keys:
            socket.curve_secretkey, socket.curve_publickey, socket.curve_serverkey = self._keys
        session = int.from_bytes(os.urandom(7), "big")
        monitor = socket.get_monitor_socket(sum(_TROUBLES), f"inproc://monitor-{session}")
        socket.connect(f"tcp://{address}")
        link = self.links[peer.name] = Link(peer.name, session, now, peer.patience)
        peer.connection, self._sockets[link] = _Connection(socket, monitor, link), socket
        self._poller.register(socket, zmq.POLLIN)
        self._greet(link)
        self.flush(link)

    def _hang_up(self, peer: _Peer) -> None:
        connection, peer.connection = peer.connection, None
        if connection:
            if connection.link.open:
                connection.link.say("bye")
                self.flush(connection.link)
            del self.links[peer.name], self._sockets[connection.link]
            self._poller.unregister(connection.socket)
            connection.socket.disable_monitor()
            connection.monitor.close(linger=0)
            connection.socket.close(linger=_GOODBYE_MILLISECONDS if connection.link.open else 0)
