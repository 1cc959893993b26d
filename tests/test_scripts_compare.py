"""`compare` names the difference that matters, and calls equal recipes equal."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scripts.pairs import EQUAL, PAIRS, TORCH

from dropbench.execution import store
from dropbench.scripts.commands import finish, manifest_for
from scripts import edited, in_keras, in_torch, watched


@pytest.fixture(scope="module")
def watch(inside):
    return cache(lambda framework, text: inside(framework, watched, text, None, False, True))


@pytest.fixture
def compare(watch, tmp_path):
    def run(a, b):
        manifest = manifest_for("dropbench compare a.py b.py", ["a.py", "b.py"])
        store.begin(tmp_path, manifest, True, {})
        return finish(tmp_path, manifest, [watch(*a), watch(*b)])

    return run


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
    assert "points lower. Its" in str(results)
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
