"""Workers across a Ray cluster. This needs the [ray] extra."""

from seqloader.ray.fleet import Fleet, start_workers

__all__ = ["Fleet", "start_workers"]
