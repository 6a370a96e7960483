"""Turning the `workers` keyword into running workers."""

import os
from collections.abc import Sequence

from seqloader import limits
from seqloader.catalog.episodes import Episodes
from seqloader.client.feed import Supply
from seqloader.client.options import Options
from seqloader.errors import UsageError, whole_number
from seqloader.sources.memory import Memory
from seqloader.transport.arena import Arena
from seqloader.transport.crew import Brief, StartError
from seqloader.transport.hosts import Hosts
from seqloader.transport.local import InProcess, Processes, usable_cores
from seqloader.transport.remote import RemoteWorkers

_MOST_AUTOMATIC = 16
_HELD_BYTES = limits.GIB
_HELD_BLOCKS = 6
_SMALLEST_ARENA = 1 << 14


def hosts_of(options: Options) -> Hosts | None:
    workers = options.workers
    if workers == "auto":
        return None
    if isinstance(workers, Sequence):
        return Hosts.of(workers, options.keys, options.timeout)
    whole_number("workers", workers, 0)
    return None


def count_processes(options: Options, episodes: Episodes) -> int:
    if options.workers != "auto":
        return whole_number("workers", options.workers, 0)
    if options.preload or all(isinstance(it.recording.source, Memory) for it in episodes):
        return 0
    ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = usable_cores() // max(1, int(ranks_here) if ranks_here.isdecimal() else 1)
    return max(1, min(cores - (cores > 4), _MOST_AUTOMATIC))


def start(workers: Hosts | int, brief: Brief, widest: int, timeout: float) -> Supply:
    assert brief.job
    arena = _arena(_HELD_BYTES + _HELD_BLOCKS * brief.job.layout(widest, floats=True).nbytes)
    try:
        if isinstance(workers, Hosts):
            return Supply(
                RemoteWorkers(workers, brief.job, brief.episodes), arena, shared=False, ahead=True
            )
        if workers:
            return Supply(
                Processes(workers, brief, arena, timeout / 2), arena, shared=True, ahead=True
            )
        return Supply(InProcess(brief, arena), arena, shared=True, ahead=False)
    except (StartError, UsageError):
        arena.close()
        raise


def _arena(size: int) -> Arena:
    """Under `ulimit -v` or `-f` a small one will do: blocks that do not fit go by socket."""
    try:
        return Arena(size)
    except OSError:
        return Arena(_SMALLEST_ARENA)
