"""Shared memory for blocks. A region is reused only once nothing refers to it."""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections import deque
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from seqloader.fields import Array

_CLOSE_ON_EXEC = 1


def nameless_file() -> BinaryIO:
    """A file that cannot be left behind. Unlike /dev/shm, it has no size limit of its own."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's `os` lacks it
    if create and (descriptor := create(b"seqloader", _CLOSE_ON_EXEC)) >= 0:
        return os.fdopen(descriptor, "r+b")
    return tempfile.TemporaryFile()


class Lease(NamedTuple):
    """`block` keeps its region for as long as it, or any view or tensor of it, is alive."""

    offset: int
    block: Array


class Arena:
    """A sparse file, which costs only what is touched."""

    def __init__(self, size: int) -> None:
        self.file = nameless_file()
        try:
            self.file.truncate(size)
            self._memory = mmap.mmap(self.file.fileno(), size)
        except OSError:
            self.file.close()
            raise
        self.size = size
        self._regions: list[tuple[int, int, weakref.ref[Array]]] = []
        self._dropped: deque[object] = deque()
        self._touched = 0

    def lease(self, nbytes: int) -> Lease | None:
        """The first free region that fits, which is the likeliest to be in the CPU's cache."""
        self._collect()
        offset, index = 0, 0
        for start, stop, _ in self._regions:
            if start - offset >= nbytes:
                break
            offset, index = stop, index + 1
        if offset + nbytes > self.size:
            return None
        block = self.region(offset, nbytes)
        stop = offset + nbytes + -nbytes % mmap.PAGESIZE
        self._regions.insert(index, (offset, stop, weakref.ref(block, self._dropped.append)))
        self._touched = max(self._touched, stop)
        return Lease(offset, block)

    def region(self, offset: int, nbytes: int) -> Array:
        return np.frombuffer(self._memory, np.uint8, nbytes, offset)

    def trim(self, keep: int) -> None:
        """Give back the free pages that lie beyond the last region and the first `keep` bytes."""
        self._collect()
        start = max(keep + -keep % mmap.PAGESIZE, self._regions[-1][1] if self._regions else 0)
        if start < self._touched:
            with suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_REMOVE, start, self._touched - start)
            self._touched = start

    def close(self) -> None:
        """Blocks stay valid. The memory goes with the last of them."""
        self.trim(0)
        self.file.close()
        del self._memory

    def _collect(self) -> None:
        # Blocks die in any thread and at any moment, so their callback only leaves a note.
        if self._dropped:
            self._dropped.clear()
            self._regions = [region for region in self._regions if region[2]() is not None]
