"""`seqloader cache info`, `warm` and `clear`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from typing import Annotated

import typer

from seqloader.cache.folder import Cache
from seqloader.cli import arguments as arg
from seqloader.cli import terminal as term
from seqloader.cli.findings import examine
from seqloader.cli.readers import Lost, Readers, Tick, units
from seqloader.episode import Episode
from seqloader.errors import SeqLoaderError, UsageError
from seqloader.pool import Pool
from seqloader.progress import format_bytes, log

Folder = Annotated[str, typer.Option("--cache", metavar="DIR", help='A folder, or "auto".')]

_FOLDERS_HELD = 128


def info(
    cache: Folder = "auto", cache_size: arg.CacheSize = None, as_json: arg.Json = False
) -> None:
    """Show what the cache holds, by the folder that it came from."""
    store = _cache(cache, cache_size)
    with _using(store):
        shelves = [it for it in reversed(store.shelves().survey()) if it.packs]
        codebooks = sorted((store.folder / "codebooks").glob("*.npz"))
    used = sum(it.nbytes for it in shelves)
    if as_json:
        sources = [
            {"folder": it.source, "packs": it.packs, "bytes": it.nbytes, "used_at": it.used_at}
            for it in shelves
        ]
        about = {"folder": store.folder, "budget": store.budget, "bytes": used}
        term.print_json({**about, "sources": sources, "codebooks": codebooks})
        return
    rows = [
        (it.source, f"{it.packs:,}", format_bytes(it.nbytes), _ago(it.used_at)) for it in shelves
    ]
    facts = {
        "folder": store.folder,
        "holds": f"{format_bytes(used)} of a budget of {format_bytes(store.budget)}",
        "codebooks": len(codebooks) or None,
    }
    headings = "decoded from", ">packs", ">size", ">last used"
    term.show(term.facts(facts), term.table(headings, rows) if rows else None)


def warm(
    paths: arg.Paths,
    processes: arg.Processes = None,
    as_json: arg.Json = False,
    format: arg.Format = None,
    option: arg.Options = None,
    cache: Folder = "auto",
    cache_size: arg.CacheSize = None,
) -> None:
    """Decode episodes into the cache now, so that the first pass is as fast as the rest."""
    store = _cache(cache, cache_size)
    episodes = arg.open_data(paths, format, option, store)
    counts = Counter(fill(episodes, store, processes).values())
    counts["damaged"] += len(episodes.skipped)
    with _using(store):
        used = _used(store)
    words = {
        "cached": "decoded into the cache",
        "found": "in the cache already",
        "direct": "read in place, with no need of the cache",
        "damaged": "damaged; `seqloader check` says how",
        "left_out": "left out: the cache has no room, or another process is decoding them",
    }
    if as_json:
        term.print_json({**{it: counts[it] for it in words}, "bytes": used, "budget": store.budget})
    else:
        lines = [f"{term.count(counts[it], 'episode')} {words[it]}." for it in words if counts[it]]
        holds = f"{store.folder} holds {format_bytes(used)} of {format_bytes(store.budget)}."
        term.show(term.lines(*lines, term.text(holds, term.FAINT)))
    if counts["damaged"] or counts["left_out"]:
        raise typer.Exit(1)


def clear(cache: Folder = "auto", as_json: arg.Json = False) -> None:
    """Remove the decoded episodes. Codebooks, and files that are not seqloader's, stay."""
    store = _cache(cache, None)
    with _using(store):
        before = _used(store)
        store.clear()
        freed = max(0, before - _used(store))
    if as_json:
        term.print_json({"folder": store.folder, "freed_bytes": freed})
    else:
        term.show(f"Freed {format_bytes(freed)} in {store.folder}.")


def fill(episodes: Iterable[Episode], cache: Cache, processes: int | None) -> dict[Episode, str]:
    """Make the packs that a loader of all fields reads. Gives what became of each episode."""
    outcomes = dict.fromkeys(episodes, "direct")
    costly = [it for it in outcomes if it.entry.access != "direct"]
    with ExitStack() as stack:
        # A shelf that nobody holds can be evicted, and the last episodes would push out the first.
        for folder in islice(
            dict.fromkeys(it.recording.path.parent for it in costly), _FOLDERS_HELD
        ):
            stack.enter_context(closing(cache.shelves())).place(folder, "")
        advance = stack.enter_context(term.bar("decoding", sum(it.length for it in costly)))
        for unit, outcome in Readers(partial(_pack, cache), units(costly), processes):
            if isinstance(outcome, Lost):
                log.warning("skipping %s: its reader %s", unit[0].recording.path, outcome.cause)
            outcomes |= dict.fromkeys(unit, outcome if isinstance(outcome, str) else "damaged")
            advance(sum(it.length for it in unit))
    return outcomes


def decoded_bytes(episodes: Iterable[Episode]) -> int:
    """Their size in the cache, but for its indexes. lz4 shrinks flat frames well below it."""
    costly = [it for it in episodes if it.entry.access != "direct"]
    kinds = {id(it.fields): it.fields for it in costly}
    step = {key: sum(it.nbytes for it in fields.values()) for key, fields in kinds.items()}
    return sum((it.length + 1) * step[id(it.fields)] for it in costly)


def _pack(cache: Cache, groups: Sequence[list[Episode]], tick: Tick) -> Iterator[str]:
    """Out of order, one step's read fills the whole pack."""
    with closing(Pool(None, {}, cache, in_order=False, tick=tick)) as pool:
        for episode, *_ in groups:
            try:
                opened = pool.read(episode, 0, 1)[1]
            except SeqLoaderError:
                yield "damaged"
                continue
            if opened.packed:
                yield "cached" if opened.decoded else "found"
            else:
                # A pool drops a pack that meets damage without a word. With room, look for it.
                roomy = _used(cache) + 2 * decoded_bytes([episode]) < cache.budget
                found = roomy and next(examine([[episode]], tick))
                yield "damaged" if found and found[0].kind == "damaged" else "left_out"


def _cache(folder: str, size: str | None) -> Cache:
    if (cache := Cache.at(folder, size)) is None:
        raise UsageError('--cache off leaves nothing to work on. Pass a folder, or "auto".')
    return cache


def _used(cache: Cache) -> int:
    return sum(it.nbytes for it in cache.shelves().survey())


def _ago(moment: float) -> str:
    return f"{term.duration(max(0.0, time.time() - moment))} ago" if moment else "unknown"


@contextmanager
def _using(cache: Cache) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SeqLoaderError(
            f"The cache at {cache.folder} cannot be used: {error.strerror}. "
            "Check its permissions, or pass another --cache."
        ) from error
