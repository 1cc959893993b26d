"""`dropbench time`, and that what is said of speed agrees with the table."""

import os
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dropbench
from dropbench.execution.store import JobEntry
from dropbench.machine import on_one_core
from dropbench.reporting.speed import speed_answers, times
from dropbench.reporting.speed_charts import Speed
from dropbench.results.timings import timing_table
from dropbench.study.experiment import Variant

STEADY = np.linspace(0.99, 1.01, 9)


def test_a_grid_in_every_loop(small):
    results = dropbench.time(small, frameworks="mxnet,numpy", width="4,16", batch=[8, 32], out="out")
    assert results.ok
    assert results.manifest.command.endswith("--width 4,16 --batch 8,32 --frameworks mxnet,numpy")
    table = pd.read_csv("out/timings.csv")
    assert table.groupby(["framework", "loop"]).size().to_dict() == {
        **{("mxnet", loop): 4 for loop in ("plain", "compiled", "tuned")},
        ("numpy", "tuned"): 4,
    }
    assert set(zip(table.width, table.batch, strict=True)) == {(4, 8), (4, 32), (16, 8), (16, 32)}
    assert (table[["step_seconds", "first_step_seconds", "rows_per_second"]] > 0).all(axis=None)
    assert table[["dropout_cost", "memory_bytes"]].notna().all(axis=None)
    assert (table.latency_p99_seconds >= table.latency_seconds).all()
    assert (table.proof <= 1).tolist() == (table.loop != "tuned").tolist()
    assert "Not timed in numpy" in str(results)
    assert "A training step, batch 8" in (results.folder / "report.html").read_text()


def test_a_graph_is_widened_and_loses_its_dropout():
    layers = [
        {"kind": "dense", "units": 4, "name": "first"},
        {"kind": "gaussian_dropout", "rate": 0.2, "name": "dropped"},
        {"kind": "add", "inputs": ["first", "dropped"]},
        {"kind": "dense", "units": 1},
    ]
    experiment = dropbench.Experiment(name="graph", data={"source": "synthetic"}, network={"layers": layers})
    results = dropbench.time(experiment, frameworks="numpy", width=6, batch=8)
    assert results.ok
    assert results.timings.width.tolist() == [6]
    control = results.manifest.experiments["graph"].recipe("width 6, batch 8, no dropout").network.layers
    assert (control[0].units, control[1].rate, control[3].units) == (6, 0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": "0"}, "--width: give whole numbers"),
        ({"batch": "16,many"}, "--batch: give whole numbers"),
        ({"batch": 5000}, "trains on 138 rows"),
        ({"loops": "fast"}, "choose from plain, compiled, tuned"),
        ({"variant": "other"}, "choose from baseline, dropout"),
        ({"width": range(1, 200)}, "100 is the most"),
        ({"width": 10**9}, "GB of memory"),
    ],
)
def test_a_wrong_call_names_its_cause(small, options, message):
    with pytest.raises(dropbench.UsageError, match=message):
        dropbench.time(small, frameworks="numpy", **options)


def made_up(steps, kind="run", failed=(), first=None):
    """Results in which `steps[width][framework][loop]` are the rounds' times."""

    def built(loop, rounds):
        measured = [{"step": each, "latencies": [each / 10], "row": each / 100} for each in rounds]
        return {"build_seconds": (first or {}).get(loop, 0.0), "how": loop, "rounds": measured}

    jobs, parity = [], {}
    for width, frameworks in steps.items():
        job = JobEntry(key="0", kind="timing", experiment="e", variant=f"width {width}, batch 8")
        found = {
            name: {"loops": {loop: built(loop, each) for loop, each in own.items()}} for name, own in frameworks.items()
        }
        jobs.append((job, {"times": found, "network": {"width": width, "batch": 8}}))
        parity |= {("e", job.variant, name): "fail" if name in failed else "pass" for name in frameworks}
    experiment = SimpleNamespace(variants={job.variant: Variant() for job, _ in jobs})
    manifest = SimpleNamespace(kind=kind, experiments={"e": experiment}, frameworks=list(frameworks))
    stored = SimpleNamespace(manifest=manifest, of_kind=lambda _: jobs)
    return SimpleNamespace(manifest=manifest, stored=stored, timings=timing_table(stored, parity))


def test_the_headline_leads_with_the_plain_loops():
    loops = {"a": {"plain": STEADY, "tuned": STEADY / 2}, "b": {"plain": 5 * STEADY, "tuned": STEADY / 4}}
    (answer,) = speed_answers(results := made_up({8: loops}))
    assert answer.headline == "In plain loops, a trains fastest on e width 8, batch 8; a predicts fastest."
    assert answer.details[:3] == [
        "a takes 1 s a step, b 5.00× that.",
        "a takes 0.1 s to predict one row, b 5.00× that.",
        "In tuned loops, b trains fastest.",
    ]
    assert "Tuned loop: b takes 0.25 s a step, a 2.00× that." in next(Speed(results).rankings())[1]


def test_networks_with_the_same_winner_share_a_sentence():
    steps = {8: (1, 2), 16: (2, 6), 32: (9, 3)}
    results = made_up(
        {width: {"a": {"plain": a * STEADY}, "b": {"plain": b * STEADY}} for width, (a, b) in steps.items()}
    )
    assert speed_answers(results)[0].details[:2] == [
        "On e width 8, batch 8 and e width 16, batch 8, a takes 1 s to 2 s a step, b 2.00× to 3.00× that.",
        "On e width 32, batch 8, b takes 3 s a step, a 3.00× that.",
    ]


def test_a_framework_that_failed_its_checks_never_wins():
    loops = {name: {"plain": factor * STEADY} for name, factor in (("a", 1), ("b", 2), ("c", 4))}
    results = made_up({8: loops}, failed="a")
    assert results.timings.ratio.tolist() == pytest.approx([np.nan, 1, 2], nan_ok=True)
    assert "b trains fastest" in speed_answers(results)[0].headline


def test_noise_names_no_winner():
    (answer,) = speed_answers(made_up({8: {"a": {"plain": STEADY}, "b": {"plain": 1.001 * STEADY[::-1]}}}))
    assert "none clearly trains fastest" in answer.headline


def test_a_grid_says_where_the_winner_changes_and_when_compiling_pays():
    def point(a, b):
        return {
            "a": {"plain": a * STEADY, "compiled": (a - 0.01) * STEADY},
            "b": {"plain": b * STEADY, "compiled": 9 * STEADY},
        }

    results = made_up({8: point(1, 2), 64: point(2, 3), 512: point(5, 4)}, "time", first={"plain": 1, "compiled": 13})
    fastest, loop = speed_answers(results)
    assert "changes from a to b between width 64 and 512 (at batch 8)" in fastest.details[0]
    assert loop.headline == "Compiling pays in a after 1,200 steps; not clearly in b."


@given(st.lists(st.lists(st.floats(1e-5, 1), min_size=9, max_size=9), min_size=2, max_size=4))
def test_one_gap_has_one_ratio(rounds):
    results = made_up({8: {f"f{place}": {"plain": own} for place, own in enumerate(rounds)}})
    table = results.timings
    assert table.ratio.tolist() == pytest.approx((table.step_seconds / table.step_seconds.min()).tolist())
    assert ((table.ratio_low <= table.ratio) & (table.ratio <= table.ratio_high)).all()
    training = speed_answers(results)[0].details[0]
    assert re.findall(r"[\d.,]+×", training) == list(map(times, sorted(table.ratio)[1:]))


def test_a_worker_gets_its_cores_back_after_a_round():
    before = os.sched_getaffinity(0)
    with on_one_core():
        assert len(os.sched_getaffinity(0)) == 1
    assert os.sched_getaffinity(0) == before
