"""Splits, stacks and batches."""

import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_circles
from support import ROOT

from dropbench.adapter import each_step
from dropbench.datasets.loading import load_dataset
from dropbench.study.data import Dataset
from dropbench.study.experiment import Data, Experiment, Recipe, Split
from dropbench.study.feed import Feed
from dropbench.study.splits import Splits


def numbered(rows, **more):
    return Dataset(x=np.arange(rows, dtype=np.float32)[:, None], y=np.arange(rows) % 2, classes=("a", "b"), **more)


def recipe(batch_size=4, shuffle=True, **network):
    training = {"epochs": 2, "batch_size": batch_size, "shuffle": shuffle}
    return Recipe(network={"hidden": [3]} | network, training=training)


def steps(feed):
    return [batch for epoch in feed.epochs() for batches in epoch for batch in each_step(batches)]


@given(st.integers(12, 60), st.integers(2, 5), st.integers(2, 17), st.booleans(), st.booleans())
def test_a_stack_changes_no_models_batches(rows, folds, batch_size, shuffle, batch_norm):
    data, own = numbered(rows), recipe(batch_size, shuffle, batch_norm=batch_norm)
    splits = Splits(Split(folds=folds), data, 0)
    for places in splits.stacks(own, 1, splits.stack_size(own)):
        members = [splits.member(place) for place in places]
        together = steps(Feed(own, data, members, 0))
        for index, member in enumerate(members):
            alone = steps(Feed(own, data, [member], 0))
            assert sorted(np.concatenate([batch.x[:, 0] for batch in alone])) == sorted([*member.train] * 2)
            assert not batch_norm or min(len(batch.x) for batch in alone) > 1
            for one, stacked in zip(alone, together, strict=True):
                x, share = (each[index] if len(members) > 1 else each for each in (stacked.x, stacked.share))
                assert np.array_equal(one.x, x[share > 0])
                assert np.array_equal(one.share, share[share > 0])


@given(st.integers(1, 25), st.integers(0, 15), st.integers(2, 7))
def test_more_repeats_keep_the_earlier_stacks(repeats, more, folds):
    splits = Splits(Split(folds=folds), numbered(37), 0)
    fewer, every = (splits.stacks(recipe(), count, splits.stack_size(recipe())) for count in (repeats, repeats + more))
    assert all(stack in every for stack in fewer)
    asked = sorted(place for stack in fewer for place in stack if place[0] < repeats)
    assert asked == [(repeat, fold) for repeat in range(repeats) for fold in range(folds)]


@given(st.integers(0, 1000), st.sampled_from([60, 900]))
def test_folds_test_each_row_once_and_keep_groups_whole(seed, rows):
    groups = np.arange(rows) // 3
    splits = Splits(Split(folds=3), numbered(rows, groups=groups), seed)
    members = [splits.member((0, fold)) for fold in range(3)]
    assert sorted(np.concatenate([member.test for member in members])) == list(range(rows))
    assert not any(set(groups[member.train]) & set(groups[member.test]) for member in members)


def test_variants_start_from_the_same_weights():
    data = numbered(20)
    members = [Splits(Split(folds=2), data, 0).member((0, 0))]
    plain, dropped = (Feed(each, data, members, 0).first_weights for each in (recipe(), recipe(input_dropout=0.5)))
    assert all(map(np.array_equal, plain.values(), dropped.values()))


def test_scaling_is_fitted_on_the_training_rows_alone():
    x = np.array([[1, 0], [3, 0], [np.nan, 0], [1000, 1]], np.float32)
    data = Dataset(x=x, y=np.array([0, 1, 0, 1]), classes=("a", "b"), standardize=True, train_rows=3)
    feed = Feed(recipe(), data, [Splits(Split(), data, 0).member((0, 0))], 0)
    assert feed.inputs(np.arange(4)[None]).tolist() == [[-1, 0], [1, 0], [0, 0], [998, 0]]


def test_a_held_out_part_never_reaches_the_test_set():
    member = Splits(Split(train_rows=50_000, test_rows=10_000), load_dataset(Data(source="mnist")), 0).member((0, 0))
    assert (member.train[-1], member.test[0], member.test[-1]) == (49_999, 50_000, 59_999)


def test_mnist_has_the_credited_bytes():
    credited = " ".join((ROOT / "datasets" / "README.md").read_text().split())
    with np.load(ROOT / "datasets" / "mnist.npz") as arrays:
        assert all(f"{name} {hashlib.sha256(arrays[name].tobytes()).hexdigest()}" in credited for name in arrays)


def test_the_circles_are_those_of_scikit_learn():
    x, y = make_circles(100, noise=0.1, random_state=1)
    data = load_dataset(Data(source="circles"))
    assert np.array_equal(data.x, x.astype(np.float32))
    assert np.array_equal(data.y, y)


@pytest.mark.parametrize(
    ("base", "change", "decay"),
    [
        ({"kind": "adam"}, {"kind": "adamw"}, 0.01),
        ({"kind": "sgd", "momentum": 0.9}, {"kind": "adamw"}, 0.01),
        ({"kind": "adamw"}, {"kind": "adam"}, 0),
        ({"kind": "adamw"}, {"kind": "sgd"}, 0),
        ({"kind": "adamw"}, {"learning_rate": 0.1}, 0.01),
        ({"kind": "adamw", "weight_decay": 0.3}, {"kind": "sgd"}, 0.3),
        ({"kind": "adam", "weight_decay": 0.3}, {"kind": "adamw"}, 0.3),
    ],
)
def test_the_decay_of_adamw_comes_and_goes_with_its_kind(base, change, decay):
    fields = {"name": "e", "data": {"source": "sonar"}, "network": {"hidden": [4]}, "optimizer": base}
    experiment = Experiment(**fields, variants={"changed": {"optimizer": change}})
    for each in (experiment, experiment.shortened(), Experiment.parse(experiment.model_dump())):
        assert each.recipe("changed").optimizer.weight_decay == decay
