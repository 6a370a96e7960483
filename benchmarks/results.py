"""Running workloads in interleaved repeats, and judging the figures."""

import json
import pkgutil
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks import machine, trial
from benchmarks.bench import Bench, NotRunError
from benchmarks.plan import RATE, Contender, Target, Workload

_FAR_AHEAD = 1.5


@dataclass
class Figures:
    role: str
    unit: str
    samples: list[float] = field(default_factory=list)
    not_run: str = ""
    failure: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Verdict:
    workload: str
    text: str
    value: float | None
    unit: str
    """Empty for a ratio."""
    at_least: bool
    bound: float | None
    outcome: str


@dataclass(frozen=True)
class Results:
    setting: dict[str, str]
    workloads: dict[str, tuple[str, str]]
    """The title and the method of each."""
    figures: dict[str, Figures]
    """Under `WORKLOAD/contender`."""
    verdicts: list[Verdict]

    def of(self, workload: str) -> dict[str, Figures]:
        prefix = f"{workload}/"
        return {
            name.removeprefix(prefix): it
            for name, it in self.figures.items()
            if name.startswith(prefix)
        }

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        plain = json.loads(path.read_text())
        return cls(
            plain["setting"],
            {key: (title, method) for key, (title, method) in plain["workloads"].items()},
            {name: Figures(**it) for name, it in plain["figures"].items()},
            [Verdict(**it) for it in plain["verdicts"]],
        )


def run(workloads: Sequence[Workload], bench: Bench, repeats: int) -> Results:
    """Within a workload all take turns, in an order that reverses, so drift favours nobody."""
    bench.work.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(name for it in workloads for name in it.data):
        pkgutil.resolve_name(f"benchmarks.data.{name}")(bench)
    setting = machine.describe(bench, repeats)
    figures = {
        f"{w.key}/{it.name}": Figures(it.role, it.unit) for w in workloads for it in w.contenders
    }
    for workload in workloads:
        for repeat in range(repeats):
            for contender in workload.contenders[:: -1 if repeat % 2 else 1]:
                name = f"{workload.key}/{contender.name}"
                if not repeat or _worth_repeating(contender, name, figures):
                    print(f"{name}: {_sample(contender, bench, figures[name])}", file=sys.stderr)
    verdicts = [judge(it.key, target, figures) for it in workloads for target in it.targets]
    return Results(setting, {it.key: (it.title, it.method) for it in workloads}, figures, verdicts)


def judge(workload: str, target: Target, figures: Mapping[str, Figures]) -> Verdict:
    """By medians. A miss that the best repeat would not be is called so, and stays a miss."""
    ours = figures[f"{workload}/{target.ours}"]
    names = [name if "/" in name else f"{workload}/{name}" for name in target.against]
    others = [figures.get(name, Figures("", "")) for name in names]
    at_least, unit = ours.unit == RATE, "" if others else ours.unit

    def verdict(value: float | None, outcome: str) -> Verdict:
        return Verdict(workload, target.text, value, unit, at_least, target.bound, outcome)

    def reaches(value: float, bound: float) -> bool:
        return value >= bound if at_least else value <= bound

    if not all(it.samples for it in (ours, *others)):
        return verdict(None, "failed" if any(it.failure for it in (ours, *others)) else "not run")
    best, worst = (max, min) if at_least else (min, max)
    rival = best(others, key=lambda it: it.median, default=Figures("", "", [1.0]))
    value = ours.median / rival.median
    if target.bound is None:
        return verdict(value, "reported")
    if reaches(value, target.bound):
        return verdict(value, "met")
    close = reaches(best(ours.samples) / worst(rival.samples), target.bound)
    return verdict(value, "missed, within the spread" if close else "missed")


def _worth_repeating(contender: Contender, name: str, figures: Mapping[str, Figures]) -> bool:
    """A peer's setting is given up once another of its settings is far ahead."""
    if contender.once or not figures[name].samples:
        return False
    if contender.role != "peer" or contender.unit != RATE:
        return True
    peer = name.partition(",")[0]
    rates = [it.median for key, it in figures.items() if key.split(",")[0] == peer and it.samples]
    return max(figures[name].samples) * _FAR_AHEAD > max(rates)


def _sample(contender: Contender, bench: Bench, figures: Figures) -> str:
    try:
        figures.samples.append(trial.measure(contender, bench))
    except NotRunError as error:
        figures.not_run = str(error)
        return f"not run: {error}"
    except trial.TrialError as error:
        figures.samples, figures.failure = [], str(error)  # one wrong repeat voids the others
        return f"FAILED\n{error}"
    return f"{figures.samples[-1]:,.3f} {figures.unit}"
