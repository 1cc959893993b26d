"""`compare` names the difference that matters, and calls equal recipes equal."""

import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scripts.pairs import EQUAL, PAIRS, TORCH

from scripts import edited, in_keras, in_torch, reported, watched


@pytest.fixture(scope="module")
def watch(inside):
    return cache(lambda framework, text: inside(framework, watched, text, None, False, True))


@pytest.fixture
def compare(watch, tmp_path):
    return lambda a, b: reported(tmp_path, {"a.py": watch(*a), "b.py": watch(*b)})


@pytest.mark.parametrize("name", PAIRS)
def test_the_difference_that_matters_comes_first(name, compare, thorough):
    if not thorough and name not in ("keep probability", "decay"):
        pytest.skip("for --thorough")
    pair = PAIRS[name]
    results = compare(pair.a, pair.b)
    table = pd.read_csv(results.folder / "differences.csv")
    assert list(table)[:6] == ["topic", "a", "b", "effect", "low", "high"]
    assert (table.topic[0], table.setting[0], table.verdict[0]) == (pair.topic, pair.setting, "hurts"), (
        table.to_string()
    )
    assert len(table) >= 3
    assert set(table.verdict[1:]) == {"not distinguishable"}, table.to_string()
    assert re.search(f"points lower. (The main|One) cause is (its|the difference in) {pair.setting}", str(results))
    assert "does not see" not in str(results)
    assert not results.ok


@pytest.mark.parametrize(("a", "b"), [("keras", "torch"), ("torch", "mxnet")])
def test_equal_recipes_are_called_equal(a, b, compare):
    results = compare((a, EQUAL[a]), (b, EQUAL[b]))
    assert results.differences.empty, results.differences.to_string()
    assert results.ok, str(results)
    assert "The recipes are the same." in str(results)


def test_the_two_forms_of_nadam_are_told_apart(compare):
    a = edited(EQUAL["keras"], "SGD(0.05, 0.9)", "Nadam(0.005)")
    b = edited(EQUAL["torch"], "SGD(", "NAdam(", "0.05, 0.9)", "0.005, eps=1e-7)")
    assert compare(("keras", a), ("torch", b)).differences.setting.tolist() == ["Nadam's momentum decay"]
    results = compare(("keras", a), ("torch", edited(b, "eps=", "momentum_decay=1, eps=")))
    assert results.ok, str(results)


TWO_DROPOUTS = edited(in_torch.LOOP, "self.first(x)", "self.first(F.dropout(x, 0.3, self.training))")
SPLIT = edited(in_torch.LOOP, "Linear(12, 32)", "Linear(6, 32)", "self.first(x)", "self.first(x.split(6, 1)[0])")
SLIGHT = {
    "Adagrad's ε": [
        edited(in_torch.LOOP, "SGD", "Adagrad", "momentum=0.9", f"initial_accumulator_value=1, eps={epsilon}")
        for epsilon in (0, 1)
    ],
    "dropout at inference": [
        edited(TWO_DROPOUTS, "self.training", "True"),
        edited(TWO_DROPOUTS, "model.eval()", "model.eval(), model.drop.train()"),
    ],
    "values that a layer takes": [SPLIT, edited(SPLIT, "[0])", "[1])")],
}


@pytest.mark.parametrize("setting", SLIGHT)
def test_a_difference_is_found_however_slight_it_looks(setting, compare):
    assert compare(*(("torch", text) for text in SLIGHT[setting])).differences.setting.tolist() == [setting]


def test_a_gap_that_no_difference_explains_is_told(compare):
    spoiled = edited(TORCH, "model.eval()", "model.eval()\nmodel[0].weight.data[:24] = 0")
    assert "do not add up to the gap" in str(results := compare(("torch", TORCH), ("torch", spoiled)))
    assert not results.ok


def test_equal_recipes_with_a_mistake_do_not_pass(compare):
    script = "torch", in_torch.MISTAKEN["no eval"].text
    results = compare(script, script)
    assert results.differences.empty
    assert not results.ok


def test_an_unknown_layer_leaves_the_differences_listed(compare):
    results = compare(("torch", in_torch.LOOP), ("torch", edited(in_torch.UNKNOWN["layer"].text, "lr=0.1", "lr=0.2")))
    assert set(results.differences.topic) == {"layers", "optimizer"}
    assert np.isnan(results.differences.effect.astype(float)).all()


def test_convolutions_are_compared_across_layouts(compare):
    results = compare(("keras", in_keras.SOUND["convolution"].text), ("torch", in_torch.SOUND["convolution"].text))
    assert {"layers", "dropout", "init"} >= set(results.differences.topic) - {"batches"} >= {"layers", "dropout"}
    assert results.differences.effect.notna().all()


def test_one_window_in_two_spellings_is_no_difference(compare):
    layers = """layers.Conv2D(8, 3, padding="same")(layers.Reshape((2, 6, 1))(inputs))
hidden = layers.Flatten()(layers.AveragePooling2D(2)(hidden))"""
    a = edited(in_keras.FIT, 'layers.Dense(32, activation="relu")(inputs)', layers, "epochs=3", "epochs=4")
    calls = "F.relu(self.first(x))", "F.avg_pool2d(self.first(x.reshape(-1, 1, 2, 6)), 2).flatten(1)"
    b = edited(in_torch.LOOP, "Linear(12, 32)", "Conv2d(1, 8, 3, padding=1)", "Linear(32", "Linear(24", *calls)
    assert compare(("keras", a), ("torch", b)).differences.setting.tolist() == ["first weights"]
