"""What is done to a rig. Each fault is followed by some rounds, in which it must be survived."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil

from soak.rig import CACHE_BYTES, Rig, is_alive

_LONGEST_PAUSE = 0.15
_NOTICE_ROUNDS = 2000


def kill_a_worker(rig: Rig, rng: Random) -> None:
    with suppress(psutil.NoSuchProcess):
        rng.choice(rig.workers).kill()


def pause_a_worker(rig: Rig, rng: Random) -> None:
    with suppress(psutil.NoSuchProcess):
        (worker := rng.choice(rig.workers)).suspend()
        time.sleep(rng.uniform(0, _LONGEST_PAUSE))
        worker.resume()


def freeze_a_worker_for_good(rig: Rig, rng: Random) -> None:
    """It is left for its owner to notice and replace."""
    with suppress(psutil.NoSuchProcess):
        (worker := rng.choice(rig.workers)).suspend()
        try:
            for _ in range(_NOTICE_ROUNDS):
                if is_alive(worker):
                    rig.advance(1)
        finally:
            worker.kill()


def pause_a_host(rig: Rig, rng: Random) -> None:
    (host := rng.choice([rig.steady_host, rig.mortal_host])).freeze()
    time.sleep(rng.uniform(0, _LONGEST_PAUSE))
    host.thaw()


def kill_a_host(rig: Rig, rng: Random) -> None:
    rig.mortal_host.kill()
    rig.advance(rng.randrange(4))
    rig.mortal_host.start()


def kill_the_trainer(rig: Rig, rng: Random) -> None:
    rig.mortal.kill_and_resume()


def delete_the_cache(rig: Rig, rng: Random) -> None:
    shutil.rmtree(rig.cache, ignore_errors=True)


def fill_the_cache(rig: Rig, rng: Random) -> None:
    """A sparse pack takes up the budget, on a shelf that is likely in use and so not evicted."""
    if packs := sorted(_found(rig, "packs/*/*.pack")):
        with suppress(FileNotFoundError):
            with rng.choice(packs).with_stem("f" * 32).open("wb") as file:
                file.truncate(CACHE_BYTES)
            (rig.cache / "packs" / "ledger").unlink()


def corrupt_the_cache(rig: Rig, rng: Random) -> None:
    """Damage a quarter of its files. Each is replaced, as a disk's damage shows on a fresh read."""
    files = _found(rig, "packs/*/*.pack") + _found(rig, "notes/*") + _found(rig, "packs/ledger")
    files = sorted(it for it in files if it.stem != "f" * 32)
    for path in rng.sample(files, len(files) // 4):
        with suppress(FileNotFoundError):
            content = bytearray(path.read_bytes() or b"\0")
            at, way = rng.randrange(len(content)), rng.randrange(4)
            if way == 0:
                content = content[:at]
            elif way == 1:
                content = bytearray(rng.choice(files).read_bytes())
            else:
                content[at] ^= 1 << rng.randrange(8)
            (spoiled := rig.cache.with_name("spoiled")).write_bytes(content)
            spoiled.replace(path)


def _found(rig: Rig, pattern: str) -> list[Path]:
    with suppress(FileNotFoundError):  # a shelf may be evicted meanwhile
        return list(rig.cache.glob(pattern))
    return []


WEIGHTS = {
    kill_a_worker: 180,
    pause_a_worker: 260,
    freeze_a_worker_for_good: 4,
    pause_a_host: 80,
    kill_a_host: 12,
    kill_the_trainer: 14,
    delete_the_cache: 100,
    fill_the_cache: 100,
    corrupt_the_cache: 250,
}
