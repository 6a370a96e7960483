"""Plain values to bytes and back, for messages and stored files. Decoding never runs code."""

import math
from pathlib import PurePath
from typing import Any

import msgpack
import msgpack_numpy
import numpy as np

from seqloader import limits
from seqloader.errors import SeqLoaderError

_DTYPES = {np.dtype(order + code).str for code in "?bBhHiIqQefd" for order in "<>"}


class MalformedError(SeqLoaderError):
    """Bytes are not what seqloader wrote."""


def pack(value: object) -> bytes:
    """Encode numbers, text, bytes, paths, sequences, dicts and numeric arrays."""
    packed: bytes = msgpack.packb(value, default=_encode, unicode_errors="surrogateescape")
    return packed


def unpack(data: bytes | memoryview) -> Any:
    """Decode what `pack` made. Sequences come back as tuples, and arrays are read-only."""
    try:
        return msgpack.unpackb(
            data,
            object_hook=_decode,
            use_list=False,
            strict_map_key=False,
            unicode_errors="surrogateescape",
        )
    except (ValueError, TypeError, KeyError, SyntaxError, msgpack.UnpackException) as error:
        raise MalformedError(f"not a seqloader message ({error!r})") from error


def _encode(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return msgpack_numpy.encode(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"a {type(value).__name__} is not a plain value")


def _decode(mapping: dict[Any, Any]) -> object:
    """Stand in for msgpack-numpy's decoder, which would unpickle an array of objects."""
    if b"nd" not in mapping:
        return mapping
    name, shape = mapping[b"type"], mapping[b"shape"]
    if name not in _DTYPES or len(shape) > limits.NESTING or math.prod(shape) < 0:
        raise ValueError(f"an array of type {name!r} is not allowed")
    return np.frombuffer(mapping[b"data"], name).reshape(shape)
