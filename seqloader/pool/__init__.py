"""Open episodes: from a source's columns, through the cache, to the rows that are asked for."""

from seqloader.pool.pool import Pool

__all__ = ["Pool"]
