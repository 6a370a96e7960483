"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Workers = Annotated[
    str,
    typer.Option(metavar="N|HOST:PORT,...", help="A number of local processes, or addresses."),
]
Keys = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder that `seqloader keygen` wrote.")
]


def parse_workers(workers: str) -> int | list[str] | str:
    if workers == "auto":
        return workers
    return int(workers) if workers.lstrip("-").isdecimal() else workers.split(",")
