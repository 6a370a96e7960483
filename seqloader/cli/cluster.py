"""`seqloader keygen` and `seqloader status`."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from seqloader.cli.arguments import Json, Keys
from seqloader.cli.terminal import (
    BAD,
    DOUBTFUL,
    GOOD,
    duration,
    facts,
    print_json,
    show,
    table,
    text,
)
from seqloader.errors import WorkerError
from seqloader.progress import format_bytes
from seqloader.transport import keys as key_files
from seqloader.transport.calls import Caller
from seqloader.transport.connections import Connections
from seqloader.transport.hosts import Hosts

_POLL_SECONDS = 0.02
_STYLES = {"serving": GOOD, "draining": DOUBTFUL, "down": BAD}


def keygen(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the keys go.")],
    add_client: Annotated[
        str | None, typer.Option(metavar="NAME", help="Let one more trainer use the keys in DIR.")
    ] = None,
) -> None:
    """Write the keys that let trainers and workers trust each other."""
    if add_client is not None:
        own = key_files.add_client(folder, add_client)
        needs = {"each worker": folder / "clients" / f"{add_client}.public", add_client: own}
        show(text(f"Added the client {add_client}. Copy these:", GOOD), facts(needs))
        return
    key_files.generate(folder)
    uses = {
        "on each worker": f"seqloader-worker --keys {folder} --bind 0.0.0.0:7420 --root DATA",
        "in the trainer": f"BatchSeqLoader(..., workers=[...], keys={str(folder)!r})",
    }
    show(text(f"Wrote keys to {folder}. Keep its .secret files private.", GOOD), facts(uses))


def status(
    addresses: Annotated[list[str], typer.Argument(metavar="ADDRESS...", help="HOST:PORT")],
    keys: Keys = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", min=0.1, max=3600, help="Seconds to wait for an answer.")
    ] = 3.0,
    as_json: Json = False,
) -> None:
    """Ask workers how they are. It exits with 0 only if all are serving."""
    answers = _ask(Hosts.of(",".join(addresses), keys, timeout))
    reports = {host: _report(answer) for host, answer in answers.items()}
    healthy = bool(reports) and all(it["state"] == "serving" for it in reports.values())
    if as_json:
        print_json({"healthy": healthy, "workers": reports})
    else:
        _show(reports)
    if not healthy:
        raise typer.Exit(1)


def _ask(hosts: Hosts) -> dict[str, Mapping[str, Any] | str]:
    """Unlike a loader, a health check does not wait for a host that is not there yet."""
    deadline, answers = time.monotonic() + hosts.timeout, {}
    with closing(Connections(hosts.addresses, hosts.keys, 3 * hosts.timeout)) as connections:
        with suppress(WorkerError):  # `states` says the same, host by host
            while time.monotonic() < deadline:
                resolved = not any(it.endswith(" yet") for it in connections.states().values())
                connections.poll(_POLL_SECONDS)
                if resolved and connections.settled:
                    break
            if "connected" in connections.states().values():
                answers = Caller(connections, hosts.timeout).ask_all("status")
        return {**connections.states(), **answers}


def _report(answer: Mapping[str, Any] | str) -> dict[str, Any]:
    if isinstance(answer, str):
        waiting = answer in ("connecting", "connected")
        return {"state": "down", "problem": "does not answer" if waiting else answer}
    return {"state": "draining" if answer["draining"] else "serving", **answer}


def _show(reports: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [
        (
            host,
            text(it["state"], _STYLES[it["state"]]),
            it["version"],
            duration(it["uptime_seconds"]),
            f"{it['busy_processes']:.0f}/{it['processes']:.0f}",
            f"{it['clients']:.0f}",
            f"{it['steps']:,.0f}",
            format_bytes(it["sent_bytes"]),
        )
        for host, it in reports.items()
        if "problem" not in it
    ]
    headings = "worker", "state", "version", ">up", ">busy", ">clients", ">steps", ">sent"
    problems = [(host, it["problem"]) for host, it in reports.items() if "problem" in it]
    show(
        table(headings, rows) if rows else None,
        *(text(f"{host} is down: {problem}", BAD) for host, problem in problems),
    )
