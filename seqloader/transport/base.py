"""The seam between a loader and its workers, wherever they are."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from seqloader.fields import Array
from seqloader.worker.messages import Answer, Order

HERE = "local"


class Lane(NamedTuple):
    """One worker process."""

    host: str
    number: int

    def __str__(self) -> str:
        return f"{self.host}/{self.number}"


class Joined(NamedTuple):
    lane: Lane
    cache: str
    """Equal for lanes that see each other's cache."""


class Left(NamedTuple):
    """The lane will never answer its orders, nor write to their blocks."""

    lane: Lane
    culprit: tuple[int, int] | None = None
    """The order and the episode that it died on."""


class Answered(NamedTuple):
    lane: Lane
    answer: Answer
    block: Array | None = None


Event = Joined | Left | Answered


class Transport(Protocol):
    @property
    def progress(self) -> int:
        """A count that changes while any worker gets on with an order."""

    @property
    def complete(self) -> bool:
        """Whether every expected worker is there."""

    def send(self, orders: Iterable[tuple[Lane, Order]]) -> None: ...

    def poll(self, seconds: float) -> list[Event]:
        """What has happened, after waiting up to `seconds` for something to."""

    def states(self) -> dict[str, str]:
        """A phrase on each worker, for the error that none answers."""

    def close(self) -> None: ...
