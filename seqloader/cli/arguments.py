"""The arguments that several commands share."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from seqloader import limits
from seqloader.cache.folder import Cache
from seqloader.catalog.episodes import Episodes
from seqloader.catalog.origin import Origin, ThisHost
from seqloader.errors import UsageError
from seqloader.opening import open_at

_DATA = "Reading the data"
_WORDS = {"true": True, "false": False, "none": None}

Paths = Annotated[list[str], typer.Argument(metavar="PATH...", help="Folders, files or globs.")]
Format = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="By default it is detected.", rich_help_panel=_DATA),
]
Options = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        metavar="KEY=VALUE",
        help="An option of the format, such as split=train or games=Pong,Qbert. Repeatable.",
        rich_help_panel=_DATA,
    ),
]
CacheFolder = Annotated[
    str, typer.Option(metavar="DIR", help='A folder, "auto" or "off".', rich_help_panel=_DATA)
]
CacheSize = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The cache's budget, such as 50GB.", rich_help_panel=_DATA),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Processes = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=0, max=limits.HOST_PROCESSES, help="By default one per core; 0 uses none."
    ),
]
Workers = Annotated[
    str,
    typer.Option(metavar="N|HOST:PORT,...", help="A number of local processes, or addresses."),
]
Keys = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder that `seqloader keygen` wrote.")
]
CodebookChoice = Annotated[
    str, typer.Option(metavar="K|FILE", help='Clusters to fit, a saved one, "auto" or "none".')
]


def parse_workers(workers: str) -> int | list[str] | str:
    if workers == "auto":
        return workers
    return int(workers) if workers.removeprefix("-").isdecimal() else workers.split(",")


def parse_codebook(codebook: str) -> int | str | None:
    return None if codebook == "none" else int(codebook) if codebook.isdecimal() else codebook


def parse_options(options: Sequence[str] | None) -> dict[str, Any]:
    parsed = {}
    for option in options or ():
        key, equals, value = option.partition("=")
        if not (key and equals):
            raise UsageError(f"--option {option!r} is not valid. Write it as KEY=VALUE.")
        parsed[key] = _value(value)
    return parsed


def open_data(
    paths: Sequence[str],
    format: str | None,
    options: Sequence[str] | None,
    origin: Origin | Cache | None,
) -> Episodes:
    """`origin` is remote hosts, or else the cache of this one."""
    origin = ThisHost(origin) if isinstance(origin, Cache | None) else origin
    return open_at(origin, paths, format, "skip", parse_options(options))


def _value(text: str) -> Any:
    """A Python literal, a list with commas between its items, or else the text itself."""
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError):
        return [_value(it) for it in text.split(",") if it] if "," in text else text
