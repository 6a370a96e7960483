"""`seqloader bench`."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from seqloader.cache.folder import Cache
from seqloader.catalog.episodes import Episodes
from seqloader.cli import arguments as arg
from seqloader.cli import terminal as term
from seqloader.cli.cache import decoded_bytes, fill
from seqloader.codebook import Codebook
from seqloader.errors import UsageError, optional_module
from seqloader.progress import without_summary
from seqloader.transport.hosts import TIMEOUT, Hosts

if TYPE_CHECKING:
    from seqloader.client.stats import Stats

_STREAMS = 16
_ROUGH_SECONDS = 1.0


@dataclass(frozen=True)
class Run:
    start_seconds: float
    """From making the loader to its first batch."""
    stats: "Stats"
    touched: Episodes
    codebook: Codebook | None


@dataclass(frozen=True)
class Trial:
    """A training loop that only waits, for `pause` seconds a batch."""

    seconds: float
    pause: float
    settings: dict[str, Any]

    def run(self, label: str, episodes: Episodes, cache: Cache | None, **changes: Any) -> Run:
        from seqloader import BatchSeqLoader

        where: dict[str, Any] = {
            "cache": cache and cache.folder,
            "cache_size": cache and cache.budget,
        }
        settings, began = self.settings | where | changes, time.perf_counter()
        touched: set[int] = set()
        with (
            BatchSeqLoader(names=episodes, rank=0, world_size=1, **settings) as loader,
            term.bar(label, self.seconds) as advance,
        ):
            first_at = last_at = 0.0
            for batch in loader:
                now = time.perf_counter()
                advance(now - (last_at or now))
                first_at, last_at = first_at or now, now
                touched.update(batch.episode[0].tolist())
                if now - first_at >= self.seconds:
                    break
                if self.pause:
                    time.sleep(self.pause)
            seen = {episodes[it] for it in touched if it >= 0}
            used = episodes.filter(seen.__contains__)
            return Run(first_at - began, loader.stats(), used, loader.codebook)


def bench(
    paths: arg.Paths,
    workers: arg.Workers = "auto",
    keys: arg.Keys = None,
    streams: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default 16, or one per episode.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default, all streams.")
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="The steps of a chunk.")] = 100,
    seconds: Annotated[
        float, typer.Option(metavar="S", min=0.01, max=86400, help="How long each run lasts.")
    ] = 5.0,
    train_ms: Annotated[
        float, typer.Option(metavar="MS", min=0, max=6e4, help="A training step's time, to wait.")
    ] = 0.0,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where batches go.")] = "cpu",
    uint8: Annotated[bool, typer.Option("--uint8", help="Leave images as uint8.")] = False,
    codebook: arg.CodebookChoice = "auto",
    as_json: arg.Json = False,
    format: arg.Format = None,
    option: arg.Options = None,
    cache: arg.CacheFolder = "auto",
    cache_size: arg.CacheSize = None,
) -> None:
    """Time a loader on this data, cold and warm, and name the bottleneck."""
    torch = optional_module("torch", "torch", "seqloader bench")
    staff, store = arg.parse_workers(workers), Cache.at(cache, cache_size)
    if keys and not isinstance(staff, list):
        raise UsageError("--keys is for remote workers. Pass their addresses as --workers.")
    hosts = Hosts.of(staff, keys, TIMEOUT) if isinstance(staff, list) else None
    episodes = arg.open_data(paths, format, option, hosts or store)
    settings = {
        "envs": streams or max(batch_size or 1, min(_STREAMS, len(episodes))),
        "steps": steps,
        "batch_size": batch_size,
        "workers": staff,
        "keys": keys,
        "device": device,
        "image_dtype": torch.uint8 if uint8 else torch.float32,
        "codebook": arg.parse_codebook(codebook),
    }
    with without_summary():  # it would name a cache and a codebook that are about to be removed
        runs = _runs(Trial(seconds, train_ms / 1000, settings), episodes, store)
    if as_json:
        plain = {name: {"start_seconds": it.start_seconds, **it.stats} for name, it in runs.items()}
        term.print_json(plain)
    else:
        shape = f"{batch_size or settings['envs']} of {settings['envs']} streams, {steps} steps"
        processes = max(len(it.stats.worker_load) for it in runs.values())
        facts = {
            "data": episodes.summary(),
            "batches": f"{shape}, on {device}",
            "workers": "none (in this process)" if staff == 0 else term.count(processes, "process"),
        }
        term.show(term.facts(facts), *_results(runs, seconds))


def _runs(trial: Trial, episodes: Episodes, cache: Cache | None) -> dict[str, Run]:
    """The second run goes over the episodes that the first touched, so any dataset is quick."""
    workers = trial.settings["workers"]
    if not decoded_bytes(episodes):
        return {"in place": trial.run("in place", episodes, cache)}
    if isinstance(workers, list):  # their caches are their own, and cannot be made cold from here
        first = trial.run("first", episodes, cache, epochs=1)
        again = trial.run("again", first.touched, cache, codebook=first.codebook)
        return {"first": first, "again": again}
    if cache is None:
        return {"no cache": trial.run("no cache", episodes, None)}
    with _scratch(cache) as empty:
        cold = trial.run("cold", episodes, empty, epochs=1)
        fill(cold.touched, empty, None if workers == "auto" else workers)
        warm = trial.run("warm", cold.touched, empty, codebook=cold.codebook)
    return {"cold": cold, "warm": warm}


@contextmanager
def _scratch(cache: Cache) -> Iterator[Cache]:
    """An empty cache on the disk of the real one, which stays as it is."""
    with ExitStack() as stack:
        folder = None
        with suppress(OSError):
            cache.folder.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(tempfile.TemporaryDirectory("", "bench-", cache.folder))
        if folder is None:
            raise UsageError(f"{cache.folder} cannot be written. Pass another --cache, or off.")
        yield Cache(Path(folder), cache.budget)


def _results(runs: dict[str, Run], seconds: float) -> tuple[Table, Table]:
    rows, advice = [], {}
    for name, run in runs.items():
        stats = run.stats
        advice[name] = stats.advice
        if stats.batches < 2:
            advice[name] = "The data fits in one batch. Pass fewer --steps to time it."
            continue
        if stats.seconds < min(seconds, _ROUGH_SECONDS):
            advice[name] += f" The data ran out after {stats.seconds:.2f} s, so this is rough."
        rate = term.text(f"{stats.steps_per_second:,.0f}", "bold")
        loads = list(stats.worker_load.values()) or [0.0]
        hits = "" if stats.cache_hit_rate is None else f"{stats.cache_hit_rate:.0%}"
        shares = f"{stats.wait_share:.0%}", f"{sum(loads) / len(loads):.0%}", hits
        verdict = term.text(stats.bottleneck, term.ACCENT)
        rows.append((name, rate, term.duration(run.start_seconds), *shares, verdict))
    headings = "run", ">steps/s", ">start", ">waiting", ">workers busy", ">cached", "bottleneck"
    return term.table(headings, rows), term.facts(advice)
