"""One process of `Readers`. Its only peer is the command that started it, over a private pipe."""

import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from seqloader.errors import SeqLoaderError

_TICK_SECONDS = 0.2


class Reader:
    def __init__(self, descriptor: int) -> None:
        self._pipe = Connection(descriptor)
        self._turn = threading.Lock()  # indexing ticks from several threads
        self._said_at = 0.0

    def serve(self) -> None:
        self._say("ready")
        with suppress(EOFError, ConnectionError):
            while True:
                work, items = self._pipe.recv()
                try:
                    for result in work(items, self._tick):
                        self._say("result", result)
                except SeqLoaderError as error:
                    self._say("error", error)

    def _tick(self) -> None:
        if time.monotonic() - self._said_at > _TICK_SECONDS:
            self._say("tick")

    def _say(self, kind: str, value: object = None) -> None:
        with self._turn:
            self._said_at = time.monotonic()
            try:
                self._pipe.send((kind, value))
            except ConnectionError:
                sys.exit()  # the command has ended; an Exception would be taken for damage


if __name__ == "__main__":
    Reader(int(sys.argv[1])).serve()
