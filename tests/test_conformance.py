"""One suite for all adapters: on random valid specs, no check fails."""

import numpy as np
import pytest
from support import FRAMEWORKS, checks_of

from dropbench.network.rounding import EPSILON, LOGARITHM


def random_fields(seed):
    random = np.random.default_rng(seed)

    def one_of(*options):
        return options[random.integers(len(options))]

    def dropout():
        rate, shared = one_of(0.0, 0.05, 0.2, 0.5, 0.5, 0.9, 1.0), one_of(None, None, None, "batch", "features")
        return [{"kind": "dropout", "rate": rate, "shared_along": shared}] * one_of(0, 1, 1)

    task, batch_size = one_of("binary", "multiclass", "regression"), one_of(1, 2, 7, 32, 64, 200, 470)
    layers = dropout()
    for _ in range(one_of(0, 1, 1, 2, 2, 3, 6)):
        norm = {"kind": "batch_norm", "epsilon": one_of(1e-5, 1e-3), "momentum": one_of(0.5, 0.9, 0.99)}
        norm |= {"scale": one_of(True, True, False), "shift": one_of(True, True, False)}
        activation = {
            "kind": one_of("relu", "relu", "leaky_relu", "tanh", "sigmoid", "gelu"),
            "slope": one_of(0.01, 0.3),
        }
        block = [*[norm] * (batch_size > 1) * one_of(0, 0, 1), activation, *dropout()]
        dense = {"kind": "dense", "units": one_of(1, 3, 16, 33, 128, 300), "bias": one_of(True, True, False)}
        layers += [dense, *one_of(block, block, block[::-1])]
    layers.append({"kind": "dense", "units": 4 if task == "multiclass" else 1, "bias": one_of(True, True, False)})
    optimizer = one_of(
        {"kind": "sgd"},
        {"kind": "sgd", "momentum": one_of(0.5, 0.9), "nesterov": one_of(True, False)},
        {"kind": "adam", "beta1": one_of(0.5, 0.9), "beta2": one_of(0.99, 0.999), "epsilon": one_of(1e-8, 1e-7, 1e-3)},
        {"kind": "rmsprop", "rho": one_of(0.9, 0.99), "epsilon": one_of(1e-8, 1e-7, 1e-3)},
    )
    optimizer |= {"learning_rate": one_of(1e-4, 1e-3, 3e-3), "max_norm": one_of(None, None, 0.5, 3.0)}
    optimizer |= one_of({}, {}, {"l2": 0.01}, {"weight_decay": 0.1})
    schedule = {
        "kind": one_of("step", "exponential", "cosine"),
        "factor": one_of(0.1, 0.5),
        "epochs": one_of(0.7, 1, 2),
    }
    return {
        "data": {"source": "synthetic", "task": task},
        "network": {"layers": layers, "init": one_of("glorot", "he", "fan_in", "uniform")},
        "optimizer": optimizer | {"schedule": one_of(None, schedule)},
        "training": {"batch_size": batch_size, "shuffle": one_of(True, False)},
    }


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(200 if metafunc.config.getoption("--thorough") else 8))


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "numpy"])
def test_random_spec_raises_no_false_alarm(inside, framework, seed):
    checks = inside(framework, checks_of, framework, random_fields(seed), seed % 3 == 0, seed)
    assert [check for check in checks if check["status"] == "fail"] == []
    assert {"gradients", "updates", "fast_loop"} <= {
        c["check"] for c in checks if c["status"] in ("pass", "convention")
    }


def checks_on_onednn():
    from dropbench.adapters.torch import adapter as torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "ONEDNN_IS_FASTER", True)
        return checks_of("torch", {"network": {"hidden": [512, 512], "dropout": 0.3}, "training": {"batch_size": 64}})


def test_the_onednn_path_holds_on_processors_that_do_not_choose_it(inside):
    statuses = {check["check"]: check["status"] for check in inside("torch", checks_on_onednn)}
    assert statuses["gradients"] == statuses["fast_loop"] == "pass"
    assert "fail" not in statuses.values()


def worst_logarithm():
    from mxnet import nd

    return max(abs(nd.log_softmax(nd.zeros((1, n))).asnumpy()[0, 0] + np.log(n)) for n in range(1, 33))


def test_the_limit_on_a_logarithm_covers_onednn(inside):
    worst = inside("mxnet", worst_logarithm)
    print(f"off by {worst / EPSILON:.0f} ε")
    assert 0 < worst < LOGARITHM


def test_a_declared_convention_is_not_a_plain_pass(inside):
    fields = {"network": {"hidden": [8], "batch_norm": True}, "optimizer": {"kind": "rmsprop"}}
    checks = inside("torch", checks_of, "torch", fields)
    declared = {check["check"] for check in checks if check["status"] == "convention"}
    assert declared == {"updates", "running_statistics"}


def test_masks_that_cannot_be_read_are_skipped_and_not_passed():
    layers = [{"kind": "dropout", "rate": 1}, {"kind": "dropout", "rate": 0.5}, {"kind": "dense", "units": 1}]
    statuses = {check["check"]: check["status"] for check in checks_of("numpy", {"network": {"layers": layers}})}
    assert statuses["mask_rate"] == statuses["mask_freshness"] == statuses["seed"] == "skipped"
