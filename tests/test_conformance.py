"""One suite for all adapters: on random valid specs, no check fails."""

import numpy as np
import pytest
from specs import random_chain, random_graph
from support import FRAMEWORKS, checks_of

from dropbench.network.rounding import EPSILON, LOGARITHM

ADAPTERS = [*FRAMEWORKS, "jax", "numpy"]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(6000, 6200 if metafunc.config.getoption("--thorough") else 6002))


def unproven(checks):
    return [check for check in checks if check["status"] not in ("pass", "convention")]


@pytest.mark.parametrize("framework", ADAPTERS)
def test_random_chain_is_proven(inside, framework, seed):
    checks = inside(framework, checks_of, framework, random_chain(seed), seed % 3 == 0, seed)
    assert unproven(checks) == []
    assert {"gradients", "updates", "fast_loop", "predictions"} <= {check["check"] for check in checks}


@pytest.mark.parametrize("framework", ADAPTERS)
def test_random_graph_is_proven(inside, framework, seed):
    checks = inside(framework, checks_of, framework, random_graph(seed), False, seed)
    assert unproven(checks) == []
    assert {"gradients", "updates", "fast_loop", "predictions"} <= {check["check"] for check in checks}


@pytest.mark.parametrize(
    "network",
    [
        {"hidden": [1, 1], "dropout": 0.5},
        {"hidden": [32, 32], "dropout": 0.99},
        {"hidden": [16] * 50, "activation": "sigmoid", "dropout": 0.1},
        {"layers": [{"kind": "dropout", "rate": 1}, {"kind": "dropout", "rate": 0.5}, {"kind": "dense", "units": 1}]},
        {
            "inputs": [{"shape": (4, 8)}],
            "layers": [
                {"kind": "dense", "units": 8},
                {"kind": "upsample"},
                {"kind": "global_max_pool"},
                {"kind": "dense", "units": 1},
            ],
        },
    ],
    ids=["narrow", "rate 0.99", "vanishing", "hidden masks", "always tied"],
)
def test_an_extreme_network_is_proven(inside, network):
    assert unproven(inside("torch", checks_of, "torch", {"network": network})) == []


def test_the_rounding_of_huber_in_optax_raises_no_alarm(inside):
    assert unproven(inside("jax", checks_of, "jax", random_graph(8004), False, 8004)) == []


def checks_on_onednn():
    from dropbench.adapters.torch import stacks as torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "ONEDNN_IS_FASTER", True)
        return checks_of("torch", {"network": {"hidden": [512, 512], "dropout": 0.3}, "training": {"batch_size": 64}})


def test_the_onednn_path_holds_on_processors_that_do_not_choose_it(inside):
    statuses = {check["check"]: check["status"] for check in inside("torch", checks_on_onednn)}
    assert statuses["gradients"] == statuses["fast_loop"] == "pass"
    assert "fail" not in statuses.values()


def unrolled_and_default_bits(seed, shape):
    import jax

    from dropbench.adapters.jax.threefry import UNROLLED

    key = np.random.default_rng(seed).integers(2**32, size=2, dtype=np.uint32)
    return [np.array(jax.random.bits(jax.random.wrap_key_data(key, impl=each), shape)) for each in (UNROLLED, None)]


@pytest.mark.parametrize("shape", [(), (7, 3), (16, 60)])
def test_the_unrolled_generator_gives_the_bits_of_jax(inside, seed, shape):
    assert np.array_equal(*inside("jax", unrolled_and_default_bits, seed, shape))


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
