"""Folds, validation rows and scores that need no threshold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics, model_selection, preprocessing

import dropbench
from dropbench.study import statistics
from dropbench.study.data import Dataset
from dropbench.study.experiment import Split
from dropbench.study.feed import Stream, generator
from dropbench.study.metrics import auc_rows, best_threshold, log_probabilities
from dropbench.study.splits import Splits

SEEDS = st.integers(0, 10_000)


def dataset(random, rows=120, classes=3, **fields):
    y = random.integers(classes, size=rows) if classes else random.normal(size=rows)
    x = random.normal(5, 3, size=(rows, 2)).astype(np.float32)
    return Dataset(x=x, y=y, classes=tuple("abc"[:classes]), standardize=True, **fields)


@given(SEEDS, st.sampled_from([0, 2, 3]), st.integers(2, 10))
def test_folds_and_scaling_are_scikit_learns(seed, classes, folds):
    data = dataset(np.random.default_rng(seed), 103, classes)
    data.x[::7, 0] = np.nan
    kind = model_selection.StratifiedKFold if classes else model_selection.KFold
    splitter = kind(folds, shuffle=True, random_state=int(generator(seed, Stream.SPLIT, 0).integers(2**31)))
    splits = Splits(Split(folds=folds), data, seed)
    for fold, (train, test) in enumerate(splitter.split(data.x, data.y)):
        member, scaler = splits.member((0, fold)), preprocessing.StandardScaler().fit(data.x[train])
        np.testing.assert_array_equal(member.test, test)
        np.testing.assert_allclose(member.scaling["x_shift"], scaler.mean_, rtol=1e-6)
        np.testing.assert_allclose(member.scaling["x_scale"], 1 / scaler.scale_, rtol=1e-6)


def test_a_rare_category_is_not_blown_up():
    data = dataset(np.random.default_rng(0))
    data.x[:, 0] = np.arange(120) % 20 == 0
    scale = Splits(Split(folds=5, validation=0.15), data, 0).member((0, 0)).scaling["x_scale"]
    assert scale == pytest.approx([1, 1 / 3], rel=0.15)


def parts(splits, place):
    member = splits.member(place)
    return member.train, splits.validation(place), member.test


@given(SEEDS, st.integers(5, 300))
def test_a_group_is_in_one_part_and_no_tested_row_has_a_copy_elsewhere(seed, count):
    random = np.random.default_rng(seed)
    groups, copies = random.permutation(600) % count, random.integers(3000, size=600)
    splits = Splits(Split(folds=5, validation=0.15), dataset(random, 600, groups=groups, copies=copies), seed)
    for fold in range(5):
        train, validation, test = parts(splits, (0, fold))
        assert 0 < len(validation) < len(train)
        own = [set(groups[rows]) for rows in (train, validation, test)]
        assert sum(map(len, own)) == len(set.union(*own))
        assert not set(copies[test]) & {*copies[train], *copies[validation]}


@given(SEEDS, st.integers(12, 200))
def test_time_runs_from_training_through_validation_to_the_test(seed, count):
    random = np.random.default_rng(seed)
    times = random.permutation(240) % count
    splits = Splits(Split(folds=5, validation=0.15, by_time=True), dataset(random, 240, times=times), seed)
    for fold in range(5):
        train, validation, test = (times[rows] for rows in parts(splits, (0, fold)))
        assert train.max() <= validation.min() <= validation.max() < test.min()


def test_repeats_differ_with_twelve_uneven_groups():
    groups = np.repeat(np.arange(12), [5, 8, 11, 15, 20, 26, 33, 41, 50, 60, 80, 120])
    for seed in range(10):
        splits = Splits(Split(folds=5), dataset(np.random.default_rng(seed), len(groups), groups=groups), seed)
        tested = [[frozenset(groups[splits.member((repeat, fold)).test]) for fold in range(5)] for repeat in range(5)]
        assert len(set(map(frozenset, tested))) == 5


def test_repeats_of_one_split_do_not_count_as_more_folds():
    random = np.random.default_rng(0)
    rows, folds = np.tile(random.normal(size=100), (5, 1)), np.tile(np.arange(100) % 5, (5, 1))
    once, repeated = (statistics.effect(statistics.Scores(rows[:n], folds[:n], one_split=True)) for n in (1, 5))
    assert repeated[:3] == pytest.approx(once[:3])
    assert repeated.covers == "the folds of one split, and the seeds"


@given(SEEDS, st.sampled_from([2, 4]))
def test_roc_auc_is_scikit_learns(seed, classes):
    random = np.random.default_rng(seed)
    y = np.r_[np.arange(classes), random.binomial(classes - 1, 0.2, 60)]
    task, scores = "binary" if classes == 2 else "multiclass", random.normal(size=(len(y), classes - (classes == 2)))
    scores = scores.round(1) if classes == 2 else scores  # with ties
    probabilities = np.exp(log_probabilities(task, scores))
    expected = metrics.roc_auc_score(y, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr")
    assert auc_rows(task, y, scores).mean() == pytest.approx(expected)


def test_the_interval_of_a_difference_in_roc_auc_covers():
    random, covered = np.random.default_rng(0), 0
    y = (np.arange(400) < 40).astype(int)
    for _ in range(500):
        one, other = (auc_rows("binary", y, (y + random.normal(size=400))[:, None]) for _ in range(2))
        found = statistics.effect(statistics.Scores((one - other)[None], None))
        covered += found.low <= 0 <= found.high
    assert 0.92 <= covered / 500 <= 0.98


@given(SEEDS)
def test_no_threshold_has_a_better_balanced_accuracy(seed):
    random = np.random.default_rng(seed)
    y = (np.arange(50) < 8).astype(int)
    scores = (2 * y + random.normal(size=50)).round(1)
    false_alarms, hits, _ = metrics.roc_curve(y, scores)
    found = metrics.balanced_accuracy_score(y, scores > best_threshold(y, scores))
    assert found == pytest.approx((1 + hits - false_alarms).max() / 2)


def test_repeats_by_time_are_repeats_of_one_split(tmp_path):
    x = np.random.default_rng(0).normal(size=(120, 2))
    rows = (f"{np.datetime64('2020-01-01') + day},{a},{b},{a > b}\n" for day, (a, b) in enumerate(x))
    (tmp_path / "days.csv").write_text("day,a,b,y\n" + "".join(rows))
    experiment = dropbench.Experiment(
        name="days",
        data={"source": "table", "path": str(tmp_path / "days.csv"), "time": "day"},
        split={"folds": 3, "by_time": True},
        network={"hidden": [4]},
        training={"epochs": 2},
        variants={"baseline": {}, "dropout": {"network": {"dropout": 0.5}}},
    )
    results = dropbench.run(experiment, repeats=2, frameworks="numpy", timing=False)
    assert set(results.effects.covers) == {"the folds of one split, and the seeds"}
