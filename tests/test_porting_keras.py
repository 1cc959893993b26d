"""Keras's reader and writer. Functions that import a framework run inside its process."""

import json
import re
import runpy
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from models import unproven, warm
from support import ROOT

import dropbench
from dropbench.errors import UsageError
from dropbench.network.operations.base import operation
from dropbench.porting.differences import paired
from dropbench.porting.graph import Graph
from dropbench.porting.pairing import Side

KERAS_2 = ROOT / "tests" / "models" / "keras2"


@pytest.fixture(autouse=True)
def in_warm_workers(inside):
    with warm(inside):
        yield


def source(name):
    Path("odd.py").write_text("import keras\nfrom models.odd_keras import built as load\n")
    return f"odd.py:load({name!r})"


def described(name):
    from models.odd_keras import built

    from dropbench.adapters.keras import reader

    return reader.wrap(built(name), None).describe(None)


def read_file(path, inputs=None, weights=None):
    from dropbench.adapters.keras import reader

    original = reader.read(path, weights)
    return original.describe(None), inputs and np.concatenate(original.outputs(inputs), 1)


def run_in_torch(folder, inputs):
    """The port by itself: its outputs, and the weights that it would train."""
    import torch

    model = runpy.run_path(str(folder / "model.py"))["load"]()
    outputs = model(*map(torch.tensor, inputs))
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    return torch.cat([outputs] if torch.is_tensor(outputs) else list(outputs), 1).detach().numpy(), trained


def recorded(name):
    with np.load((KERAS_2 / name).with_suffix(".npz")) as arrays:
        return [arrays[key] for key in arrays if key != "y"], arrays["y"]


def edited(name, path, change, **attributes):
    """A copy of one of the HDF5 files with another config."""
    with h5py.File(shutil.copy(KERAS_2 / name, path), "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config)
        file.attrs.update(model_config=json.dumps(config), **attributes)
    return path


@pytest.mark.parametrize("name", sorted(path.name for path in KERAS_2.iterdir() if path.suffix in (".h5", ".keras")))
def test_an_old_file_gives_what_its_own_library_gave(inside, name):
    x, y = recorded(name)
    network, outputs = inside("keras", read_file, KERAS_2 / name, x)
    assert not network.obstacles
    np.testing.assert_allclose(outputs, y, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("version", ["2.2.4", "2.2.4-tf"])
def test_a_sequential_without_an_input_layer_is_read(inside, tmp_path, version):
    def as_of_2_2(config):
        config["config"] = {"name": "sequential", "layers": config["config"]}

    x, y = recorded("2.1-images.h5")
    path = edited("2.1-images.h5", tmp_path / "any.name", as_of_2_2, keras_version=version)
    np.testing.assert_allclose(inside("keras", read_file, path, x)[1], y, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "frozen"), [("partly_frozen.h5", ["first"]), ("integers.h5", [])])
def test_the_port_of_an_old_file_gives_the_recorded_outputs(inside, tmp_path, name, frozen):
    assert not unproven(dropbench.port(KERAS_2 / name, "torch", "port"))
    x, y = recorded(name)
    outputs, trained = inside("torch", run_in_torch, tmp_path / "port", x)
    np.testing.assert_allclose(outputs, y, rtol=1e-5, atol=1e-6)
    assert trained
    assert not {each.partition(".")[0] for each in trained} & set(frozen)


def test_nothing_trains_in_a_frozen_model_of_keras_2(inside, tmp_path):
    def freeze(config):
        config["config"]["layers"][1]["config"]["trainable"] = False

    model = inside("keras", read_file, edited("partly_frozen.h5", tmp_path / "frozen.h5", freeze))[0].model
    assert [layer.name for layer in model.layers if layer.frozen] == ["first", "second"]


def test_calls_with_training_false_are_carried_over(inside):
    network = inside("keras", read_file, KERAS_2 / "called_off.h5")[0]
    assert network.stuck_off == ("off",)
    assert network.model.layers[network.model.places["held"]].held
    results = dropbench.port(KERAS_2 / "called_off.h5", "keras", "port")
    assert not unproven(results)
    assert "'off' is off" in " ".join(results.manifest.notes)
    written = Path("port/model.py").read_text()
    assert 'Dropout(0.0, name="off")' in written
    assert re.search(r'HeldBatchNormalization\(.*name="held"', written)


def test_the_mode_of_each_layer_is_read_from_the_call(inside):
    off = inside("keras", described, "dropout_off")
    assert (off.stuck_off, off.stuck_on, off.model.layers[2].held) == (("drop",), (), True)
    assert inside("keras", described, "dropout_on").stuck_on == ("always",)
    assert "training=False" in inside("keras", described, "overridden").notes[0]


def test_penalties_constraints_and_augmentation_are_named(inside):
    augmentation = {each.layer: each.what for each in inside("keras", described, "augmented").extras}
    assert augmentation["turn"] == "it augments the images with RandomRotation"
    penalized = inside("keras", described, "penalized")
    assert not penalized.obstacles
    assert "kernel has the penalty" in inside("keras", read_file, KERAS_2 / "2.1-images.h5")[0].extras[0].what
    assert [each.what for each in penalized.extras] == [
        "its kernel has the constraint MaxNorm(max_value=2, axis=0)",
        "its output has the penalty L2(l2=0.01)",
    ]


@pytest.mark.parametrize(
    "name",
    [
        *("subclass", "by_hand", "functions_of_tf", "lambdas", "dropout_twice", "dense_twice", "skip_over_dropout"),
        *("bytes", "by_name", "channels_first", "partly_frozen", "strided_point", "augmented"),
    ],
)
def test_unusual_models_are_proven(name, thorough):
    for target in ("keras", "torch", "mxnet") if thorough else ("keras",):
        assert not unproven(dropbench.port(source(name), target, target))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("softmax_for_one_row", "other layers"),
        ("branching", "takes a branch"),
        ("own_weight", "Mul with a weight"),
        ("own_noise", "a random draw"),
        ("other_formula", "a Standardized"),
        ("norm_twice", "used twice"),
        ("norm_stays_on", "at inference too"),
        ("bilinear", "interpolation='bilinear'"),
        ("half", "mixed_float16"),
        ("masked", "given a mask"),
        ("stopped", "StopGradient"),
        ("over_rows", "the batch's axis"),
        ("many", "(?s)'late'.*'up'.*'memory'.*'last_softsign'"),
    ],
)
def test_what_the_graph_cannot_hold_is_refused_by_name(name, words):
    with pytest.raises(UsageError, match=words):
        dropbench.port(source(name), "torch", "port")
    assert not Path("port").exists()


def save_and_read(seed, folder):
    """A random model's outputs, and those of each kind of file that Keras 3 writes for it."""
    import keras
    from models.in_keras import random_model

    model, shapes = random_model(seed)
    x = [
        np.random.default_rng(0).uniform(0, 3, (2, *shape)).astype(each.dtype)
        for shape, each in zip(shapes, model.inputs, strict=True)
    ]
    (folder / "model.json").write_text(model.to_json())
    model.save_weights(folder / "model.weights.h5")
    found = [read_file(folder / "model.json", x, folder / "model.weights.h5")]
    for name in ("model.keras", "model.h5"):
        model.save(folder / name)
        found.append(read_file(folder / name, x))
    expected = np.concatenate(keras.tree.flatten(model(x if x[1:] else x[0])), 1)
    return expected, len(model.trainable_weights), [(outputs, len(network.model.trained)) for network, outputs in found]


def test_the_files_of_keras_3_give_what_the_model_gave(inside, tmp_path, thorough):
    for seed in range(40 if thorough else 2):
        expected, trained, found = inside("keras", save_and_read, seed, tmp_path)
        for outputs, count in found:
            np.testing.assert_allclose(outputs, expected, rtol=1e-6)
            assert count == trained


def save_odd(name, path):
    from models.odd_keras import built

    model = built(name)
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return np.array(model(np.ones((1, 6), "float32")))


def test_functions_of_tensorflow_are_read_from_a_file(inside, tmp_path):
    expected = inside("keras", save_odd, "functions_of_tf", path := tmp_path / "model.keras")
    network, outputs = inside("keras", read_file, path, [np.ones((1, 6), "float32")])
    assert [layer.kind for layer in network.model.layers] == ["dense", "relu", "dense", "softmax"]
    np.testing.assert_array_equal(outputs, expected)


def test_a_class_takes_its_weights_from_a_file(inside, tmp_path):
    expected = inside("keras", save_odd, "subclass", weights := tmp_path / "net.weights.h5")
    Path("net.py").write_text("import keras\nfrom models.odd_keras import Net\n")
    with pytest.raises(UsageError, match="--input-shape"):
        dropbench.port("net.py:Net", "torch", "port", weights=weights)
    assert not unproven(dropbench.port("net.py:Net", "torch", "port", weights=weights, input_shape=(6,)))
    outputs, _ = inside("torch", run_in_torch, tmp_path / "port", [np.ones((1, 6), "float32")])
    np.testing.assert_allclose(outputs, expected, rtol=1e-5)


def test_weights_that_leave_out_a_layer_are_refused(inside, tmp_path):
    inside("keras", save_odd, "subclass", weights := tmp_path / "net.weights.h5")
    with h5py.File(weights, "r+") as file:
        del file["last"]
    with pytest.raises(UsageError, match=r"net\.weights\.h5"):
        dropbench.port(source("subclass"), "torch", "port", weights=weights)


def with_old_weights(names, x):
    """The architecture of partly_frozen.h5 with nothing frozen, which Keras itself would load wrongly."""
    import keras

    from dropbench.adapters.keras import reader

    first, second = (keras.layers.Dense(4, kind, name=name) for kind, name in zip(("relu", "tanh"), names, strict=True))
    model = keras.Sequential([keras.Input((4,)), keras.Sequential([first, second]), keras.layers.Dense(2)])
    original = reader.wrap(model, KERAS_2 / "partly_frozen.h5")
    original.describe(None)
    return original.outputs(x)[0]


def test_old_weights_alone_are_matched_by_name_or_refused(inside):
    x, y = recorded("partly_frozen.h5")
    np.testing.assert_allclose(inside("keras", with_old_weights, ("first", "second"), x), y, rtol=1e-5)
    with pytest.raises(UsageError, match="do not say which of its layers"):
        inside("keras", with_old_weights, ("one", "other"), x)


def twins():
    """Two live models with the same weights and seeds."""
    import keras
    from models.odd_keras import built

    for _ in range(2):
        keras.utils.set_random_seed(0)
        yield built("subclass")


def variables_after_reading(folder):
    """Of a model that was read with other weights and traced in training, and of one that was left alone."""
    from dropbench.adapters.keras import reader

    model, other = twins()
    other.last.bias.assign([1, 2, 3])
    other.save_weights(folder / "other.weights.h5")
    original = reader.wrap(model, folder / "other.weights.h5")
    bias = original.describe(None).weights["4.bias"]
    original.trace([np.ones((4, 6), "float32")], [np.ones((4, 3), "float32")])
    return bias, *([np.array(variable) for variable in each.variables] for each in (model, next(twins())))


def test_reading_leaves_a_live_model_as_it_was(inside, tmp_path):
    bias, read, left_alone = inside("keras", variables_after_reading, tmp_path)
    assert bias.tolist() == [1, 2, 3]
    np.testing.assert_equal(read, left_alone)


def read_unbuilt():
    from models.odd_keras import Net

    from dropbench.adapters.keras import reader

    reader.wrap(Net(), None).describe([(6,)])


def test_a_live_model_is_not_built_behind_its_owner(inside):
    with pytest.raises(UsageError, match="call it once"):
        inside("keras", read_unbuilt)


def with_and_without_recorder():
    from dropbench.adapters.keras.recorder import record

    x, (model, twin) = np.arange(12, dtype="float32").reshape(2, 6), twins()
    results = record(model, lambda: model(x, training=True)).result, twin(x, training=True)
    return [list(map(np.array, [result, *each.variables])) for result, each in zip(results, (model, twin), strict=True)]


def test_recording_changes_nothing_in_a_call(inside):
    np.testing.assert_equal(*inside("keras", with_and_without_recorder))


def save_with_code(folder):
    import keras

    marker = str(folder / "ran")
    layers = [keras.layers.Lambda(lambda x, path=marker: open(path, "w").close() or x, name="mine")]
    model = keras.Sequential([keras.Input((3, 2)), *layers, keras.layers.LSTM(2, name="memory")])
    model.save(folder / "lambda.h5")
    model.save(folder / "lambda.keras")
    Path(marker).unlink()


def test_stored_code_is_refused_with_every_other_obstacle(inside, tmp_path):
    inside("keras", save_with_code, tmp_path)
    for name in ("lambda.h5", "lambda.keras"):
        with pytest.raises(UsageError, match=r"(?s)'mine': it is a Lambda.*'memory': it is an LSTM"):
            dropbench.port(name, "torch", "port")
    assert not Path("ran").exists()


@pytest.mark.parametrize("key", ["activation", "kernel_initializer", "kernel_regularizer", "lora_rank"])
def test_a_file_cannot_import_a_module(inside, tmp_path, key):
    inside("keras", save_odd, "bytes", tmp_path / "plain.keras")
    Path("planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    with zipfile.ZipFile("plain.keras") as plain, zipfile.ZipFile("model.keras", "w") as changed:
        config = json.loads(plain.read("config.json"))
        config["config"]["layers"][1]["config"][key] = {"module": "planted", "class_name": "function", "config": "own"}
        for name in plain.namelist():
            changed.writestr(name, json.dumps(config) if name == "config.json" else plain.read(name))
    assert not inside("keras", imports_planted, tmp_path)


def imports_planted(folder):
    import sys
    from contextlib import suppress
    from unittest.mock import patch

    with patch.object(sys, "path", [str(folder), *sys.path]), suppress(UsageError):
        read_file(folder / "model.keras")
    return (folder / "ran").exists()


def test_bad_files_get_their_cause(tmp_path):
    Path("cut.h5").write_bytes((KERAS_2 / "nested.h5").read_bytes()[:5000])
    Path("cut.keras").write_bytes((KERAS_2 / "nested.keras").read_bytes()[:5000])
    edited("2.1-images.h5", tmp_path / "theano.h5", dict, backend="theano")
    edited("2.1-images.h5", tmp_path / "first.h5", dict, keras_version="1.2.2")
    for name, words in {
        "cut.h5": "truncated",
        "cut.keras": "truncated",
        "theano.h5": "Theano",
        "first.h5": "1.2.2",
    }.items():
        with pytest.raises(UsageError, match=words):
            dropbench.port(name, "torch", "port")
    with pytest.raises(UsageError, match="do not fit the model"):
        dropbench.port(KERAS_2 / "called_off.h5", "torch", "port", weights=KERAS_2 / "partly_frozen.h5")


IN_TORCH = """
import numpy as np, torch

def load(first):
    kernel, bias = np.load({path!r}).values()
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 3))
    weight = kernel.reshape(2, 2, 3, 3).transpose(3, 2, 0, 1).reshape(3, 12) if first else kernel.T
    model[1].weight.data, model[1].bias.data = torch.tensor(weight.copy()), torch.tensor(bias)
    return model
"""


def save_for_images(folder):
    import keras
    from models.odd_keras import around

    model = around(lambda x: keras.layers.Dense(3)(keras.layers.Flatten()(x)), (2, 2, 3))
    model.save(folder / "images.keras")
    np.savez(folder / "images.npz", *model.get_weights())


def test_compare_says_for_which_layout_two_models_are_the_same(inside, tmp_path):
    inside("keras", save_for_images, tmp_path)
    Path("net.py").write_text(IN_TORCH.format(path=str(tmp_path / "images.npz")))
    for first, shape in ((True, "3, 2, 2"), (False, "2, 2, 3")):
        results = dropbench.compare("images.keras", f"net.py:load({first})")
        assert not unproven(results)
        assert f"({shape}), and the verdict holds for that layout alone" in " ".join(results.checks.cause)


def written_and_read(network, folder):
    from dropbench.adapters.keras import reader, writer
    from dropbench.execution.job import run_file

    text = writer.source(network)
    writer.save(written := run_file("written", str(folder / "model.py"), text), network)
    return text, reader.wrap(written.load(), None).describe(None)


def network_of(shape, layers):
    """From (name, fields, the names of its inputs), with random weights."""
    graph, random = Graph(), np.random.default_rng(0)
    places = {"image": graph.input("image", shape)}
    for name, fields, inputs in layers:
        layer, sources = operation(fields), [places[each] for each in inputs]
        shapes = layer.weight_shapes(graph.shapes[sources[0]])
        weights = {role: random.random(size, "float32") for role, size in shapes.items()}
        places[name] = graph.add(name, layer, *sources, **weights)
    return graph.portable([len(layers) - 1])


def assert_reads_back(inside, network, folder):
    text, again = inside("keras", written_and_read, network, folder)
    assert not again.obstacles
    assert not paired(Side("spec", network, True, "numpy"), Side("port", again, True, "keras")).differences
    return text


LAST = {"channels_last": True}


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "max_pool", "kernel": 3, "stride": 2, "padding": 1, "rounding": "up", **LAST},
        {"kind": "average_pool", "kernel": 3, "stride": 2, "padding": 1, **LAST},
        {"kind": "average_pool", "kernel": 3, "stride": 2, "padding": 1, "rounding": "up", **LAST},
        {
            "kind": "average_pool",
            "kernel": 3,
            "stride": 2,
            "padding": 1,
            "rounding": "up",
            "count_padding": True,
            **LAST,
        },
        {"kind": "convolution", "filters": 2, "kernel": 2, "stride": 2, "dilation": 2, "padding": 1, **LAST},
        {"kind": "separable_convolution", "filters": 2, "kernel": 2, "stride": (1, 2), "frozen": ("kernel",), **LAST},
        {"kind": "batch_norm", "frozen": True, **LAST},
        {"kind": "batch_norm", "frozen": True, "held": True, **LAST},
        {"kind": "hard_sigmoid", "alpha": 0.2},
        {"kind": "gaussian_noise", "stddev": 2.5},
        {"kind": "dropout", "rate": 0.5, "shared_along": (0, 2)},
        {"kind": "affine", "times": (1, 2, 3, 4, 5, 6), "plus": 0.5, "axis": 2},
        {"kind": "log_softmax", "axis": 1},
    ],
    ids=lambda fields: fields["kind"],
)
def test_what_keras_lacks_is_composed_and_reads_back(inside, tmp_path, fields):
    assert_reads_back(inside, network_of((8, 6, 2), [("layer", fields, ["image"])]), tmp_path)


def test_a_repeated_block_is_written_once(inside, tmp_path):
    layers, before = [], "image"
    for block, filters in (("stage_1", 3), ("stage_2", 5), ("stage_3", 3)):
        layers += [
            (f"{block}_wide", {"kind": "convolution", "filters": filters, "kernel": 1, **LAST}, [before]),
            (f"{block}_narrow", {"kind": "convolution", "filters": 2, "kernel": 1, **LAST}, [f"{block}_wide"]),
            (f"sum_{filters}{block}", {"kind": "add"}, [f"{block}_narrow", before]),
            (before := f"{block}_relu", {"kind": "relu"}, [f"sum_{filters}{block}"]),
        ]
    text = assert_reads_back(inside, network_of((4, 4, 2), layers), tmp_path)
    assert text.count("layers.Conv2D") == 2
    assert 'x = residual_block(x, filters=5, name="stage_2")' in text


def save_application(name, size, path):
    """Its outputs, with statistics near those of its own values, as training would leave them."""
    import keras
    from models.in_keras import randomized

    model = randomized(getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), classes=10))
    x = np.random.default_rng(0).standard_normal((8, size, size, 3), "float32")
    norms = {layer: layer.momentum for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)}
    for layer in norms:
        layer.momentum = 0.1
    model(x, training=True)
    for layer, momentum in norms.items():
        layer.momentum = momentum
    model.save(path)
    return x, np.array(model(x))


@pytest.mark.parametrize(("name", "size"), [("Xception", 71), ("ResNet50", 64), ("MobileNetV2", 64)])
def test_applications_port_to_pytorch(inside, tmp_path, thorough, name, size):
    if not thorough:
        pytest.skip("give --thorough")
    x, expected = inside("keras", save_application, name, size, tmp_path / "model.keras")
    results = dropbench.port("model.keras", "torch", "port")
    assert (results.verdict, unproven(results)) == ("proven", {})
    assert expected.std(0).min() > 1e-3  # the outputs depend on the input
    np.testing.assert_allclose(inside("torch", run_in_torch, tmp_path / "port", [x])[0], expected, atol=1e-4)
