"""File formats. To add one, subclass `Source` and register it under `seqloader.sources`."""

from seqloader.sources.base import Column, Entry, Source

__all__ = ["Column", "Entry", "Source"]
