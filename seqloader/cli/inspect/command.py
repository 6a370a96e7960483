"""The command, and its tables."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.table import Table
from rich.text import Text

from seqloader.cache.folder import Cache
from seqloader.cli import arguments as arg
from seqloader.cli import output
from seqloader.cli import terminal as term
from seqloader.cli.inspect.overview import Overview
from seqloader.errors import UsageError
from seqloader.fields import Array

_TASKS_SHOWN = 12
_BLOCKS = " ▁▂▃▄▅▆▇█"
_BINS = 20


def inspect(
    paths: arg.Paths,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report with pictures.")
    ] = None,
    idle: Annotated[
        int, typer.Option(metavar="STEPS", min=2, help="The shortest idle stretch in the report.")
    ] = 50,
    quick: Annotated[
        bool, typer.Option("--quick", help="Read no steps, and so give no returns.")
    ] = False,
    as_json: arg.Json = False,
    format: arg.Format = None,
    option: arg.Options = None,
    cache: arg.CacheFolder = "auto",
) -> None:
    """Show a dataset's format, episodes, fields and returns."""
    if html:
        output.kind_of(html, "html", "htm")
        if quick:
            raise UsageError("The report needs the steps, which --quick leaves unread. Drop one.")
    store = Cache.at(cache)
    episodes = arg.open_data(paths, format, option, store)
    overview = Overview.of(episodes, store, read=not quick)
    if html:
        from seqloader.cli.inspect.report import report

        output.write(html, report(overview, idle).encode())
    if as_json:
        term.print_json(overview.plain())
        return
    term.show(
        term.facts({"path": overview.root, **overview.facts()}),
        _spreads(overview),
        term.table(("field", "shape", "type", "in a batch"), overview.field_rows()),
        _tasks(overview),
        term.text(f"Wrote {html}", term.GOOD) if html else None,
    )


def _spreads(overview: Overview) -> Table:
    rows = [
        (name, *map(term.number, overview.spread(values).values()), _sparkline(values))
        for name, values in overview.measures().items()
    ]
    return term.table(("per episode", ">min", ">median", ">mean", ">max", "histogram"), rows)


def _sparkline(values: Array) -> Text:
    if np.isclose(values.min(), values.max(), atol=0):
        return term.text("all the same", term.FAINT)
    counts = np.histogram(values, _BINS)[0]
    heights = np.ceil(counts / counts.max() * (len(_BLOCKS) - 1)).astype(int)
    return Text("".join(_BLOCKS[it] for it in heights), term.ACCENT)


def _tasks(overview: Overview) -> Table | None:
    rows = overview.task_rows(_TASKS_SHOWN)
    return term.table(("task", ">episodes", ">steps"), rows) if rows else None
