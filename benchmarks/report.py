"""Results as Markdown."""

from collections.abc import Iterator

from benchmarks.results import Figures, Results, Verdict


def markdown(results: Results) -> str:
    return "\n".join(_lines(results))


def number(value: float) -> str:
    """Three significant digits."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:#.3g}"


def _lines(results: Results) -> Iterator[str]:
    for key, (title, method) in results.workloads.items():
        yield f"### {key}. {title}\n\n{method}\n"
        yield "| Contender | Kind | Median | Spread |\n|---|---|--:|--:|"
        for name, figures in results.of(key).items():
            yield f"| {name} | {figures.role} | {_median_and_spread(figures)} |"
        yield ""
    yield "### Targets\n\n| | seqloader | Measured | Target | |\n|---|---|--:|--:|---|"
    yield from map(_verdict, results.verdicts)
    yield ""
    yield from (f"- {name}: {text}" for name, text in results.setting.items())


def _median_and_spread(figures: Figures) -> str:
    if not (samples := figures.samples):
        return "FAILED | " if figures.failure else f"not run | {figures.not_run}"
    spread = f"{number(min(samples))} to {number(max(samples))}" if samples[1:] else "one run"
    return f"{number(figures.median)} {figures.unit} | {spread}"


def _verdict(it: Verdict) -> str:
    unit = f" {it.unit}" if it.unit else "x"
    value = "" if it.value is None else f"{number(it.value)}{unit}"
    bound = "" if it.bound is None else f"{'≥' if it.at_least else '≤'} {it.bound:,g}{unit}"
    return f"| {it.workload} | {it.text} | {value} | {bound} | {it.outcome} |"
