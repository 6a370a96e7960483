"""The keywords that both loaders share, checked."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from seqloader.cache.folder import CacheArgument
from seqloader.errors import UsageError, one_of, seconds, whole_number
from seqloader.opening import OnError
from seqloader.transforms.base import Transform
from seqloader.transforms.function import StepsFunction
from seqloader.transport.hosts import Keys

Auto = Literal["auto"]
Transforms = Auto | Iterable[Transform | StepsFunction] | None
Workers = int | str | Sequence[str]
Device = torch.device | str | int | None


@dataclass
class Options:
    batch_size: int
    seed: int
    shuffle: bool
    epochs: int | None
    locality: int | Auto | None
    codebook: Any
    transforms: Transforms
    augment: bool
    image_dtype: torch.dtype
    frame_stack: int
    pad_action: int
    workers: Workers
    cache: CacheArgument
    cache_size: int | str | None
    device: Device
    preload: bool
    on_error: OnError
    rank: int | None
    world_size: int | None
    keys: Keys
    timeout: float

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.seed = whole_number("seed", self.seed, -(1 << 63))
        self.frame_stack = whole_number("frame_stack", self.frame_stack)
        self.pad_action = whole_number("pad_action", self.pad_action, -(1 << 63))
        if self.epochs is not None:
            self.epochs = whole_number("epochs", self.epochs)
        if self.locality not in ("auto", None):
            self.locality = whole_number("locality", self.locality)
        for name in ("shuffle", "augment", "preload"):
            one_of(name, getattr(self, name), True, False)
            setattr(self, name, bool(getattr(self, name)))  # numpy's cannot go into a checkpoint
        one_of("on_error", self.on_error, "skip", "raise")
        floats = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
        one_of("image_dtype", self.image_dtype, torch.uint8, *floats)
        self.timeout = seconds("timeout", self.timeout)
        listed = isinstance(self.transforms, Iterable) and not isinstance(self.transforms, str)
        if not listed and self.transforms not in ("auto", None):
            raise UsageError(
                f'transforms={self.transforms!r} is not valid. Pass a list, or "auto".'
            )

    def ranks(self) -> tuple[int, int]:
        """This rank and the number of ranks."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            found = torch.distributed.get_rank(), torch.distributed.get_world_size()
        else:
            found = _from_environment("RANK", 0), _from_environment("WORLD_SIZE", 1)
        world_size = whole_number(
            "world_size", found[1] if self.world_size is None else self.world_size
        )
        alone = self.world_size == 1
        rank = whole_number(
            "rank", (0 if alone else found[0]) if self.rank is None else self.rank, 0
        )
        if rank >= world_size:
            raise UsageError(f"rank={rank} is not below world_size={world_size}. Pass both.")
        return rank, world_size


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.strip().isdecimal():
        raise UsageError(f"The variable {name} is {text!r}. Set it to a number, or unset it.")
    return int(text)
