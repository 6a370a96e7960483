"""A worker process's end of the socket to its parent."""

import time
from collections import deque
from typing import Any

import zmq

from seqloader import wire
from seqloader.transport.sockets import readable

_HOLD_SECONDS = 0.01


class Mailbox:
    """Waking the parent can cost as much as a quick order, so such answers go several at a time.

    They are held only while more requests wait than answers, which leaves the parent time to send
    new ones before the process runs out.
    """

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        self._requests: deque[tuple[Any, ...]] = deque()
        self._replies: list[tuple[Any, ...]] = []
        self._due = 0.0

    def idle(self) -> bool:
        """Whether no request waits. If so, no answer is held back either."""
        if not self._waiting():
            self._send()
        return not self._requests

    def take(self) -> tuple[Any, ...]:
        if not self._requests:
            self._send()
            self._requests.extend(wire.unpack(self._socket.recv()))
        if not self._replies:
            self._due = time.monotonic() + _HOLD_SECONDS
        return self._requests.popleft()

    def reply(self, *message: object, payload: bytes | memoryview | None = None) -> None:
        self._replies.append(message)
        enough = len(self._replies) >= len(self._requests) and len(self._replies) >= self._waiting()
        if enough or payload is not None or time.monotonic() > self._due:
            self._send(payload)

    def _waiting(self) -> int:
        while readable(self._socket):
            self._requests.extend(wire.unpack(self._socket.recv()))
        return len(self._requests)

    def _send(self, payload: bytes | memoryview | None = None) -> None:
        replies, self._replies = self._replies, []
        if payload is not None:
            self._socket.send_multipart([wire.pack(replies), payload], copy=False)
        elif replies:
            self._socket.send(wire.pack(replies))
