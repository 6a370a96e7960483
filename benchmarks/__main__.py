"""The command. It exits with 1 if a contender failed; a missed target is only reported."""

from pathlib import Path
from typing import Annotated

import platformdirs
import typer

from benchmarks.bench import FULL, QUICK, Bench
from benchmarks.report import markdown
from benchmarks.results import Results, run
from benchmarks.suite import WORKLOADS
from benchmarks.trial import ROOT

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    data: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, help="MineRL VectorObf episodes. Else generated."
        ),
    ] = None,
    only: Annotated[str, typer.Option(help="The workloads to run.")] = ",".join(WORKLOADS),
    repeats: Annotated[int | None, typer.Option(min=1, help="3, or 1 with --quick.")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Small sizes, to see that everything runs.")
    ] = False,
    work: Annotated[
        Path | None, typer.Option(help="Keeps about 8 GB of data. Else in the user's cache folder.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Store all figures there.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw an SVG there.")] = None,
    minerl_python: Annotated[
        Path, typer.Option(help="The interpreter of an environment with minerl 0.3.7.")
    ] = ROOT / ".venv-minerl/bin/python",
    load: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Show what --json stored, and run nothing."),
    ] = None,
) -> None:
    """Run seqloader, its peers and the machine's limits side by side, and print Markdown."""
    keys = dict.fromkeys(it.strip().upper() for it in only.split(","))
    if unknown := [key for key in keys if key not in WORKLOADS]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(WORKLOADS)}.")
    work = (work or platformdirs.user_cache_path("seqloader-benchmarks")).resolve()
    bench = Bench(QUICK if quick else FULL, work, data and data.resolve(), minerl_python.absolute())
    repeats = repeats or (1 if quick else 3)
    results = Results.load(load) if load else run([WORKLOADS[it] for it in keys], bench, repeats)
    print(markdown(results))
    if json:
        results.save(json)
    if chart:
        from benchmarks.chart import draw

        draw(results, chart)
    raise typer.Exit(any(it.failure for it in results.figures.values()))


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
