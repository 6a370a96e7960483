"""The list of commands, and how each one ends."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

from seqloader.cli import cluster, demo, download
from seqloader.cli.terminal import complain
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
            command(**arguments)
        except SeqLoaderError as error:
            complain(str(error))
            raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILURE) from error
        except KeyboardInterrupt as error:
            raise typer.Exit(INTERRUPTED) from error

    group.command(rich_help_panel=panel)(run)


_add(app, demo.demo, "Start")
_add(app, download.download, "Start")
_add(app, cluster.keygen, "Remote workers")
_add(app, cluster.status, "Remote workers")
