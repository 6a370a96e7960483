"""Questions to remote hosts that wait for their answers: a catalog, some steps, a status."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from seqloader import wire
from seqloader.errors import SeqLoaderError, UsageError, WorkerError
from seqloader.transport.clock import Clock
from seqloader.transport.connections import Connections
from seqloader.transport.link import Link
from seqloader.worker.messages import Failure

_POLL_SECONDS = 0.02


@dataclass
class _Call:
    number: int
    name: str
    arguments: bytes
    owing: set[Link] = field(default_factory=set)
    answers: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    moved_at: float = 0.0


class Caller:
    def __init__(self, connections: Connections, timeout: float) -> None:
        self._connections, self._timeout = connections, timeout
        self._numbers = itertools.count(1)
        self._favourite = ""

    def ask_any(self, name: str, *arguments: object) -> Any:
        """Ask hosts in turn, the last helpful one first, until one can reach the file."""
        call = self._begin(name, arguments)
        while not call.answers:
            if not call.owing and (links := self._untried(call)):
                self._ask(call, min(links, key=lambda it: it.host != self._favourite))
            if not self._wait(call):
                raise self._silence(call)
            for host, failure in call.failures.items():
                if failure.kind != "unreachable":
                    raise failure.error(host)
        self._favourite, answer = call.answers.popitem()
        return answer

    def ask_all(self, name: str, *arguments: object) -> dict[str, Any]:
        """The answer of each host that is up, so that it does not matter which is quickest."""
        call = self._begin(name, arguments)
        while not (call.answers and self._connections.settled and not self._untried(call)):
            for link in self._untried(call):
                if link not in call.owing:
                    self._ask(call, link)
            if not self._wait(call):
                break
        if not call.answers:
            raise self._silence(call)
        return call.answers

    def _begin(self, name: str, arguments: object) -> _Call:
        try:
            return _Call(next(self._numbers), name, wire.pack(arguments))
        except (TypeError, OverflowError) as error:
            raise UsageError(
                f"The options cannot be sent to a worker: {error}. "
                "Use numbers, text, sequences, dicts and numeric arrays."
            ) from error

    def _untried(self, call: _Call) -> list[Link]:
        done = call.answers.keys() | call.failures.keys()
        return [it for it in self._connections.links.values() if it.open and it.host not in done]

    def _ask(self, call: _Call, link: Link) -> None:
        call.owing.add(link)
        link.say("call", call.number, call.name, call.arguments)
        self._connections.flush(link)

    def _wait(self, call: _Call) -> bool:
        """Poll once. False if no host has made progress for the time-out; an error if all fail."""
        progress = self._connections.progress
        self._connections.poll(_POLL_SECONDS)
        for link in list(call.owing):
            result = link.results.pop(call.number, None)
            if result and result.failure:
                call.failures[link.host] = result.failure
            elif result:
                call.answers[link.host] = wire.unpack(result.payload or b"")
            if result or link.ended:
                call.owing.remove(link)
        hopeless = self._connections.complete and not (call.answers or self._untried(call))
        if call.failures and hopeless:
            host = min(call.failures)
            raise call.failures[host].error(host)
        now = call.clock.now()
        if progress != self._connections.progress:
            call.moved_at = now
        return now - call.moved_at <= self._timeout

    def _silence(self, call: _Call) -> SeqLoaderError:
        states = self._connections.states()
        states |= {host: failure.message for host, failure in call.failures.items()}
        listed = "".join(f"\n  {host}: {state}" for host, state in states.items())
        return WorkerError(
            f"No worker has answered for {self._timeout:g} s:{listed}\n"
            "Start seqloader-worker there and check the network, or raise `timeout`."
        )
