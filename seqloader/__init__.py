"""A streaming sequence loader for recurrent agents."""

from seqloader.catalog.discovery import absolute_file_paths
from seqloader.catalog.episodes import Episodes
from seqloader.catalog.opening import open_episodes
from seqloader.errors import EndOfData, SeqLoaderError
from seqloader.version import __version__

__all__ = [
    "EndOfData",
    "Episodes",
    "SeqLoaderError",
    "__version__",
    "absolute_file_paths",
    "open_episodes",
]
