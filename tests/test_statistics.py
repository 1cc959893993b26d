"""Coverage and error rates, by simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from dropbench.judge.masks import ENOUGH, FALSE_ALARM, surprise, surprise_limit
from dropbench.results.scoring import confusion_matrix, kappa, row_scores
from dropbench.study import statistics
from dropbench.study.statistics import Scores

RUNS = 1000


def simulated(random, effect, repeats, folds):
    """Differences with a part that belongs to the row, one that belongs to the model, and noise."""
    of_rows = random.normal(effect, 0.3, 200)
    assignment = np.stack([random.permutation(200) % (folds or 1) for _ in range(repeats)])
    of_models = np.take_along_axis(random.normal(0, 0.02, (repeats, folds or 1)), assignment, 1)
    return Scores(of_rows + of_models + random.normal(0, 0.2, (repeats, 200)), assignment if folds else None)


@pytest.mark.parametrize(("repeats", "folds"), [(1, 5), (5, 5), (5, 10), (30, 10), (10, None)])
def test_effect_intervals_cover(repeats, folds):
    random = np.random.default_rng(0)
    intervals = [statistics.effect(simulated(random, 0.05, repeats, folds)) for _ in range(RUNS)]
    assert np.mean([each.low <= 0.05 <= each.high for each in intervals]) >= 0.94
    assert np.mean([each.high - each.low for each in intervals]) < 0.3


def test_several_comparisons_hold_together():
    random = np.random.default_rng(0)
    families = [[statistics.effect(simulated(random, 0, 3, None), 6) for _ in range(6)] for _ in range(RUNS)]
    assert np.mean([any(each.low > 0 or each.high < 0 for each in family) for family in families]) <= 0.06


def test_one_repeat_says_what_it_leaves_out_and_proves_no_equivalence():
    difference = Scores(np.zeros((1, 10_000)), None)
    assert "not other seeds" in statistics.effect(difference).covers
    assert statistics.equivalence(difference, 0.02)[0] == "inconclusive"


@pytest.mark.parametrize(
    ("gap", "verdict", "least", "most"),
    [
        (0, "equivalent", 0.9, 1),
        (0.02, "equivalent", 0, 0.065),
        (0.02, "different", 0, 0.04),
        (0.05, "different", 0.9, 1),
    ],
)
def test_equivalence_at_and_off_the_margin(gap, verdict, least, most):
    random = np.random.default_rng(0)
    found = [statistics.equivalence(Scores(random.normal(gap, 0.15, (10, 100)), None), 0.02)[0] for _ in range(RUNS)]
    assert least <= found.count(verdict) / RUNS <= most


def test_the_chosen_variant_does_not_profit_from_being_chosen():
    random, folds = np.random.default_rng(0), np.arange(100)[None] % 5
    studies = [[Scores(random.integers(2, size=(1, 100)), folds) for _ in range(8)] for _ in range(RUNS)]
    assert np.mean([max(each.rows.mean() for each in study) for study in studies]) > 0.56
    assert np.mean([statistics.score_after_choosing(study) for study in studies]) == pytest.approx(0.5, abs=0.01)


def test_the_medians_interval_covers():
    random = np.random.default_rng(0)
    intervals = [statistics.median(random.lognormal(size=9)) for _ in range(RUNS)]
    assert 0.94 <= np.mean([each.low <= 1 <= each.high for each in intervals]) < 0.99


@given(st.floats(0.01, 0.99), st.integers(1, 5000))
def test_a_mask_test_rarely_raises_a_false_alarm(rate, drawn):
    dropped = np.arange(drawn + 1)
    alarms = surprise(dropped, np.full(drawn + 1, drawn), rate) > surprise_limit(1)
    assert stats.binom.pmf(dropped[alarms], drawn, rate).sum() <= FALSE_ALARM


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5, 0.9])
def test_a_mask_test_catches_a_rate_off_by_a_point(rate):
    dropped = np.arange(ENOUGH + 1)
    alarms = surprise(dropped, np.full(ENOUGH + 1, ENOUGH), rate) > surprise_limit(200)
    assert stats.binom.pmf(dropped[alarms], ENOUGH, rate + 0.01).sum() > 0.999


@given(st.integers(0, 1000))
def test_scores_match_scikit_learns(seed):
    y, predicted = np.random.default_rng(seed).choice(3, (2, 80), p=[0.5, 0.3, 0.2])
    assert kappa(confusion_matrix(y, predicted, 3)) == pytest.approx(metrics.cohen_kappa_score(y, predicted))
    assert row_scores("balanced_accuracy", y, predicted, 0).mean() == pytest.approx(
        metrics.balanced_accuracy_score(y, predicted)
    )
    assert row_scores("r2", y, predicted, y.var()).mean() == pytest.approx(metrics.r2_score(y, predicted))
