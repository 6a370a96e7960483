"""The driver's side of a Ray fleet: choosing nodes, placing keepers, and taking them away."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, overload

from seqloader import limits
from seqloader.cache.folder import CacheArgument
from seqloader.errors import UsageError, WorkerError, optional_module, seconds, whole_number
from seqloader.ray.keeper import STOP_SECONDS, Keeper, free_port
from seqloader.ray.tethers import tethered_folder
from seqloader.transport.addresses import Address
from seqloader.transport.hosts import TIMEOUT, Keys
from seqloader.transport.keys import client_keys, generate, worker_secret

_ACTOR_RESTARTS = 1000
_SLIVER = 0.001  # of a resource that only says where to run

# Ray ends an actor when its last handle is dropped, but a fleet serves until it is closed.
_open: set["Fleet"] = set()


class Fleet(Sequence[str]):
    """Running workers. Pass it as `workers=`; it brings its own keys."""

    def __init__(self, addresses: Sequence[Address], keys: Path, undo: ExitStack) -> None:
        self.keys = keys
        self._addresses, self._undo = tuple(map(str, addresses)), undo
        _open.add(self)

    def close(self) -> None:
        """Drain the workers, give their CPUs back to Ray, and remove the keys that were made."""
        _open.discard(self)
        self._undo.close()

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[str]: ...
    def __getitem__(self, index: int | slice) -> str | Sequence[str]:
        return self._addresses[index]

    def __len__(self) -> int:
        return len(self._addresses)

    def __repr__(self) -> str:
        return f"<Fleet: {', '.join(self)}{'' if self in _open else '; closed'}>"


class _Post(NamedTuple):
    """Where one worker runs."""

    host: str
    processes: int
    resources: Mapping[str, float]


def start_workers(
    root: str | os.PathLike[str],
    *,
    processes: int | None = None,
    resource: str | None = None,
    port: int | None = None,
    keys: Keys = None,
    cache: CacheArgument = "auto",
    cache_size: int | str | None = None,
    memory: int | str | None = None,
    timeout: float = TIMEOUT,
) -> Fleet:
    """Start a worker on each node of the Ray cluster, and return once all of them listen.

        with start_workers("/data") as workers:
            loader = BatchSeqLoader(16, "MineRLTreechopVectorObf-v0", 100, model, workers=workers)

    `root` and `cache` are paths on the nodes. Each worker reserves `processes` CPUs, by default
    all of its node's. docs/cluster.md explains each keyword.
    """
    ray = _ray()
    if not ray.is_initialized():
        raise UsageError('Ray is not connected. Call ray.init(address="auto") first.')
    seconds("timeout", timeout)
    posts = _choose_posts(processes, resource)
    addresses = _choose_addresses(posts, port, timeout)
    options = {"root": root, "cache": cache or "off", "cache-size": cache_size, "memory": memory}
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    with ExitStack() as undo:
        folder = Path(keys).expanduser() if keys else undo.enter_context(tethered_folder())
        if not keys:
            generate(folder)
        files, keepers = dict(_worker_files(folder)), list[Any]()
        undo.callback(_kill, keepers)
        for post, address in zip(posts, addresses, strict=True):
            keepers.append(_place(post, [*flags, f"--bind={address}"], files))
        asked = [keeper.trouble.remote(timeout) for keeper in keepers]
        for address, trouble in zip(addresses, _gather(asked, posts, timeout), strict=True):
            if trouble:
                raise WorkerError(f"The worker at {address} did not start. {trouble}")
        undo.callback(_drain, keepers)
        return Fleet(addresses, folder, undo.pop_all())


def _ray() -> Any:
    return optional_module("ray", "ray", "start_workers")


def _choose_posts(processes: int | None, resource: str | None) -> list[_Post]:
    least = 1 if processes is None else whole_number("processes", processes)
    posts = []
    for node in _ray().nodes():
        host, has = node["NodeManagerAddress"], node.get("Resources", {})
        if node["Alive"] and has.get("CPU", 0) >= least and (resource is None or resource in has):
            # A node that returns has a new id, but its `node:IP` resource is the same.
            wants = dict.fromkeys(filter(None, [f"node:{host}", resource]), _SLIVER)
            posts.append(
                _Post(host, processes or min(int(has["CPU"]), limits.HOST_PROCESSES), wants)
            )
    if not posts:
        wanted = f"{least} CPU(s)" + (f" and the resource {resource!r}" if resource else "")
        raise UsageError(f"No Ray node has {wanted}. See `ray status`; add one, or ask for less.")
    return posts


def _choose_addresses(posts: Sequence[_Post], port: int | None, timeout: float) -> list[Address]:
    if port is not None:
        return [Address(post.host, whole_number("port", port)) for post in posts]
    task = _ray().remote(num_cpus=0)(free_port)
    asked = [task.options(resources=post.resources).remote(post.host) for post in posts]
    ports = _gather(asked, posts, timeout)
    return [Address(post.host, found) for post, found in zip(posts, ports, strict=True)]


def _worker_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """A client's secret never leaves this host."""
    client_keys(folder), worker_secret(folder)  # each refuses a bad folder by name
    for path in (folder / "worker.secret", *(folder / "clients").glob("[!.]*.public")):
        yield str(path.relative_to(folder)), path.read_bytes()


def _place(post: _Post, flags: Sequence[str], keys: Mapping[str, bytes]) -> Any:
    actor = _ray().remote(
        num_cpus=post.processes,
        resources=post.resources,
        scheduling_strategy="DEFAULT",  # and not the caller's placement group
        max_restarts=_ACTOR_RESTARTS,
    )(Keeper)
    return actor.remote([*flags, f"--processes={post.processes}"], keys)


def _gather(asked: Sequence[Any], posts: Sequence[_Post], timeout: float) -> list[Any]:
    ray = _ray()
    _, late = ray.wait(list(asked), num_returns=len(asked), timeout=timeout)
    answers = []
    for answer, post in zip(asked, posts, strict=True):
        if answer in late:
            raise WorkerError(
                f"No worker has started on {post.host} after {timeout:g} s. It needs "
                f"{post.processes} free CPU(s) there: see `ray status`. "
                "Pass fewer `processes`, or raise `timeout`."
            )
        try:
            answers.append(ray.get(answer))
        except ray.exceptions.RayError as error:
            raise WorkerError(
                f"Ray could not start a worker on {post.host}. "
                f"Check that this version of seqloader is installed there.\n{error}"
            ) from error
    return answers


def _drain(keepers: Sequence[Any]) -> None:
    ray = _ray()
    if ray.is_initialized():  # else the actors are gone, and a call would start a new cluster
        with suppress(ray.exceptions.RayError):
            stops = [keeper.stop.remote() for keeper in keepers]
            ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)


def _kill(keepers: Sequence[Any]) -> None:
    ray = _ray()
    if ray.is_initialized():
        for keeper in keepers:
            with suppress(ray.exceptions.RayError):
                ray.kill(keeper)
