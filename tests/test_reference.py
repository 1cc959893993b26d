"""The judge itself, against finite differences and values worked out on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropbench.adapter import Batch
from dropbench.adapters.numpy import NumpyAdapter
from dropbench.judge.findings import Comparison, judged
from dropbench.network import Dropout, Model, is_trained, layers, optimizers
from dropbench.network.losses import row_losses
from dropbench.network.reference import Reference
from dropbench.network.rounding import Rounded


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "tanh", "sigmoid", "gelu"])
def test_gradients_match_finite_differences(task, activation):
    hidden = [
        {"kind": "dense", "units": 4},
        {"kind": "batch_norm"},
        {"kind": activation},
        {"kind": "dropout", "rate": 0.3},
    ]
    model = Model(inputs=3, layers=[*hidden, {"kind": "dense", "units": 3 if task == "multiclass" else 1}], task=task)
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=shape) for name, shape in model.shapes.items()}
    y = random.integers(3, size=6) if task == "multiclass" else random.integers(2, size=(6, 1))
    batch = Batch(random.normal(size=(6, 3)), y, np.full(6, 1 / 6))
    gradients = NumpyAdapter(model, weights, 1).step(batch).gradients
    for name in filter(is_trained, weights):
        nudge = 1e-6 * random.normal(size=weights[name].shape)
        up, down = (
            NumpyAdapter(model, weights | {name: weights[name] + s * nudge}, 1).step(batch).loss for s in (1, -1)
        )
        assert (up - down) / 2 == pytest.approx(np.vdot(gradients[name], nudge), rel=1e-5, abs=1e-14)


@pytest.mark.parametrize(("rate", "values"), [(0, {1}), (0.75, {0, 4}), (1, {0})])
def test_dropout(rate, values):
    x = np.ones((200, 200))
    output, _ = layers.dropout(rate, x, layers.draw_mask(Dropout(rate=rate), x.shape, np.random.default_rng(0)))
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
