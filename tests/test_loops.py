"""A plain or compiled loop is timed only if it trains the spec's network."""

import re

import pytest
from specs import random_chain, random_graph
from support import FRAMEWORKS, data_and_recipe

import dropbench
from dropbench.errors import JobError
from dropbench.execution.job import Host
from dropbench.jobs.timing import PrepareTiming
from dropbench.study.splits import Splits
from dropbench.worker import load_adapter

FIRST_SEED = 2030
SMALL = {
    "network": {"hidden": [24, 24], "dropout": 0.2},
    "optimizer": {"kind": "sgd", "learning_rate": 0.05, "momentum": 0.9},
}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize(
            "seed", range(FIRST_SEED, FIRST_SEED + (40 if metafunc.config.getoption("--thorough") else 1))
        )


def prepared(framework, fields, loops, fault=None, is_grid=False):
    """What `PrepareTiming` finds, with `fault(PlainLoop)` in the place of the plain loop."""
    data, experiment = data_and_recipe(fields)
    member = Splits(experiment.split, data, 0).member((0, 0))
    host = Host(load_adapter(framework, None), given_data=data)
    job = PrepareTiming(recipe=experiment.recipe("baseline"), member=member, seed=0, steps=4, loops=("tuned", *loops))
    with pytest.MonkeyPatch.context() as patch:
        if fault:
            kinds = host.framework.loops.LOOPS
            patch.setitem(kinds, "plain", fault(kinds["plain"]))
        return job.replace(is_grid=is_grid).run(host).model_dump()


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "jax"])
def test_the_loops_train_a_random_network(inside, framework, seed, thorough):
    loops = ["plain"] if framework == "torch" and not thorough else ["plain", "compiled"]  # its compiler is slow
    found = inside(framework, prepared, framework, (random_chain if seed % 2 else random_graph)(seed), loops)
    assert set(found["loops"]) | set(found["not_timed"]) == {"tuned", *loops}
    assert not [reason for reason in found["not_timed"].values() if "the limit is" in reason]
    assert not found["not_timed"] or seed != FIRST_SEED  # `fit` and Gluon cannot take every setting
    assert all(found["loops"][name]["proof"] <= 1 for name in loops if name in found["loops"])


def with_model(change):
    def fault(loop):
        class Faulty(loop):
            def __init__(self, model, weights, seed):
                super().__init__(change(model), weights, seed)

        return Faulty

    return fault


def without_dropout(loop):
    return with_model(lambda model: model.with_layers(model.noise, rate=0.0))(loop)


def at_another_rate(loop):
    return with_model(lambda model: model.with_layers(model.noise, rate=0.25))(loop)


def with_less_momentum(loop):
    return with_model(lambda model: model.with_optimizer(momentum=0.8))(loop)


def skipping_a_step(loop):
    class Faulty(loop):
        def train(self, batches):
            super().train(type(batches)(*(array[:-1] for array in batches)))

    return Faulty


def predicting_with_dropout(loop):
    class Faulty(loop):
        def predict(self, x):
            return self.module.train()(self._tensor(x)).numpy(force=True)

    return Faulty


def left_in_inference_mode(loop):
    class Faulty(loop):
        def predict(self, x):
            self.module.eval().train = lambda mode=True: self.module
            return super().predict(x)

    return Faulty


@pytest.mark.parametrize(
    "fault",
    [
        *(without_dropout, at_another_rate, with_less_momentum, skipping_a_step),
        *(predicting_with_dropout, left_in_inference_mode),
    ],
)
def test_a_loop_that_trains_another_network_is_not_timed(inside, fault):
    found = inside("torch", prepared, "torch", SMALL, ["plain"], fault)
    assert list(found["loops"]) == ["tuned"]
    assert re.fullmatch(r"it (leaves|predicts) .* the limit is .*", found["not_timed"]["plain"])


def test_in_a_grid_such_a_loop_is_a_failure(inside):
    with pytest.raises(JobError, match="the plain loop leaves the"):
        inside("torch", prepared, "torch", SMALL, ["plain"], without_dropout, True)


def test_steps_too_small_to_tell_prove_nothing(inside):
    fields = SMALL | {"network": SMALL["network"] | {"init": "fan_in"}, "optimizer": {"learning_rate": 1e-12}}
    found = inside("torch", prepared, "torch", fields, ["plain"])
    assert (list(found["loops"]), list(found["not_timed"])) == (["tuned"], ["plain"])


def test_time_does_not_pass_with_nothing_timed():
    with pytest.raises(dropbench.UsageError, match="nothing could be timed"):
        dropbench.time("circles", frameworks="numpy", loops="plain", width=4, batch=8)
