"""The words in which workloads are declared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

RATE = "steps/s"


@dataclass(frozen=True)
class Contender:
    name: str
    """For a peer with several settings, `PEER, SETTING`."""
    role: Literal["seqloader", "peer", "limit"]
    run: str
    """`module:function` within this package. Only the contender's own process imports it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    unit: str = RATE
    """More is better for a rate, and less for everything else."""
    start: Literal["fork", "interpreter", "minerl"] = "fork"
    """Start-up and memory are measured in a new interpreter."""
    once: bool = False
    """For figures that are slow to get and need no repeats, such as memory."""


@dataclass(frozen=True)
class Target:
    """`ours` over the best of `against` must reach `bound`, or for costs stay within it.

    With nothing to go against, the figure itself must. `A/name` is of another workload.
    """

    text: str
    ours: str
    against: Sequence[str]
    bound: float | None
    """None reports the ratio without judging it."""


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    method: str
    data: Sequence[str]
    """The functions that make its datasets."""
    contenders: Sequence[Contender]
    targets: Sequence[Target]
