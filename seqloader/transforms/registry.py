"""The transforms that may be named to a remote worker, or in a saved processor."""

from seqloader.plugins import Registry
from seqloader.transforms.base import Transform

TRANSFORMS: Registry[Transform] = Registry(
    "transform",
    "seqloader.transforms",
    {
        "RandomFlips": "seqloader.transforms.flips:RandomFlips",
    },
)
