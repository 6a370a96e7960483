"""`seqloader demo`: an LSTM learns a game that it can win only if its state is carried."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from seqloader.cache.folder import CacheArgument
from seqloader.demo.recording import write_data
from seqloader.errors import optional_module
from seqloader.opening import open_episodes

__all__ = ["run", "write_data"]

_RULES = (
    "[bold]The game[/]: a lamp lights up in one of four colours, and a corridor follows.\n"
    "At its end, open the door of that colour."
)


def run(
    folder: Path | None = None, workers: int | list[str] | str = "auto", keys: Path | None = None
) -> None:
    """Record the game in `folder`, or else in a temporary one; then train, score and play.

    With remote `workers`, `folder` is relative to their root, and must hold the data already.
    """
    optional_module("torch", "torch", "The demo")
    from rich.console import Console

    from seqloader.demo.show import show

    console = Console(highlight=False, soft_wrap=True)
    console.print(_RULES)
    with ExitStack() as stack:
        cache: CacheArgument = "auto"
        if isinstance(workers, int) or workers == "auto":
            if folder is None:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="seqloader-demo-"))
                folder, cache = Path(scratch, "data"), Path(scratch, "cache")
            write_data(folder)
            episodes = open_episodes(folder, cache=cache)
        else:
            episodes, cache = open_episodes(folder or ".", workers=workers, keys=keys), None
        show(episodes, console, workers=workers, keys=keys, cache=cache)
