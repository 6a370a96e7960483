"""Questions to remote hosts that wait for their answers: a catalog, some steps, a status."""

import itertools
from collections.abc import Iterator
from typing import Any

from seqloader import wire
from seqloader.errors import SeqLoaderError, WorkerError
from seqloader.transport.clock import Clock
from seqloader.transport.connections import Connections
from seqloader.transport.link import Link, Result
from seqloader.worker.messages import Failure

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2.0


class Caller:
    def __init__(self, connections: Connections, timeout: float) -> None:
        self._connections, self._timeout = connections, timeout
        self._numbers = itertools.count(1)
        self._favourite = ""

    def ask_any(self, name: str, *arguments: object) -> Any:
        """Ask hosts in turn, the last helpful one first, until one can reach the file."""
        number, failures = next(self._numbers), dict[str, Failure]()
        asked: Link | None = None
        for _ in self._turns(failures):
            if asked and (result := asked.results.pop(number, None)):
                if not result.failure:
                    self._favourite = asked.host
                    return _value(result)
                if result.failure.kind != "unreachable":
                    raise result.failure.error(asked.host)
                failures[asked.host] = result.failure
            if asked is None or not asked.open or asked.host in failures:
                links = sorted(self._untried(failures), key=lambda it: it.host != self._favourite)
                asked = self._ask(links[0], number, name, arguments) if links else None
        raise AssertionError("_turns ends only by raising")

    def ask_all(self, name: str, *arguments: object) -> dict[str, Any]:
        """Each host's answer. Once one has answered, the rest get as long again."""
        number, failures = next(self._numbers), dict[str, Failure]()
        asked: set[Link] = set()
        answers: dict[str, Any] = {}
        deadline = float("inf")
        for now in self._turns(failures):
            for link in asked:
                if result := link.results.pop(number, None):
                    if result.failure:
                        failures[link.host] = result.failure
                    else:
                        answers[link.host] = _value(result)
                        deadline = min(deadline, 2 * now + _GRACE_SECONDS)
            owing = [it for it in self._untried(failures) if it.host not in answers]
            if now > deadline or (answers and not owing and self._connections.settled):
                break
            asked |= {
                self._ask(link, number, name, arguments) for link in owing if link not in asked
            }
        return answers

    def _untried(self, failures: dict[str, Failure]) -> list[Link]:
        return [
            it for it in self._connections.links.values() if it.open and it.host not in failures
        ]

    def _ask(self, link: Link, number: int, name: str, arguments: object) -> Link:
        link.say("call", number, name, arguments)
        self._connections.flush(link)
        return link

    def _turns(self, failures: dict[str, Failure]) -> Iterator[float]:
        """Poll until every host has failed, or none has made progress for the time-out."""
        clock, progress, since = Clock(), 0, 0.0
        yield 0.0
        while not (failures and self._connections.complete and not self._untried(failures)):
            self._connections.poll(_POLL_SECONDS)
            yield (now := clock.now())
            if progress != (
                progress := sum(it.progress for it in self._connections.links.values())
            ):
                since = now
            elif now - since > self._timeout:
                raise self._silence(failures)
        host, failure = next(iter(failures.items()))
        raise failure.error(host)

    def _silence(self, failures: dict[str, Failure]) -> SeqLoaderError:
        states = self._connections.states() | {host: it.message for host, it in failures.items()}
        listed = "".join(f"\n  {host}: {state}" for host, state in states.items())
        return WorkerError(
            f"No worker has answered for {self._timeout:g} s:{listed}\n"
            "Start seqloader-worker there and check the network, or raise `timeout`."
        )


def _value(result: Result) -> Any:
    return wire.unpack(result.payload or b"")
