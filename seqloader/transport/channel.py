"""The envelope of every message between a client and a host. docs/protocol.md has the rest."""

from typing import Any, NamedTuple

import msgpack

from seqloader import wire

PROTOCOL = 1

# ZeroMQ measures a frame after CURVE has added its 33 bytes.
SEAL_BYTES = 64


class Message(NamedTuple):
    protocol: int
    session: int
    number: int
    kind: str
    body: tuple[Any, ...]

    @classmethod
    def parse(cls, data: bytes | memoryview) -> "Message":
        """Only numbers, text, bytes and sequences. Anything richer travels inside bytes."""
        try:
            plain = msgpack.unpackb(
                data, use_list=False, max_map_len=0, max_ext_len=0, unicode_errors="surrogateescape"
            )
        except (ValueError, MemoryError, msgpack.UnpackException) as error:
            raise wire.MalformedError("not a seqloader message") from error
        if not isinstance(plain, tuple) or tuple(map(type, plain)) != (int, int, int, str, tuple):
            raise wire.MalformedError("not a seqloader message")
        return cls(*plain)

    def pack(self) -> bytes:
        return wire.pack(self)


class GapError(Exception):
    """A message was lost, so the session cannot go on."""


class Channel:
    """One end of a session. Its messages are taken exactly once and in order, or not at all.

    A host counts from a random `start`. If a stale hello reaches it after a restart, its messages
    then cannot pass for the sequel of those from before.
    """

    def __init__(self, session: int, start: int = 0) -> None:
        self.session = session
        self._sent, self._received = start, 0

    def wrap(self, kind: str, *body: object) -> Message:
        self._sent += 1
        return Message(PROTOCOL, self.session, self._sent, kind, body)

    def accept(self, message: Message) -> bool:
        """False for a repeat, or for a message of another session."""
        if message.session != self.session or message.number <= self._received:
            return False
        opening = message.kind == "welcome" and not self._received
        if message.number > self._received + 1 and not opening:
            raise GapError
        self._received = message.number
        return True
