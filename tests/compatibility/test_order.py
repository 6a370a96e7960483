"""A seed gives the same batches in every release. These values never change."""

import hashlib
from itertools import islice

import numpy as np
import pytest

from seqloader import BatchSeqLoader, WindowLoader, open_episodes
from seqloader.transforms import Mirror, RandomFlips, RandomShift
from tests.batches import counting
from tests.compatibility.stored import DATA

LENGTHS = [9, 4, 17, 1, 12, 8, 23, 5]


def pictures():
    pixels = np.arange(sum(LENGTHS) * 3 * 8 * 8).reshape(-1, 3, 8, 8) % 251
    parts = np.split(pixels.astype(np.uint8), np.cumsum(LENGTHS)[:-1])
    return open_episodes([{"obs/pov": it, "action": np.arange(len(it)) % 2} for it in parts])


def streams(episodes=None, **options):
    episodes = episodes or counting(LENGTHS)
    return BatchSeqLoader(3, episodes, 4, batch_size=2, seed=7, **options)


def windows(episodes=None, **options):
    return WindowLoader(episodes or counting(LENGTHS), 3, batch_size=4, seed=7, **options)


CASES = {
    "pad": (streams, "5724b538c6b2"),
    "drop": (lambda: streams(tail="drop"), "d0c2e01ce04e"),
    "pack": (lambda: streams(tail="pack"), "1fe9870874d1"),
    "unshuffled": (lambda: streams(shuffle=False), "78aa09dfbd80"),
    "epochs": (lambda: streams(epochs=2), "b8d6f4995bc1"),
    "rank": (lambda: streams(rank=1, world_size=2), "31f819b7719f"),
    "weights": (lambda: streams(counting(LENGTHS).weighted(0.6)), "257f18e2d8d7"),
    "flips": (lambda: streams(pictures(), transforms=[RandomFlips()]), "f916fbde328c"),
    "shift": (lambda: streams(pictures(), transforms=[RandomShift(2)]), "57261b252af2"),
    "mirror": (lambda: streams(pictures(), transforms=[Mirror(swap=[(0, 1)])]), "76c78a415a3a"),
    "windows": (windows, "b280f7137d74"),
    "burn-in": (lambda: windows(burn_in=2, min_steps=1), "b435942d0768"),
    "replacement": (lambda: windows(replacement=True), "9778f3624f62"),
    "windows of a rank": (lambda: windows(rank=1, world_size=2), "894a187885f8"),
    "weighted windows": (lambda: windows(counting(LENGTHS).weighted(1.5)), "ca7bc79f4d4f"),
}


def order_of(loader):
    with loader:
        seen = [
            [it.tolist() for it in (batch.episode, batch.step, batch.stream, *batch.obs.values())]
            for batch in islice(loader, 60)
        ]
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:12]


@pytest.mark.parametrize("case", CASES)
def test_a_seed_gives_the_released_batches(case):
    make, released = CASES[case]
    assert order_of(make()) == released


@pytest.mark.parametrize(
    ("make", "released"), [(streams, "42229a6e6f5b"), (windows, "289b5fa69544")]
)
def test_a_seed_gives_the_released_order_of_files(make, released, tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.npz").write_bytes(DATA.read_bytes())
    assert order_of(make(open_episodes(tmp_path), locality=2, workers=0)) == released


def test_a_seed_gives_the_released_split():
    first, rest = counting(LENGTHS).split(0.5, seed=7)
    assert [it.length for it in first] == [9, 1, 8, 23]
    assert [it.length for it in rest] == [4, 17, 12, 5]
