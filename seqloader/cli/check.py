"""`seqloader check`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial

import typer
from rich.text import Text

from seqloader.cache.folder import Cache
from seqloader.catalog.discovery import Found, discover
from seqloader.catalog.indexing import Catalog, common_root, index
from seqloader.cli import arguments as arg
from seqloader.cli import terminal as term
from seqloader.cli.findings import Finding, examine, odd_fields
from seqloader.cli.readers import Lost, Readers, Tick, units
from seqloader.episode import Episode
from seqloader.errors import SeqLoaderError, UsageError
from seqloader.sources.order import natural

_NAMES_SHOWN = 5


def check(
    paths: arg.Paths,
    processes: arg.Processes = None,
    as_json: arg.Json = False,
    format: arg.Format = None,
    option: arg.Options = None,
    cache: arg.CacheFolder = "auto",
) -> None:
    """Read every step, and list each episode that is damaged."""
    began = time.monotonic()
    found = discover(paths, format, arg.parse_options(option))
    episodes, findings = _catalog(found, Cache.at(cache), processes)
    if not (episodes or findings):
        raise UsageError("The options leave no episodes. Widen them.")
    total, steps = len(episodes) + len(findings), sum(it.length for it in episodes)
    flawed = [*_read_all(episodes, processes), *odd_fields(episodes)]
    sound = len(episodes) - len({it.episode for it in flawed})
    findings = sorted(findings + flawed, key=lambda it: natural(it.episode))
    if as_json:
        problems = [asdict(it) for it in findings]
        term.print_json({"episodes": total, "sound": sound, "steps": steps, "problems": problems})
    else:
        read = f"{term.count(steps, 'step')} in {term.duration(time.monotonic() - began)}"
        term.show(*_listed(findings), _verdict(sound, total, read))
    if findings:
        raise typer.Exit(1)


def _catalog(
    found: list[Found], cache: Cache | None, processes: int | None
) -> tuple[list[Episode], list[Finding]]:
    """Index all at once. If a recording makes that fail, try each alone and leave it out."""
    findings: list[Finding] = []
    [(_, catalog)] = Readers(partial(_index, cache), [found], processes)
    if not isinstance(catalog, Catalog):
        root, rest = common_root(it.path for it in found), set()
        for (item,), outcome in Readers(partial(_index, None), [[it] for it in found], processes):
            name = item.path.relative_to(root).as_posix()
            if isinstance(outcome, Lost):
                findings.append(Finding.crash(name, item.path, outcome.cause))
            elif isinstance(outcome, SeqLoaderError):
                findings.append(Finding.of(name, outcome))
            else:
                rest.add(item.path)
        found = [it for it in found if it.path in rest]
        catalog = index(found, cache, lambda: None) if found else Catalog([], [])
    findings += [Finding(it.id, "damaged", it.reason) for it in catalog.skipped]
    return catalog.episodes, findings


def _index(
    cache: Cache | None, groups: Sequence[list[Found]], tick: Tick
) -> Iterator[Catalog | SeqLoaderError]:
    for found in groups:
        try:
            yield index(found, cache, tick)
        except UsageError:
            raise
        except SeqLoaderError as error:
            yield error


def _read_all(episodes: list[Episode], processes: int | None) -> list[Finding]:
    findings = []
    with term.bar("checking", sum(it.length for it in episodes)) as advance:
        for unit, outcome in Readers(examine, units(episodes), processes):
            if isinstance(outcome, Lost):
                findings += [Finding.crash(it.id, it.recording.path, outcome.cause) for it in unit]
            else:
                findings += outcome
            advance(sum(it.length for it in unit))
    return findings


def _listed(findings: list[Finding]) -> Iterator[Text]:
    """One cause is given once, however many episodes it touches."""
    groups: dict[tuple[str, str], list[str]] = {}
    for it in findings:
        groups.setdefault((it.kind, it.message), []).append(it.episode)
    for (kind, message), names in groups.items():
        if len(names) > _NAMES_SHOWN + 1:
            names[_NAMES_SHOWN:] = [f"and {len(names) - _NAMES_SHOWN:,} more, which --json lists"]
        heading = term.text(f"{kind}: ", f"bold {term.BAD}"), term.text(", ".join(names), "bold")
        yield Text.assemble(*heading, "\n  ", term.text(message))


def _verdict(sound: int, total: int, read: str) -> Text:
    verdict = f"{sound:,} of {term.count(total, 'episode')} can be trained on."
    style = term.GOOD if sound == total else term.BAD
    return Text.assemble((verdict, f"bold {style}"), (f" Checked {read}.", term.FAINT))
