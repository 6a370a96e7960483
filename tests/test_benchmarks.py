"""The harness at a tiny size: it runs, it judges, and it notices wrong batches."""

from dataclasses import replace
from multiprocessing import forkserver, resource_tracker
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import ours
from benchmarks.bench import Bench, Scale, WrongError
from benchmarks.chart import draw
from benchmarks.checking import Touches, check_batch
from benchmarks.data.minerl import main_set
from benchmarks.plan import RATE, Contender, Target, Workload
from benchmarks.report import markdown
from benchmarks.results import Figures, Results, judge, run
from benchmarks.suite import COLD, WARM, WORKLOADS

TINY = Scale("tiny", 0.03, 2, 170, 0, 0, 0, 0, 0, 0)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    yield Bench(TINY, tmp_path_factory.mktemp("work"))
    forkserver._forkserver._stop()  # other tests count this process's children
    resource_tracker._resource_tracker._stop()


@pytest.fixture
def job(bench):
    data = main_set(bench)
    with ours.main_job(data, workers=0, cache=None) as loader:
        return loader.get_batch(), data.table


def test_a_run_is_checked_reported_stored_and_drawn(bench, tmp_path):
    light = [it for it in WARM.contenders if it.name == "DataLoader, in process"]
    results = run([COLD, replace(WARM, contenders=light, targets=[])], bench, repeats=1)

    assert [it.failure for it in results.figures.values()] == [""] * 5
    assert [name for name, it in results.figures.items() if it.samples] == [
        "A/seqloader",
        "A/bare decoding",
        "B/DataLoader, in process",
    ]
    assert "| minerl batch_iter | peer | not run |" in markdown(results)
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results
    draw(results, tmp_path / "chart.svg")
    assert "bare decoding" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_a_contender_that_raises_fails_its_target(bench):
    broken = Contender("ours", "seqloader", "workloads.cold:absent")
    results = run([Workload("X", "", "", [], [broken], [Target("", "ours", [], 1)])], bench, 2)
    assert "absent" in results.figures["X/ours"].failure
    assert results.verdicts[0].outcome == "failed"


@pytest.mark.parametrize("field", ["screen", "vector", "action", "prev_action", "running"])
def test_one_wrong_number_in_a_batch_is_noticed(job, field):
    batch, table = job
    check_batch(batch, table, flips=True)
    getattr(batch, field)[50].view(-1)[0] += 1
    with pytest.raises(WrongError, match="differs"):
        check_batch(batch, table, flips=True)


def test_only_real_steps_count_and_a_stale_chunk_is_noticed(job):
    batch, table = job
    touches = Touches(table, flips=True)
    touches.touch(ours.delivery(batch))
    assert touches.checked_steps() == batch.mask.sum()
    batch.screen[:, 0] = batch.screen[:, 0].roll(1, dims=0)
    touches.touch(ours.delivery(batch))
    with pytest.raises(WrongError, match="1 of 8"):
        touches.checked_steps()


@pytest.mark.parametrize(
    ("unit", "samples", "ratio", "outcome"),
    [
        (RATE, [30, 31, 90], 31 / 20, "met"),
        (RATE, [20, 21, 30], 21 / 20, "missed, within the spread"),
        (RATE, [20, 21, 22], 21 / 20, "missed"),
        ("ms", [15], 15 / 10, "met"),
        ("ms", [16], 16 / 10, "missed"),
    ],
)
def test_the_median_is_judged_against_the_best_peer(unit, samples, ratio, outcome):
    rows = {"X/ours": samples, "X/low": [10], "X/high": [19, 20, 21]}
    figures = {name: Figures("", unit, it) for name, it in rows.items()}
    verdict = judge("X", Target("", "ours", ["low", "high"], 1.5), figures)
    assert np.isclose(verdict.value, ratio)
    assert verdict.outcome == outcome


def test_every_target_names_contenders_that_exist():
    known = {f"{key}/{it.name}" for key, load in WORKLOADS.items() for it in load.contenders}
    for key, workload in WORKLOADS.items():
        for name in (it for target in workload.targets for it in (target.ours, *target.against)):
            assert name in known or f"{key}/{name}" in known
