"""A streaming sequence loader for recurrent agents."""

import importlib
from typing import TYPE_CHECKING

from seqloader.catalog.discovery import absolute_file_paths
from seqloader.catalog.episodes import Episodes
from seqloader.codebook import Codebook
from seqloader.errors import DataError, EndOfData, SeqLoaderError, optional_module
from seqloader.opening import open_episodes
from seqloader.version import __version__

__all__ = [
    "Batch",
    "BatchSeqLoader",
    "Codebook",
    "DataError",
    "EndOfData",
    "Episodes",
    "Processor",
    "SeqLoaderError",
    "WindowLoader",
    "__version__",
    "absolute_file_paths",
    "check_model",
    "open_episodes",
    "run_rnn",
]

# Imported on first use, so that workers and most commands never load torch.
_NEED_TORCH = {
    "Batch": "client.batch",
    "BatchSeqLoader": "client.streams",
    "Processor": "client.acting.processor",
    "WindowLoader": "client.windows",
    "check_model": "client.selftest",
    "run_rnn": "client.rnn",
}

if TYPE_CHECKING:
    from seqloader.client.acting.processor import Processor
    from seqloader.client.batch import Batch
    from seqloader.client.rnn import run_rnn
    from seqloader.client.selftest import check_model
    from seqloader.client.streams import BatchSeqLoader
    from seqloader.client.windows import WindowLoader
else:

    def __getattr__(name: str) -> object:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'seqloader' has no attribute {name!r}")
        optional_module("torch", "torch", name)
        return getattr(importlib.import_module(f"seqloader.{_NEED_TORCH[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
