"""File formats. To add one, subclass `Source` and register it under `seqloader.sources`."""

from seqloader.fields import Field
from seqloader.sources.access import allowed
from seqloader.sources.base import Column, Entry, Source
from seqloader.sources.pickles import unpickle

__all__ = ["Column", "Entry", "Field", "Source", "allowed", "unpickle"]
