"""What workers do to steps before the codebook encodes their actions."""

from seqloader.transforms.actions import DiscreteActions
from seqloader.transforms.atari import FullActionSet
from seqloader.transforms.base import Dataset, Transform, Visit
from seqloader.transforms.flips import RandomFlips
from seqloader.transforms.images import RandomShift, Resize
from seqloader.transforms.mirror import Mirror
from seqloader.transforms.neighbours import NextObs, PrevReward
from seqloader.transforms.normalize import Normalize
from seqloader.transforms.rewards import ClipReward, NStepReturn
from seqloader.transforms.select import Select
from seqloader.transforms.weights import SampleWeights

__all__ = [
    "ClipReward",
    "Dataset",
    "DiscreteActions",
    "FullActionSet",
    "Mirror",
    "NStepReturn",
    "NextObs",
    "Normalize",
    "PrevReward",
    "RandomFlips",
    "RandomShift",
    "Resize",
    "SampleWeights",
    "Select",
    "Transform",
    "Visit",
]
