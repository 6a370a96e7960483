"""`seqloader download`."""

from pathlib import Path
from typing import Annotated

import typer

from seqloader.cli.arguments import Json
from seqloader.cli.terminal import print_json, printable
from seqloader.errors import UsageError


def download(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID...", help="Such as coinrun-1M_E.")
    ] = None,
    to: Annotated[Path, typer.Option(metavar="DIR", help="Where the archives go.")] = Path("data"),
    force: Annotated[bool, typer.Option("--force", help="Fetch anew what is there.")] = False,
    list_ids: Annotated[bool, typer.Option("--list", help="List the ids and exit.")] = False,
    as_json: Json = False,
) -> None:
    """Fetch Gen-DGRL (Procgen) datasets. A download that was stopped resumes."""
    from seqloader.download import IDS, url_of
    from seqloader.download import download as fetch

    if not (ids or list_ids):
        raise UsageError("No dataset is named. Pass one of the ids that --list shows.")
    urls = {it: url_of(it) for it in ids or IDS}  # a wrong id is refused before any download
    results = urls if list_ids else {it: str(fetch(it, to, force)) for it in urls}
    if as_json:
        print_json(results)
    else:
        print(*map(printable, results if list_ids else results.values()), sep="\n")
