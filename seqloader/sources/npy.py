"""`.npy` and `.npz` files, read within limits and without pickle."""

import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from seqloader import limits
from seqloader.fields import Array

_READ_BYTES = 16 * limits.MIB


@dataclass(frozen=True, slots=True)
class Header:
    """What a `.npy` stream declares before its data."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(stream: IO[bytes]) -> Header:
    major, _ = npy_format.read_magic(stream)
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    header = Header(*read(stream))
    if min(header.shape, default=0) < 0 or header.nbytes > limits.UNPACKED_BYTES:
        raise ValueError(f"it declares an array of shape {header.shape}, beyond the limit")
    return header


def read_data(stream: IO[bytes], header: Header) -> Array:
    """Read the array after a header, in native byte order. Memory grows only as data arrives."""
    if header.dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never run")
    if header.nbytes > limits.ARRAY_BYTES:
        raise ValueError(
            f"an array has {header.nbytes:,} bytes; the limit is {limits.ARRAY_BYTES:,}"
        )
    data = bytearray()
    while len(data) < header.nbytes:
        piece = stream.read(min(_READ_BYTES, header.nbytes - len(data)))
        if not piece:
            raise EOFError(f"an array ends after {len(data):,} of {header.nbytes:,} bytes")
        data += piece
    array = np.frombuffer(data, header.dtype)
    array = array.reshape(header.shape, order="F" if header.fortran_order else "C")
    return array.astype(header.dtype.newbyteorder("="), order="C", copy=False)


class Npz:
    """An open `.npz` archive, whose members are read one at a time."""

    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path)
        self.names = [name[:-4] for name in self._archive.namelist() if name.endswith(".npy")]

    def __enter__(self) -> "Npz":
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def stream(self, name: str) -> IO[bytes]:
        return self._archive.open(name + ".npy")

    def header(self, name: str) -> Header:
        with self.stream(name) as stream:
            return read_header(stream)

    def read(self, name: str) -> Array:
        with self.stream(name) as stream:
            array = read_data(stream, read_header(stream))
            if stream.read(1):  # only a read up to the end checks the CRC
                raise ValueError(f"{name} is longer than its header says")
            return array
