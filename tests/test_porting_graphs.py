"""The passes, the pairing and the limits of a port's proof, on graphs alone."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from specs import random_graph

from dropbench.errors import UsageError
from dropbench.judge.findings import Cause
from dropbench.network import Operation
from dropbench.network.operations.base import operation
from dropbench.porting.advice import advice
from dropbench.porting.agreement import agreement, reference_scores
from dropbench.porting.differences import paired
from dropbench.porting.generating import generated
from dropbench.porting.graph import Graph
from dropbench.porting.in_training import training_differences
from dropbench.porting.layout import in_layout
from dropbench.porting.pairing import Side
from dropbench.porting.portable import MOST_LAYERS, check_size
from dropbench.porting.rows import parse_shapes
from dropbench.porting.sources import literal_arguments

seeds = st.integers(0, 10_000)


def built(inputs, layers, outputs=(), seed=0):
    """A network with random weights, from layers as an experiment file gives them."""
    graph, random = Graph(), np.random.default_rng(seed)
    places = {name: graph.input(name, tuple(shape)) for name, shape in inputs.items()}
    last = -1
    for layer in map(operation, layers):
        sources = [places[name] for name in layer.inputs] or [last]
        shapes = {} if layer.shares else layer.weight_shapes(graph.shapes[sources[0]])
        weights = {role: random.normal(size=shape).astype("f") for role, shape in shapes.items()}
        weights |= {"variance": 0.5 + weights["variance"] ** 2} if "variance" in weights else {}
        places[layer.name] = last = graph.add(layer.name, layer, *sources, **weights)
    return graph.portable([places[name] for name in outputs] or [last])


def random_network(seed):
    fields = random_graph(seed)["network"]
    return built({each["name"]: each["shape"] for each in fields["inputs"]}, fields["layers"], fields["outputs"], seed)


def pair(a, b):
    return paired(Side("A", a), Side("B", b))


def rows_for(network, rows=8):
    return generated(network, rows, np.random.default_rng(0))


@given(seeds, st.booleans())
def test_another_layout_computes_the_same_and_pairs_with_the_first(seed, channels_last):
    network = random_network(seed)
    moved, x = in_layout(network, channels_last), rows_for(network)
    assert all(getattr(layer, "channels_last", channels_last) == channels_last for layer in moved.model.layers)
    assert np.allclose(reference_scores(moved, x), reference_scores(network, x), rtol=1e-7, atol=1e-7)
    pairing = pair(network, moved)
    assert pairing.differences + training_differences(pairing) == []


@given(seeds, st.data())
def test_a_known_mistake_that_changes_the_outputs_is_never_paired(seed, data):
    network = random_network(seed)
    model, x = network.model, rows_for(network)
    mistakes = [
        (index, mistake.instead)
        for index, layer in enumerate(model.layers)
        for mistake in layer.mistakes(model.input_shape(index))
        if type(mistake.instead) is Operation.by_kind[mistake.instead.kind]
    ]
    assume(mistakes)
    index, layer = data.draw(st.sampled_from(mistakes))
    try:
        other = network.replace(model=model.swapped({index: layer}))
    except UsageError:
        assume(False)
    assume(other.model.shapes == model.shapes and other.model.widths[-1] == model.widths[-1])
    assume(not np.allclose(reference_scores(other, x), reference_scores(network, x)))
    assert pair(network, in_layout(other, channels_last=True)).differences


@given(seeds, st.data())
def test_one_changed_weight_is_found_at_its_layer(seed, data):
    network = random_network(seed)
    name = data.draw(st.sampled_from(sorted(network.weights)))
    changed = network.weights[name].copy()
    changed.flat[-1] *= 1.001
    other = network.replace(weights=network.weights | {name: changed})
    layer = network.model.layers[int(name.partition(".")[0])]
    assume(not np.array_equal(reference_scores(other, rows_for(network)), reference_scores(network, rows_for(network))))
    assert layer.name in [each.where for each in pair(network, other).differences]


CONVOLUTION = {"kind": "convolution", "filters": 4, "kernel": 3, "name": "conv"}
HEAD = [{"kind": "flatten"}, {"kind": "dense", "units": 2, "name": "head"}]
RELU, NORM = {"kind": "relu"}, {"kind": "batch_norm", "name": "norm"}
IMAGE = {"image": (2, 6, 6)}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            [{"kind": "pad", "amounts": [(0, 1), (0, 1)]}, CONVOLUTION | {"stride": 2}],
            [CONVOLUTION | {"stride": 2, "padding": "same"}],
        ),
        (
            [RELU, {"kind": "pad", "amounts": 1}, {"kind": "max_pool", "kernel": 3}],
            [RELU, {"kind": "max_pool", "kernel": 3, "padding": 1}],
        ),
        ([{"kind": "average_pool", "kernel": 6}], [{"kind": "global_average_pool"}]),
        (
            [{"kind": "affine", "times": 2.0}, {"kind": "affine", "plus": (1, 2)}],
            [{"kind": "affine", "times": 2.0, "plus": (1, 2)}],
        ),
        ([{"kind": "dropout", "rate": 0.2}, RELU], [RELU, {"kind": "dropout", "rate": 0.2}]),
        ([{"kind": "spatial_dropout", "rate": 0.2}], [{"kind": "dropout", "rate": 0.2, "shared_along": (2, 3)}]),
    ],
)
def test_two_ways_to_write_one_network_pair(first, second):
    pairing = pair(built(IMAGE, first + HEAD), built(IMAGE, second + HEAD))
    assert pairing.differences + training_differences(pairing) == []


def test_zeros_around_a_max_pool_differ_from_its_own_padding_where_values_are_negative():
    padded = built(IMAGE, [{"kind": "pad", "amounts": 1}, {"kind": "max_pool", "kernel": 3}, *HEAD])
    assert pair(padded, built(IMAGE, [{"kind": "max_pool", "kernel": 3, "padding": 1}, *HEAD])).differences


def test_channels_last_pairs_with_channels_first_and_a_plain_transpose_only_as_it_stands():
    last, first = built({"image": (2, 2, 3)}, HEAD), built({"image": (3, 2, 2)}, HEAD)
    assert "inputs are in another order" in pair(last, first).differences[0].cause
    matrix = last.weights["1.weight"].reshape(2, 2, 3, 2).transpose(2, 0, 1, 3).reshape(12, 2)
    pairing = pair(last, first.replace(weights=first.weights | {"1.weight": matrix}))
    assert (pairing.differences, pairing.inputs_moved) == ([], "first")


def test_a_folded_batch_norm_is_recognized_and_a_lost_one_is_not_taken_for_it():
    whole, bare = built(IMAGE, [CONVOLUTION, NORM, RELU, *HEAD]), built(IMAGE, [CONVOLUTION, RELU, *HEAD])
    own = whole.weights
    copied = {
        "0.kernel": own["0.kernel"],
        "0.bias": own["0.bias"],
        "3.weight": own["4.weight"],
        "3.bias": own["4.bias"],
    }
    (lost,) = pair(whole, bare.replace(weights=copied)).differences
    assert lost.cause == "B is missing the batch_norm that A has at layer 'norm'"
    times = own["1.scale"] / np.sqrt(own["1.variance"] + np.float32(1e-5))
    folded = {"0.kernel": own["0.kernel"] * times, "0.bias": (own["0.bias"] - own["1.mean"]) * times + own["1.shift"]}
    pairing = pair(whole, bare.replace(weights=copied | folded))
    assert pairing.differences == []
    assert "B has A's batch norm 'norm' folded" in training_differences(pairing)[0].cause


def test_models_that_were_trained_separately_are_called_so_and_their_settings_are_still_compared():
    first = built(IMAGE, [CONVOLUTION, NORM, RELU, *HEAD])
    second = built(IMAGE, [CONVOLUTION, NORM | {"epsilon": 1e-3}, RELU, *HEAD], seed=1)
    assert [each.id for each in pair(first, second).differences] == ["retrained", "other_setting"]


def test_a_missing_block_is_found_among_many_that_look_alike():
    blocks = [layer for number in range(9) for layer in ({"kind": "dense", "units": 4, "name": f"d{number}"}, RELU)]
    whole, short = built({"x": (4,)}, blocks), built({"x": (4,)}, blocks[:8] + blocks[10:])
    weights = {
        f"{i}.{role}": whole.weights[f"{i + 2 if i >= 8 else i}.{role}"]
        for i in range(0, 16, 2)
        for role in ("weight", "bias")
    }
    (found,) = pair(whole, short.replace(weights=weights)).differences
    assert "missing the dense that A has at layer 'd4'" in found.cause


@pytest.mark.parametrize("depth", [1, 50])
def test_the_limit_on_outputs_does_not_grow_with_depth(depth):
    network = built({"x": (16,)}, [{"kind": "dense", "units": 16}, RELU] * depth + HEAD)
    network = network.replace(weights={name: array / 3 for name, array in network.weights.items()})
    x = rows_for(network)
    scores = reference_scores(network, x)
    statuses = [
        agreement("same", network, x, scores, other, Cause("")).status for other in (scores.astype("f"), scores * 1.001)
    ]
    assert statuses == ["pass", "fail"]


def test_a_sigmoid_near_zero_raises_no_false_alarm():
    network = built({"x": (16,)}, [{"kind": "dense", "units": 1}, {"kind": "sigmoid"}])
    x = rows_for(network, 64)
    logits = x @ network.weights["0.weight"] + network.weights["0.bias"]
    by_tanh, by_exp = 0.5 + 0.5 * np.tanh(logits / 2), np.exp(-np.logaddexp(0, -logits))
    assert agreement("same", network, x, by_exp, by_tanh, Cause("")).status == "pass"


def test_outputs_that_rounding_decides_are_not_proven():
    network = built({"x": (16,)}, [{"kind": "dense", "units": 16}, {"kind": "tanh"}] * 200)
    x = rows_for(network)
    jittered = reference_scores(network, x, np.random.default_rng(1))
    assert agreement("same", network, x, reference_scores(network, x), jittered, Cause("")).status == "skipped"


def test_advice_fits_the_model():
    old = {"Running variance": "biased", "Batch norm's ε": "1e-03", "Squared error": "halved", "First biases": "zero"}
    new = {
        "Running variance": "unbiased",
        "Batch norm's ε": "1e-05",
        "Squared error": "whole",
        "First biases": "random",
    }

    def lines(*layers):
        return "\n".join(advice(built(IMAGE, layers).model, "mxnet", "torch", old, new)[1:])

    assert lines(*HEAD).startswith("- The squared error is whole in PyTorch")
    assert "\n" not in lines(*HEAD)
    classifier = lines(NORM, *HEAD, {"kind": "softmax"})
    assert classifier.startswith("- The model ends in softmax")
    assert "running variance" in classifier
    assert "ε" not in classifier
    assert "squared" not in classifier
    assert lines(HEAD[0], HEAD[1] | {"frozen": True}) == ""


def test_shapes_arguments_and_sizes_are_checked():
    assert parse_shapes("3,8,8") == parse_shapes(["3x8x8"]) == parse_shapes((3, 8, 8)) == [(3, 8, 8)]
    assert parse_shapes([(3, 4), 5, ()]) == parse_shapes(["3,4", "5", "()"]) == [(3, 4), (5,), ()]
    assert literal_arguments("64, sizes=[1, -2], kind='a'") == ([64], {"sizes": [1, -2], "kind": "a"})
    for wrong in ("None,3", "-1,3", "0", "99999,99999"):
        with pytest.raises(UsageError, match=r"--input-shape|limit"):
            parse_shapes(wrong)
    for wrong in ("open('made', 'w')", "1)(2", "**{}", "a b"):
        with pytest.raises(UsageError, match="literals"):
            literal_arguments(wrong)
    with pytest.raises(UsageError, match="the limit is"):
        check_size(layers=MOST_LAYERS + 1)
