"""The judge itself, against finite differences and values worked out on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from specs import random_graph
from support import data_and_recipe

from dropbench.adapter import Batch
from dropbench.adapters.numpy import NumpyAdapter
from dropbench.errors import UsageError
from dropbench.judge.findings import Comparison, judged
from dropbench.network import Dropout, Model, Operation, Optimizer, optimizers
from dropbench.network.losses import row_losses
from dropbench.network.operations.activations import CURVES
from dropbench.network.reference import Reference
from dropbench.network.rounding import Rounded
from dropbench.study.feed import Feed
from dropbench.study.splits import Splits


def assert_gradients_match_finite_differences(model, batch):
    random = np.random.default_rng(0)
    weights = {
        name: random.uniform(0.5, 1, size) if "variance" in name else random.normal(0, 0.5, size)
        for name, size in model.shapes.items()
    }
    gradients = NumpyAdapter(model, weights, 1).step(batch).gradients
    for name in model.trained:
        nudge = 1e-6 * random.normal(size=weights[name].shape)
        up, down = (
            NumpyAdapter(model, weights | {name: weights[name] + s * nudge}, 1).step(batch).loss for s in (1, -1)
        )
        assert (up - down) / 2 == pytest.approx(np.vdot(gradients[name], nudge), rel=1e-4, abs=1e-14 * max(10, up)), (
            name
        )


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("activation", CURVES)
def test_gradients_of_chains(task, activation):
    hidden = [
        {"kind": "dense", "units": 4},
        {"kind": "batch_norm"},
        {"kind": "affine", "times": 8},
        {"kind": activation},
    ]
    last = [{"kind": "dropout", "rate": 0.3}, {"kind": "dense", "units": 3 if task == "multiclass" else 1}]
    random = np.random.default_rng(0)
    y = random.integers(3, size=6) if task == "multiclass" else random.integers(2, size=(6, 1))
    batch = Batch(random.normal(size=(6, 3)), y, np.full(6, 1 / 6))
    assert_gradients_match_finite_differences(Model(inputs=3, layers=[*hidden, *last], task=task), batch)


def test_gradients_of_graphs_with_every_operation():
    kinds = set()
    for seed in range(150):
        data, experiment = data_and_recipe(random_graph(seed))
        feed = Feed(experiment.recipe("baseline"), data, [Splits(experiment.split, data, 0).member((0, 0))], 0)
        batch = feed.batch(np.arange(5)[None])
        assert_gradients_match_finite_differences(feed.model, batch)
        kinds |= {feed.model.layers[index].kind for index in feed.model.after_trained}
    assert kinds | set(CURVES) == set(Operation.by_kind) - {"unknown"}


def outputs_of(layer, x, **weights):
    x = np.array([x], float)
    model = Model(inputs=x.size, parts=[{"shape": x.shape[1:]}], layers=[layer], task="regression")
    weights = {f"0.{role}": np.reshape(array, model.shapes[f"0.{role}"]) for role, array in weights.items()}
    return Reference(model).forward(x.reshape(1, -1), weights)[0][0].tolist()


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"kind": "max_pool", "kernel": 2}, [2, 4]),
        ({"kind": "max_pool", "kernel": 2, "rounding": "up"}, [2, 4, 6]),
        ({"kind": "average_pool", "kernel": 2, "rounding": "up", "count_padding": True}, [1.5, 3.5, 6]),
        ({"kind": "average_pool", "kernel": 2, "padding": "same"}, [1.5, 3.5, 6]),
        ({"kind": "average_pool", "kernel": 2, "padding": "same", "count_padding": True}, [1.5, 3.5, 3]),
        ({"kind": "pad", "amounts": [(1, 0)]}, [0, 1, 2, 3, 4, 6]),
        ({"kind": "crop", "amounts": [(1, 2)]}, [2, 3]),
    ],
)
def test_windows_on_paper(layer, expected):
    assert outputs_of(layer, [[1, 2, 3, 4, 6]]) == [expected]


def test_a_convolution_on_paper():
    layer = {"kind": "convolution", "filters": 1, "kernel": 2, "stride": 2, "dilation": 2, "padding": [(1, 0)]}
    assert outputs_of(layer, [[1, 2, 3, 4, 6]], kernel=[1, 10], bias=[0.5]) == [[20.5, 42.5]]


def test_a_change_is_validated_like_any_input():
    with pytest.raises(UsageError, match="learning_rat"):
        Optimizer().replace(learning_rat=0.5)
    with pytest.raises(UsageError, match="rate"):
        Dropout(rate=0.5).replace(rate=7)


@pytest.mark.parametrize(("rate", "values"), [(0, {1}), (0.75, {0, 4}), (1, {0})])
def test_dropout(rate, values):
    model = Model(inputs=200, layers=[Dropout(rate=rate)], task="regression")
    output = Reference(model).run(np.ones((200, 200)), {}, np.random.default_rng(0))[0][0]
    assert set(output.ravel()) == values
    assert (output == 0).mean() == pytest.approx(rate, abs=0.01)


def test_losses_on_paper():
    assert row_losses("binary", np.array([[np.log(3)]]), np.array([[1]])) == pytest.approx(np.log(4 / 3))
    assert row_losses("multiclass", np.log([[1, 3, 4]]), np.array([1])) == pytest.approx(np.log(8 / 3))
    assert row_losses("regression", np.array([[1.0]]), np.array([[4]])) == 9


@pytest.mark.parametrize(
    ("optimizer", "after_two_steps"),
    [
        ({"kind": "sgd", "momentum": 0.5}, 1 - 0.2 - 0.3),
        ({"kind": "sgd", "momentum": 0.5, "nesterov": True}, 1 - 0.3 - 0.35),
        ({"kind": "sgd", "momentum": 0.5, "schedule": {"kind": "step", "factor": 0.5, "epochs": 1}}, 1 - 0.2 - 0.2),
        ({"kind": "sgd", "l2": 1}, 0.7 - 0.27),
        ({"kind": "sgd", "weight_decay": 2}, (0.8 - 0.2) * 0.8 - 0.2),
        ({"kind": "sgd", "max_norm": 0.5}, 0.3),
        ({"kind": "adam", "beta1": 0, "beta2": 0.75, "epsilon": 1}, 0.95 - 0.1 * 0.4375**0.5 * 2 / (1.75**0.5 + 1)),
        ({"kind": "rmsprop", "rho": 0.75, "epsilon": 3}, 0.9 - 0.2 / 4.75**0.5),
    ],
)
def test_updates_on_paper(optimizer, after_two_steps):
    model = Model(
        inputs=1, layers=[{"kind": "dense", "units": 1}], task="binary", optimizer=optimizer | {"learning_rate": 0.1}
    )
    weights, states = {"0.weight": np.ones((1, 1))}, {}
    for index in range(2):
        weights, states = Reference(model).update(index, weights, {"0.weight": np.full((1, 1), 2.0)}, states, rows=1)
    assert weights["0.weight"].item() == pytest.approx(after_two_steps)


@pytest.mark.parametrize(
    ("kind", "rates"),
    [("step", [1, 1, 0.25, 0.25]), ("exponential", [1, 0.5, 0.25, 0.125]), ("cosine", [1, 0.625, 0.25, 0.25])],
)
def test_schedules_on_paper(kind, rates):
    optimizer = {"learning_rate": 1, "schedule": {"kind": kind, "factor": 0.25, "epochs": 1}}
    model = Model(inputs=1, layers=[], task="binary", optimizer=optimizer, steps_per_epoch=2)
    assert [optimizers.learning_rate(model, index, float) for index in range(4)] == pytest.approx(rates)


@given(st.integers(1, 3000), st.integers(0, 2**31), st.booleans())
def test_a_float32_sum_stays_within_its_limit_and_a_small_fault_does_not(terms, seed, equal):
    x = np.random.default_rng(seed).random(terms, np.float32) + np.float32(0.1)
    x = np.full_like(x, x[0]) if equal else x
    one_by_one, expected = np.cumsum(x)[-1], Rounded(x).sum(0)
    assert Comparison.of("", "", one_by_one, expected).ratio <= 1
    assert Comparison.of("", "", one_by_one * 1.001, expected).ratio > 1


@pytest.mark.parametrize(("got", "limit"), [(np.nan, 1), (np.inf, 1), (0, np.nan), (0, np.inf)])
def test_nan_and_endless_limits_fail(got, limit):
    with np.errstate(invalid="ignore"):
        found = Comparison.of("", "", np.array([0, got]), Rounded(np.zeros(2), np.array([1, limit])))
    assert found.ratio > 1
    assert judged("", found.error, found.limit).status == "fail"
