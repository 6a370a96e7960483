"""The report of `seqloader inspect --html`: one file, with no scripts and nothing to fetch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np

from seqloader.catalog.episodes import Episodes
from seqloader.cli.inspect.habits import Habits
from seqloader.cli.inspect.markup import Markup, document, gauge, histogram, table, tag
from seqloader.cli.inspect.overview import Overview
from seqloader.cli.terminal import count, number
from seqloader.episode import Episode
from seqloader.errors import DataError
from seqloader.fields import Array, screen_name
from seqloader.pool import Pool
from seqloader.version import __version__

_ROWS_SHOWN = 50
_VALUES_SHOWN = 20
_DIMENSIONS_SHOWN = 12
_EPISODES_SHOWN, _FRAMES_SHOWN, _FRAME_SIDE = 4, 8, 160


def report(overview: Overview, shortest_idle: int) -> str:
    episodes = overview.episodes
    habits = Habits.of(episodes, shortest_idle)
    facts = [
        tag("div", tag("dt", name), tag("dd", it)) for name, it in overview.facts().items() if it
    ]
    tasks, skipped = overview.task_rows(_ROWS_SHOWN), episodes.skipped[:_ROWS_SHOWN]
    damage = table(("episode", "cause and remedy"), [(it.id, it.reason) for it in skipped])
    return document(
        overview.root.name,
        tag("h1", overview.root.name),
        tag("p", overview.root),
        tag("section", tag("dl", *facts)),
        _section("Skipped", "", damage) if skipped else None,
        _frames(episodes),
        _section("Episodes", "", tag("div", *_spreads(overview), class_="grid large")),
        _actions(episodes, habits),
        _idle(habits, shortest_idle),
        _section(
            "Fields", "", table(("field", "shape", "type", "in a batch"), overview.field_rows())
        ),
        _section("Tasks", "", table(("task", ">episodes", ">steps"), tasks)) if tasks else None,
        tag("footer", f"Written by seqloader {__version__}."),
    )


def _section(title: str, note: str, *parts: Markup | None) -> Markup:
    return tag("section", tag("h2", title), tag("p", note) if note else None, *parts)


def _spreads(overview: Overview) -> Iterator[Markup]:
    for name, values in overview.measures().items():
        spread = overview.spread(values)
        title = f"{name}: median {number(spread['median'])}, mean {number(spread['mean'])}"
        yield tag("div", tag("h3", title.capitalize()), histogram(values, 160))


def _actions(episodes: Episodes, habits: Habits) -> Markup | None:
    fields = episodes.fields
    discrete = [_frequencies(name, it, fields[name].words) for name, it in habits.counts.items()]
    continuous = [_distribution(name, np.concatenate(it)) for name, it in habits.samples.items()]
    if not (discrete or continuous):
        return None
    grid = tag("div", *discrete, class_="grid large") if discrete else None
    return _section("Actions", "As stored, before any transform or codebook.", grid, *continuous)


def _frequencies(name: str, counts: Counter[int], words: tuple[str, ...]) -> Markup:
    shown = dict(counts.most_common(_VALUES_SHOWN))
    rows = [
        (
            words[value] if words else value,
            gauge(0, it / counts.total()),
            f"{it / counts.total():.1%}",
        )
        for value, it in sorted(shown.items())
    ]
    more = f" (the commonest of {len(counts):,})" * (len(counts) > len(shown))
    return tag("div", table((name + more, "", ">steps"), rows))


def _distribution(name: str, rows: Array) -> Markup | None:
    if not rows.size:
        return None
    repeats = np.unique(rows, axis=0, return_counts=True)[1]
    note = (
        f"{name}: {count(len(repeats), 'distinct value')} in {count(len(rows), 'sampled step')}; "
        f"the commonest has {repeats.max() / len(rows):.1%} of them."
    )
    if rows.shape[1] > _DIMENSIONS_SHOWN:
        note += f" These are the first {_DIMENSIONS_SHOWN} of its {rows.shape[1]:,} numbers."
    charts = [
        tag("div", tag("h3", f"{name}[{at}]"), histogram(column, 90))
        for at, column in enumerate(rows.T[:_DIMENSIONS_SHOWN])
    ]
    return tag("div", tag("p", note), tag("div", *charts, class_="grid small"))


def _idle(habits: Habits, shortest: int) -> Markup:
    what = f"{shortest:,} steps or more with one action and no reward"
    if not habits.longest:
        return _section("Idle stretches", f"There is no stretch of {what}.")
    rows = [
        (
            it.episode,
            f"{it.start:,}",
            f"{it.length:,}",
            gauge(it.start / it.episode_length, it.length / it.episode_length, "mark"),
        )
        for it in habits.longest
    ]
    note = f"{habits.idle_steps / habits.steps:.1%} of all steps lie in stretches of {what}."
    headings = "episode", ">from step", ">steps", "where in the episode"
    return _section("Idle stretches", f"{note} The longest:", table(headings, rows))


def _frames(episodes: Episodes) -> Markup | None:
    if (screen := screen_name(episodes.fields)) is None:
        return None
    chosen = [it for it in episodes if screen in it.fields]
    if chosen[0].entry.access == "sequential":  # each further file would be unpacked whole
        chosen = [it for it in chosen if it.recording is chosen[0].recording]
    strips = []
    with closing(Pool([screen], {})) as pool:
        for at in _spaced(len(chosen), _EPISODES_SHOWN):
            with suppress(DataError):
                strips.append(_strip(pool, chosen[at], screen))
    note = f"{screen}, from the first step to the last."
    return _section("Sample frames", note, *strips) if strips else None


def _strip(pool: Pool, episode: Episode, screen: str) -> Markup:
    from seqloader.cli.pictures import data_uri, thumbnail

    figures = []
    for step in _spaced(episode.length, _FRAMES_SHOWN):
        picture = thumbnail(pool.read(episode, step, step + 1)[0][screen][0], _FRAME_SIDE)
        image = tag("img", src=data_uri(picture), alt=f"step {step}")
        figures.append(tag("figure", image, tag("figcaption", f"{step:,}")))
    return tag("div", tag("h3", episode.id), tag("div", *figures, class_="strip"))


def _spaced(total: int, most: int) -> list[int]:
    return sorted({round(it) for it in np.linspace(0, total - 1, most).tolist()})
