"""Which changes `make bench-check` calls worse."""

import runpy

import pandas as pd
import pytest
from support import ROOT

regressions = runpy.run_path(str(ROOT / "benchmarks" / "check.py"))["regressions"]


@pytest.mark.parametrize(
    ("benchmark", "old", "new", "worse"),
    [
        ("track_inference_violations", 0, 1, True),
        ("track_test_error", 0.20, 0.21, False),
        ("track_test_error", 0.20, 0.30, True),
        ("track_test_error", 0.30, 0.20, False),
        ("track_training_step_time", 1e-4, 1.1e-4, False),
        ("track_training_step_time", 1e-4, 1.5e-4, True),
        ("track_parity_error", 0.5, None, True),
        ("track_parity_error", None, 0.5, False),
    ],
)
def test_regressions(benchmark, old, new, worse):
    base, head = (pd.Series({(benchmark, "torch"): value}, dtype=float) for value in (old, new))
    assert bool(regressions(base, head)) == worse
