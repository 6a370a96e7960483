"""One small chart of the rates in the workloads that have peers."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.report import number
from benchmarks.results import Figures, Results

_SHOWN = "A", "B", "C", "F"
_STYLES: dict[str, dict[str, Any]] = {
    "seqloader": {"facecolor": "#1f6feb"},
    "peer": {"facecolor": "#9aa4af"},
    "limit": {"facecolor": "white", "edgecolor": "#9aa4af"},
}
_SETTINGS: Any = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "seqloader"}


def draw(results: Results, path: Path) -> None:
    panels = {key: bars for key in _SHOWN if (bars := _bars(results.of(key)))}
    if not panels:
        raise SystemExit(f"The chart needs figures of one of {', '.join(_SHOWN)}. Run one of them.")
    heights = [len(bars) for bars in panels.values()]
    with matplotlib.rc_context(_SETTINGS):
        size = 6.4, 0.4 + 0.17 * sum(heights) + 0.3 * len(panels)
        figure = Figure(size, layout="constrained")
        column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (key, bars) in zip(column, panels.items(), strict=True):
            _panel(axes, results.workloads[key][0], bars)
        figure.legend(
            handles=[Patch(label=role, **style) for role, style in _STYLES.items()],
            title="Steps a second (median). Each panel has its own scale.",
            loc="outside lower center",
            ncols=len(_STYLES),
            frameon=False,
        )
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _bars(figures: dict[str, Figures]) -> dict[str, Figures]:
    """Slowest first. Of a peer's settings, only the fastest is shown."""
    ranked = sorted((it for it in figures.items() if it[1].samples), key=lambda it: it[1].median)
    fastest = {name.partition(",")[0]: it for name, it in ranked}
    return dict(sorted(fastest.items(), key=lambda it: it[1].median))


def _panel(axes: Axes, title: str, bars: dict[str, Figures]) -> None:
    for name, it in bars.items():
        bar = axes.barh(name, it.median, height=0.7, linewidth=0.8, **_STYLES[it.role])
        axes.bar_label(bar, [number(it.median)], padding=3)
    axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
    axes.set_xticks([])
    axes.margins(x=0.14)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
