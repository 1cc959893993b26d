"""Keras 2 and 3 files. Their layers are checked against a list before Keras reads them, so no stored code can run."""

import io
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import keras

from dropbench.errors import UsageError, brief
from dropbench.porting.portable import refuse

CONTAINERS = ("Sequential", "Functional", "Model")
LAYERS = (
    *("InputLayer", "Dense", "Dropout", "BatchNormalization", "Flatten", "Identity"),
    *("Activation", "ReLU", "LeakyReLU", "Softmax"),
)
FUNCTIONS = ("linear", "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "softmax", "log_softmax")


def load_file(path: Path) -> tuple[keras.Model, list[str]]:
    """The model, and the dropout layers that Keras 2 was told to keep off. Keras 3 overrides such a call."""
    try:
        config = _config(path)
        for layer in _layers(config):
            _check(layer)
        stuck_off = [
            layer["config"]["name"]
            for layer in _layers(config)
            for node in layer.get("inbound_nodes", ())
            if layer["class_name"] == "Dropout" and isinstance(node, list) and node[0][-1] == {"training": False}
        ]
        _count_calls_from_zero(config)
        return _model(path, config), stuck_off
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"it is truncated, or is not a Keras model: {brief(error)}") from None


def _config(path: Path) -> dict:
    if not h5py.is_hdf5(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise UsageError("it holds weights at most, and no architecture; give the file that model.save() writes")
        return json.loads(file.attrs["model_config"])


def _children(container: dict) -> list[dict]:
    settings = container["config"]
    return settings if isinstance(settings, list) else settings["layers"]


def _layers(config: dict) -> Iterator[dict]:
    if config["class_name"] not in CONTAINERS:
        yield config
        return
    for layer in _children(config):
        yield from _layers(layer)


def _count_calls_from_zero(container: dict) -> None:
    """Keras 2 numbers the calls of a nested model from 1. Keras 3 allows for that only at a functional output."""
    nested = {layer["config"].get("name"): layer for layer in _children(container) if layer["class_name"] in CONTAINERS}
    for model in nested.values():
        _count_calls_from_zero(model)
    calls = [call for layer in _children(container) for call in layer.get("inbound_nodes", ())]
    if not nested or not calls or not isinstance(calls[0], list):  # Keras 3 writes a call as a dict
        return
    sequential = [name for name, model in nested.items() if model["class_name"] == "Sequential"]
    outputs = [output for output in container["config"]["output_layers"] if output[0] in sequential]
    for source in (*outputs, *(source for call in calls for source in call if source[0] in nested)):
        source[1] = max(0, source[1] - 1)


def _check(layer: dict) -> None:
    kind, settings = layer["class_name"], layer["config"]
    name, activation = settings.get("name", kind), settings.get("activation", "linear")
    if kind not in LAYERS:
        refuse(name, f"it is a {kind}")
    if isinstance(activation, dict) and activation.get("class_name") in LAYERS:
        _check(activation)
    elif activation not in FUNCTIONS:
        refuse(name, f"its activation is {activation if isinstance(activation, str) else 'custom code'}")
    if '"__lambda__"' in json.dumps(layer):
        refuse(name, "it holds code")


def _model(path: Path, config: dict) -> keras.Model:
    if h5py.is_hdf5(path):
        with TemporaryDirectory() as folder:  # Keras goes by the name, and older versions wrote HDF5 under any
            copy = shutil.copyfile(path, Path(folder, "model.h5"))
            with h5py.File(copy, "r+") as file:
                file.attrs["model_config"] = json.dumps(config)
            return keras.saving.load_model(copy, compile=False, safe_mode=True)
    with zipfile.ZipFile(path) as archive:
        if not json.loads(archive.read("metadata.json"))["keras_version"].startswith("2."):
            return keras.saving.load_model(path, compile=False, safe_mode=True)
        model = keras.saving.deserialize_keras_object(_upgraded(config), safe_mode=True)
        with h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
            _assign(model, file)
    return model


def _upgraded(config: dict) -> dict:
    """A Keras 2 layer or model in Keras 3's terms."""
    kind, settings = config["class_name"], dict(config["config"])
    if kind in CONTAINERS:
        settings["layers"] = list(map(_upgraded, settings["layers"]))
    elif kind == "InputLayer":
        settings = {"name": settings["name"], "batch_shape": settings["batch_input_shape"], "dtype": settings["dtype"]}
    elif kind == "BatchNormalization":
        (settings["axis"],) = settings["axis"]
    settings.pop("batch_input_shape", None)
    module = {"Sequential": "keras", "Functional": "keras.src.models.functional"}.get(kind, "keras.layers")
    kept = {key: config[key] for key in ("name", "inbound_nodes") if key in config}
    return kept | {"class_name": kind, "module": module, "registered_name": kind, "config": settings}


def _assign(model: keras.Model, group: Any) -> None:
    """Keras 2 names a layer's weights after its class, and numbers those of one class in rising order."""
    stored = group["layers" if "layers" in group else "_layer_checkpoint_dependencies"]
    names = sorted(stored, key=lambda name: int(re.sub(r"\D", "", name) or 0))
    for layer in (layer for layer in model.layers if layer.weights):
        name = next(name for name in names if re.sub(r"[_\d]", "", name) == type(layer).__name__.lower())
        names.remove(name)
        if isinstance(layer, keras.Model):
            _assign(layer, stored[name])
        else:
            layer.set_weights([stored[name]["vars"][str(place)][()] for place in range(len(stored[name]["vars"]))])
