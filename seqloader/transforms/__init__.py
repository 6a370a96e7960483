"""What workers do to steps before the codebook encodes their actions."""

from seqloader.transforms.base import Dataset, Transform, Visit
from seqloader.transforms.flips import RandomFlips

__all__ = ["Dataset", "RandomFlips", "Transform", "Visit"]
