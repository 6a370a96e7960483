"""`seqloader keygen` and `seqloader status`."""

from collections.abc import Mapping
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
from seqloader.progress import format_bytes
from seqloader.transport import keys as key_files
from seqloader.transport.hosts import Hosts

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
    answers = Hosts.of(",".join(addresses), keys, timeout).status()
    reports = {host: _report(answer) for host, answer in answers.items()}
    healthy = bool(reports) and all(it["state"] == "serving" for it in reports.values())
    if as_json:
        print_json({"healthy": healthy, "workers": reports})
    else:
        _show(reports)
    if not healthy:
        raise typer.Exit(1)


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
