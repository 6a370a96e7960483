"""Pickled numpy data, read without running anything that the file names."""

from seqloader.sources.pickles.machine import read_pickled, unpickle

__all__ = ["read_pickled", "unpickle"]
