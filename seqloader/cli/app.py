"""The list of commands, and how each one ends."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

from seqloader.cli import bench, cache, check, cluster, codebook, demo, download
from seqloader.cli.inspect.command import inspect
from seqloader.cli.preview.command import preview
from seqloader.cli.terminal import BAD, safe_log, tell
from seqloader.errors import SeqLoaderError, UsageError
from seqloader.version import __version__

FAILURE, WRONG_USAGE, INTERRUPTED = 1, 2, 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"seqloader {__version__}")
        raise typer.Exit


@app.callback()
def _seqloader(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Look at, check and time the episodes that a recurrent agent trains on."""


def _add(group: typer.Typer, command: Callable[..., None], panel: str | None = None) -> None:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with safe_log():
                command(**arguments)
        except SeqLoaderError as error:
            tell("error", f"bold {BAD}", str(error))
            raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILURE) from error
        except KeyboardInterrupt as error:
            raise typer.Exit(INTERRUPTED) from error

    group.command(rich_help_panel=panel)(run)


def _group(name: str, about: str, panel: str, *commands: Callable[..., None]) -> None:
    group = typer.Typer(no_args_is_help=True, help=about)
    for command in commands:
        _add(group, command)
    app.add_typer(group, name=name, rich_help_panel=panel)


_add(app, demo.demo, "Start")
_add(app, download.download, "Start")
_add(app, inspect, "See the data")
_add(app, check.check, "See the data")
_add(app, preview, "See the data")
_group(
    "codebook", "Fit and judge k-means for actions.", "See the data", codebook.fit, codebook.show
)
_add(app, bench.bench, "Speed")
_group("cache", "Show, fill or empty the cache.", "Speed", cache.info, cache.warm, cache.clear)
_add(app, cluster.keygen, "Remote workers")
_add(app, cluster.status, "Remote workers")
