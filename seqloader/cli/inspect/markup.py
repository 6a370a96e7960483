"""HTML and SVG that is safe by construction: a string is escaped unless it is `Markup`."""

import html
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from seqloader.cli.terminal import number, printable
from seqloader.fields import Array

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2430; --faint: #667085;
  --line: #e4e7ec; --accent: #2f6fed; --warm: #e08a00 }
@media (prefers-color-scheme: dark) { :root { --page: #11151c; --card: #1a202b; --ink: #e6e9ef;
  --faint: #98a2b3; --line: #2c3544; --accent: #6c9bff; --warm: #f5b03e } }
body { margin: 0 auto; padding: 32px 20px; max-width: 1040px; background: var(--page);
  color: var(--ink); font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 28px } h2 { margin: 0 0 4px; font-size: 17px }
h3 { margin: 0 0 6px; font-size: 13px; font-weight: 600 }
p, footer, figcaption, th, dt { color: var(--faint); font-weight: 400 } p { margin: 0 0 14px }
section { margin: 16px 0; padding: 18px 20px; background: var(--card); border-radius: 10px;
  border: 1px solid var(--line) }
dl { display: flex; flex-wrap: wrap; gap: 12px 44px; margin: 0 }
dt, footer { font-size: 13px } dd { margin: 0; font-weight: 600 }
table { width: 100%; border-collapse: collapse; font-size: 14px }
th, td { padding: 5px 16px 5px 0; text-align: left; border-bottom: 1px solid var(--line) }
tr:last-child td { border: 0 } .number { text-align: right; white-space: nowrap }
.grid { display: grid; gap: 18px 28px; margin: 12px 0;
  grid-template-columns: repeat(auto-fit, minmax(min(var(--least), 100%), 1fr)) }
.small { --least: 200px; grid-template-columns: repeat(auto-fill, minmax(var(--least), 1fr)) }
.large { --least: 380px }
svg { display: block; width: 100%; overflow: visible } rect { fill: var(--accent) }
.track { fill: var(--line) } .mark { fill: var(--warm) } line { stroke: var(--line) }
text { fill: var(--faint); font-size: 12px } td svg { min-width: 160px }
.strip { display: grid; grid-template-columns: repeat(8, 1fr); gap: 6px; margin-bottom: 14px }
figure { margin: 0 } figcaption { font-size: 12px }
img { display: block; width: 100%; border-radius: 4px; image-rendering: pixelated }
"""
_BINS = 32


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An attribute's `_` is a `-`, and one at its end is dropped."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(it)}"' for key, it in attributes.items()
    )
    inside = "".join(_escaped(it) for it in children if it is not None)
    return Markup(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{inside}</{name}>"))


def document(title: str, *body: Markup | None) -> str:
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(_STYLE)),
    )
    return "<!doctype html>\n" + tag("html", tag("head", *head), tag("body", *body), lang="en")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """A heading that starts with `>` is over a column of numbers."""
    styles = ["number" if it.startswith(">") else "text" for it in headings]

    def line(cell: str, values: Sequence[object]) -> Markup:
        pairs = zip(values, styles, strict=True)
        return tag("tr", *(tag(cell, value, class_=style) for value, style in pairs))

    head = line("th", [it.lstrip(">") for it in headings])
    return tag("table", head, *(line("td", row) for row in rows))


def histogram(values: Array, height: int) -> Markup:
    values = values[np.isfinite(values)].astype(float)
    if not len(values):
        return tag("p", "No value is finite.")
    low, high = values.min(), values.max()
    if np.isclose(low, high, atol=0):
        return tag("p", f"Always {number(low)}.")
    if (values == values.round()).all():  # else some bins would hold more whole numbers than others
        width = np.ceil((high - low + 1) / _BINS)
        edges = low + width * np.arange((high - low) // width + 2)
        names = [number(it) + f" to {number(it + width - 1)}" * int(width > 1) for it in edges[:-1]]
    else:
        edges = np.linspace(low, high, _BINS + 1)
        names = [f"{number(it)} to {number(to)}" for it, to in pairwise(edges)]
    counts = np.histogram(values, edges)[0]
    top, floor = 16, height - 18
    marks = [tag("line", x1=0, x2="100%", y1=y, y2=y) for y in (top, floor)]
    for at in np.flatnonzero(counts):
        size = max(1.0, counts[at] / counts.max() * (floor - top))
        across = {"x": f"{(at + 0.06) / len(counts):.2%}", "width": f"{0.88 / len(counts):.2%}"}
        hint = tag("title", f"{names[at]}: {counts[at]:,}")
        marks.append(tag("rect", hint, y=f"{floor - size:.1f}", height=f"{size:.1f}", **across))
    marks += [
        tag("text", f"{counts.max() / len(values):.0%}", x=0, y=top - 4),
        tag("text", number(low), x=0, y=height - 3),
        tag("text", number(high), x="100%", y=height - 3, text_anchor="end"),
    ]
    return tag("svg", *marks, height=height, role="img")


def gauge(start: float, size: float, style: str = "fill") -> Markup:
    """A part of a track, in fractions of it."""
    track = tag("rect", width="100%", height=10, rx=2, class_="track")
    part = {"x": f"{start:.2%}", "width": f"{max(size, 0.003):.2%}"}
    return tag("svg", track, tag("rect", height=10, rx=2, class_=style, **part), height=10)


def _escaped(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape(printable(value))
