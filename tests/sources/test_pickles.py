import io
import pickle
import random
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from seqloader.sources.npy import read_header
from seqloader.sources.pickles import read_pickled, unpickle

RECONSTRUCT = np.empty(0).__reduce__()[0]
SCALAR = np.float32(0).__reduce__()[0]
DATA = {
    "frames": np.arange(24, dtype=np.uint8).reshape(2, 3, 4),
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "big_endian": np.arange(3, dtype=">i4"),
    "flags": np.array([True, False]),
    "text": np.array(["a", "größe"]),
    "objects": np.asfortranarray(np.array([[1, "b"], [None, 2.5]], object)),
    np.str_("scalars"): [np.float32(1.5), np.int64(-3), 2**70, True, False, None, "", (1, 2, 3, 4)],
    7: {"nested": (np.zeros(()),)},
}


class Call:
    """Pickles as a call of `function`, with a state if one is given."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def crafted_array(shape, dtype, data):
    return Call(RECONSTRUCT, (np.ndarray, (0,), b"b"), (1, shape, dtype, False, data))


def load(data):
    return unpickle(io.BytesIO(data))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_data_comes_back_equal(protocol):
    loaded = load(pickle.dumps(DATA, protocol))
    np.testing.assert_equal(loaded, DATA)
    assert loaded["big_endian"].dtype == np.int32
    assert type(loaded["scalars"][0]) is np.float32


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_set_of_rows_as_dopamine_saves_it_comes_back(protocol):
    assert load(pickle.dumps({np.int64(4), 9}, protocol)) == {4, 9}


def test_a_dict_saved_by_numpy_comes_back_as_its_array():
    stream = io.BytesIO()
    np.save(stream, {**DATA, "set": {np.int64(4)}, "empty": np.zeros((0, 3))})
    stream.seek(0)
    array = read_pickled(stream, read_header(stream))
    assert array.shape == ()
    np.testing.assert_equal(array.item(), {**DATA, "set": {4}, "empty": np.zeros((0, 3))})


def test_a_pickle_that_is_not_what_its_header_declares_is_refused():
    stream = io.BytesIO()
    np.save(stream, np.array([{}, {}]))
    stream.seek(0)
    with pytest.raises(ValueError, match="header declares"):
        read_pickled(io.BytesIO(pickle.dumps({})), read_header(stream))


@pytest.mark.parametrize("protocol", range(6))
def test_other_globals_are_refused_without_running(tmp_path, protocol):
    data = pickle.dumps(Call(Path.touch, (tmp_path / "ran",)), protocol)
    with pytest.raises(ValueError, match="not numpy data and is never run"):
        load(data)
    assert not (tmp_path / "ran").exists()


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


def cycle():
    value = []
    value.append(value)
    return value


BLOB = bytes(1 << 16)
MISUSES = {
    "bytes as pointers": Call(np.ndarray, ((1,), np.dtype(object), b"A" * 8)),
    "bytes as an array of objects": crafted_array((1,), np.dtype(object), b"A" * 8),
    "bytes as an object scalar": Call(SCALAR, (np.dtype(object), b"A" * 8)),
    "too few objects": crafted_array((1000,), np.dtype(object), [1]),
    "too few bytes": crafted_array((1 << 30,), np.dtype("u1"), b"A"),
    "a huge array of nothing": crafted_array((1 << 60, 0), np.dtype("u1"), b""),
    "a negative shape": crafted_array((-1,), np.dtype("u1"), b"A"),
    "an array with no state": Call(RECONSTRUCT, (np.ndarray, (1 << 40,), b"b")),
    "a type with fields": np.zeros(1, [("pointer", object)]),
    "text beyond Unicode": Call(SCALAR, (np.dtype("<U1"), b"\xff" * 4)),
    "one buffer many times": [crafted_array((1 << 13,), np.dtype(">i8"), BLOB) for _ in range(99)],
    "one list many times": doubled(30),
    "a cycle": cycle(),
    "a tuple as a key": {(1,): 2},
}


@pytest.mark.parametrize("name", MISUSES)
def test_allowed_names_cannot_be_misused(name):
    with pytest.raises(ValueError, match="its pickle"):
        load(pickle.dumps(MISUSES[name], 4))


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04\x8e" + struct.pack("<Q", 1 << 33),
        b"\x80\x04\x8e" + struct.pack("<Q", 1 << 62),
        b"\x80\x04)" + b"\x85" * 100_000 + b".",
        b"\x80\x04c" + b"x" * 100_000,
    ],
    ids=["8 GB declared", "exabytes declared", "deep nesting", "an endless name"],
)
def test_declared_sizes_and_nesting_are_bounded(data):
    with pytest.raises((ValueError, EOFError)):
        load(data)


@pytest.mark.filterwarnings("error")
def test_mutated_pickles_load_or_raise_a_plain_error():
    rng, rounds, loaded = random.Random(0), 2000, 0
    for _ in range(rounds):
        data = bytearray(pickle.dumps(DATA, rng.choice([2, 3, 4, 5])))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(data)])
        with suppress(ValueError, EOFError):
            load(data)
            loaded += 1
    assert 0 < loaded < rounds
