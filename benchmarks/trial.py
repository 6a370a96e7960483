"""One contender in a process of its own. This module also runs in minerl's environment."""

import json
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, NotRunError, Scale
from benchmarks.plan import Contender

ROOT = Path(__file__).resolve().parents[1]

_LAUNCHED = "BENCHMARK_LAUNCHED"
_TRIAL_SECONDS = 1800
_LOG_SHOWN = 3000


class TrialError(Exception):
    """A contender crashed, hung or delivered wrong data."""


def measure(contender: Contender, bench: Bench) -> float:
    python = bench.minerl_python if contender.start == "minerl" else Path(sys.executable)
    if python is None or not python.exists():
        raise NotRunError("minerl's environment is absent; see --minerl-python")
    with tempfile.TemporaryDirectory(prefix="trial-", dir=bench.work) as name:
        folder = Path(name)
        task = contender.run, dict(contender.options), asdict(bench)
        (folder / "task").write_text(json.dumps(task, default=str))
        (folder / "log").touch()
        if contender.start == "fork":
            _fork(folder)
        else:
            _spawn(python, folder)
        if not (folder / "outcome").exists():
            raise TrialError((folder / "log").read_text()[-_LOG_SHOWN:] or "it died or hung")
        outcome = json.loads((folder / "outcome").read_text())
    if isinstance(outcome, str):
        raise NotRunError(outcome)
    return float(outcome)


def age() -> float:
    """Seconds since the harness launched this interpreter."""
    return time.monotonic() - float(os.environ[_LAUNCHED])


def _fork(folder: Path) -> None:
    """Fork a process that has imported torch and done nothing else, which saves seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    process = context.Process(target=_run, args=(folder,))
    process.start()
    try:
        process.join(_TRIAL_SECONDS)
    finally:
        _end_group(process.pid)
        process.join()


def _spawn(python: Path, folder: Path) -> None:
    command = [str(python), "-m", "benchmarks.trial", str(folder)]
    environment = os.environ | {_LAUNCHED: str(time.monotonic())}
    with subprocess.Popen(command, cwd=ROOT, env=environment) as process:
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_TRIAL_SECONDS)
        finally:
            _end_group(process.pid)


def _end_group(leader: Any) -> None:
    """Some peers never stop their workers."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _run(folder: Path) -> None:
    os.setsid()
    with (folder / "log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    tempfile.tempdir = str(folder)  # cold caches go here, and are removed with it
    multiprocessing.set_start_method("fork", force=True)
    run, options, plain = json.loads((folder / "task").read_text())
    bench = Bench(
        Scale(**plain.pop("scale")), **{name: it and Path(it) for name, it in plain.items()}
    )
    os.environ["SEQLOADER_CACHE_DIR"] = str(bench.cache)
    try:
        outcome = pkgutil.resolve_name(f"benchmarks.{run}")(bench, **options)
    except NotRunError as error:
        outcome = str(error)
    except Exception:  # noqa: BLE001 (the harness reports the log)
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    (folder / "outcome").write_text(json.dumps(outcome))
    os._exit(0)  # an orderly exit would wait for the peers' workers


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
