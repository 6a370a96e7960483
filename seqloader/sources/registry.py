"""The known formats, in the order in which they are asked to claim a path."""

from seqloader.plugins import Registry
from seqloader.sources.base import Source

SOURCES: Registry[Source] = Registry(
    "format",
    "seqloader.sources",
    {
        "minerl": "seqloader.sources.minerl:MineRL",
    },
)
