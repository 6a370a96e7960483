"""Files that commands write. None lands beside the data unless the user says so."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from seqloader.cache.folder import write_whole
from seqloader.episode import Episode
from seqloader.errors import SeqLoaderError, UsageError


def default_folder(paths: Sequence[str], episodes: Iterable[Episode]) -> Path:
    """The current folder, or a new temporary one if the current one is part of the data."""
    here = Path.cwd().resolve()
    named = (Path(os.path.realpath(os.path.expanduser(it))) for it in paths)  # noqa: PTH111
    recordings = {it.recording.path for it in episodes}
    beside = here in {it.resolve() for it in {path.parent for path in recordings}}
    if beside or any(here.is_relative_to(it) for it in named):
        return Path(tempfile.mkdtemp(prefix="seqloader-"))
    return Path()


def kind_of(path: Path, *kinds: str) -> str:
    """The suffix of a file to be written, which a command checks before it does any work."""
    if (kind := path.suffix[1:].lower()) not in kinds:
        raise UsageError(f"{path} has the wrong suffix. End it in .{' or .'.join(kinds)}.")
    return kind


def write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, data)
    except OSError as error:
        raise SeqLoaderError(
            f"{path} cannot be written: {error.strerror}. Choose another place."
        ) from error
