"""One socket to one host, for the length of one session: the I/O shell around a link."""

import os
import sys
from contextlib import suppress

import zmq

from seqloader import limits
from seqloader.errors import WorkerError
from seqloader.transport.addresses import Address
from seqloader.transport.base import Event
from seqloader.transport.channel import SEAL_BYTES, Message
from seqloader.transport.keys import ClientKeys
from seqloader.transport.link import Link
from seqloader.transport.sockets import readable, receive_frames
from seqloader.wire import MalformedError

_GOODBYE_MILLISECONDS = 100
# A new session gets a new socket. ZeroMQ's own retries would replay stale messages, and their
# events would fill the monitor's queue while nobody polls, which blocks ZeroMQ's thread.
_NEVER_MILLISECONDS = 1 << 29
_KEYS = "pass keys= the folder that the worker was given, or none if it has none"
_TROUBLES = {
    zmq.EVENT_CONNECT_RETRIED: "refuses connections; is seqloader-worker running there?",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: f"hung up during the handshake; {_KEYS}",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: f"does not accept this kind of security; {_KEYS}",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "does not have this client's key on its allow-list",
    zmq.EVENT_DISCONNECTED: "closed the connection",
}
_FINAL = (zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.EVENT_HANDSHAKE_FAILED_AUTH)


class Connection:
    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: Address,
        keys: ClientKeys | None,
        link: Link,
    ) -> None:
        self.link = link
        self.socket = socket = context.socket(zmq.DEALER)
        socket.linger, socket.reconnect_ivl = 0, _NEVER_MILLISECONDS
        socket.ipv6, socket.maxmsgsize = ":" in address.host, limits.REPLY_BYTES + SEAL_BYTES
        socket.sndhwm = socket.rcvhwm = limits.LANE_ORDERS * limits.HOST_PROCESSES
        if keys:
            socket.curve_secretkey, socket.curve_publickey, socket.curve_serverkey = keys
        watched = f"inproc://monitor-{os.urandom(8).hex()}"
        self._monitor = socket.get_monitor_socket(sum(_TROUBLES), watched)
        try:
            socket.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            link.end(f"cannot be connected to ({error.strerror})")

    def flush(self) -> None:
        outbox, self.link.outbox = self.link.outbox, []
        for message in outbox:
            data = message.pack()
            if len(data) > limits.REQUEST_BYTES:
                raise WorkerError(
                    f"A message of {len(data):,} bytes for {self.link.host} is above the limit of "
                    f"{limits.REQUEST_BYTES:,}. Name a folder instead of each file in it."
                )
            with suppress(zmq.Again):  # the host sees the gap
                self.socket.send(data, zmq.DONTWAIT)

    def receive(self, now: float) -> list[Event]:
        events = []
        while readable(self.socket):
            header, *rest = receive_frames(self.socket)
            try:
                message = Message.parse(header.buffer)
            except MalformedError as error:
                events += self.link.end(f"sent what is {error}")
            else:
                events += self.link.received(message, rest[0].buffer if rest else None, now)
        return events

    def watch(self, now: float) -> list[Event]:
        """Keep the session alive, or end it. What has arrived still counts, and may say why."""
        troubled = readable(self._monitor)
        events = self.receive(now)
        if troubled and not self.link.ended:
            # pyzmq's own parser would have every process import asyncio.
            event = zmq.Event(int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder))
            self.link.refused = event in _FINAL
            events += self.link.end(_TROUBLES[event])
        events += self.link.tick(now)
        if not self.link.ended:
            self.flush()
        return events

    def close(self) -> None:
        if self.link.open:
            self.link.say("bye")
            self.flush()
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close(linger=_GOODBYE_MILLISECONDS if self.link.open else 0)
