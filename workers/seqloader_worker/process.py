"""One worker process, as a loader or `seqloader-worker` starts it. It does one thing at a time."""

import gc
import mmap
import os
import pickle
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import lz4.block
import numpy as np
import zmq

from seqloader import wire
from seqloader.errors import SeqLoaderError, UsageError, WorkerError
from seqloader.fields import Array
from seqloader.sources.access import confine
from seqloader.transport.crew import BEATS, EPISODE, ORDER, PROGRESS, SIGNS_BYTES, Brief
from seqloader.worker.messages import Answer, Cost, Failure, Order
from seqloader_worker.desk import Desk
from seqloader_worker.mailbox import Mailbox

_BEAT_SECONDS = 0.2


class Process:
    def __init__(self, mail: Mailbox, memory: mmap.mmap, signs: memoryview, brief: Brief) -> None:
        self._mail, self._memory, self._signs, self._brief = mail, memory, signs, brief
        self._desks: dict[int, Desk] = {}

    def serve(self) -> NoReturn:
        self._mail.reply("ready")
        while True:
            while self._has_spare_work() and self._mail.idle():
                for desk in self._desks.values():
                    desk.work_ahead()
            kind, client, *arguments = self._mail.take()
            if kind == "leave":
                self._desk(client).close()
                del self._desks[client]
            elif kind == "job":
                self._desk(client).assign(*arguments)
            elif kind == "order":
                self._fill(client, Order(*arguments[0]), *arguments[1:])
            else:
                self._answer_call(client, *arguments)

    def close(self) -> None:
        for desk in self._desks.values():
            desk.close()

    def _has_spare_work(self) -> bool:
        return any(desk.has_spare_work for desk in self._desks.values())

    def _desk(self, client: int) -> Desk:
        if client not in self._desks:
            self._desks[client] = Desk(self._brief, self._begin, self._tick)
        return self._desks[client]

    def _fill(self, client: int, order: Order, remote: Sequence[Any] | None = None) -> None:
        """A remote client's order says how much memory it has, what is new, and whether to pack."""
        self._signs[ORDER], self._signs[EPISODE] = order.id, -1
        room, news, packs = remote or (None, None, False)
        block, nbytes = None, 0
        try:
            desk = self._desk(client)
            nbytes = desk.job().layout(order.width, order.floats).nbytes
            if room not in (None, nbytes):
                raise UsageError(f"The order is for {nbytes:,} bytes, not {room:,}.")
            block = self._block(order.offset, nbytes)
            answer = desk.worker(news).fill(order, block)
            nbytes = _pack_in_place(block) if packs else nbytes
        except MemoryError:
            raise  # a fresh process may manage
        except Exception as error:  # noqa: BLE001 (it is the client's to see)
            answer = Answer(order.id, _failure(error), (), Cost())
        self._signs[ORDER] = 0
        payload = block.data if block is not None and order.offset is None else None
        self._mail.reply("answer", client, answer, nbytes, payload=payload)

    def _block(self, offset: int | None, nbytes: int) -> Array:
        if offset is None:
            return np.empty(nbytes, np.uint8)
        return np.frombuffer(self._memory, np.uint8, nbytes, offset)

    def _answer_call(self, client: int, number: int, name: str, arguments: Any) -> None:
        self._signs[ORDER], self._signs[EPISODE] = number, -1
        try:
            result, failure = wire.pack(self._desk(client).call(name, arguments)), None
        except Exception as error:  # noqa: BLE001 (it is the client's to see)
            result, failure = b"", _failure(error)
        self._signs[ORDER] = 0
        self._mail.reply("result", client, number, failure, payload=result)

    def _begin(self, episode: int) -> None:
        self._signs[EPISODE] = episode

    def _tick(self) -> None:
        self._signs[PROGRESS] += 1


def _pack_in_place(block: Array) -> int:
    packed = lz4.block.compress(block.data, store_size=False)
    if len(packed) < len(block):
        block[: len(packed)] = np.frombuffer(packed, np.uint8)
    return min(len(packed), len(block))


def _failure(error: Exception) -> Failure:
    if not isinstance(error, SeqLoaderError):
        error = WorkerError(f"A worker could not do as asked.\n{traceback.format_exc()}")
    return Failure.of(0, error)


def _beat(signs: memoryview, parent: int) -> None:
    """Show that this process runs, and end it when its parent is gone, however that happened."""
    while os.getppid() == parent:
        signs[BEATS] += 1
        time.sleep(_BEAT_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(1)
    os._exit(1)


def main() -> None:
    address, identity, parent, descriptor, at, pickled = wire.unpack(sys.stdin.buffer.read())
    memory = mmap.mmap(descriptor, 0)
    signs = memoryview(memory)[at : at + SIGNS_BYTES].cast("q")
    threading.Thread(target=_beat, args=(signs, parent), daemon=True).start()
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    brief: Brief = pickle.loads(pickled)  # from our own parent
    if brief.root:
        confine(brief.root)
    socket = zmq.Context().socket(zmq.DEALER)
    socket.identity, socket.linger, socket.sndhwm, socket.rcvhwm = identity.encode(), 0, 0, 0
    socket.connect(address)
    process = Process(Mailbox(socket), memory, signs, brief)
    gc.freeze()  # modules and episodes last as long as we do
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        process.serve()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    process.close()
    sys.stdout.flush()
    os._exit(0)  # the interpreter's own teardown would only keep the loader waiting


if __name__ == "__main__":
    main()
