"""Keras's files, from version 2.1: `.keras`, HDF5 under any name, and `to_json()` with its weights."""

import json
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import h5py
import keras
import numpy as np
from keras.src.saving.serialization_lib import ObjectSharingScope

from dropbench.errors import UsageError, brief
from dropbench.porting.portable import MOST_WEIGHTS, Remark, check_size

from .configs import Vetting
from .rebuilding import Part, Rebuilding, freeze
from .weights import attribute, count_weights, is_by_name, load_by_class, load_by_name

WEIGHTS = "model.weights.h5"  # in a .keras file
MOST_BYTES = MOST_WEIGHTS * 4 * 4  # in float32, beside an optimizer's state


class Stored(NamedTuple):
    model: keras.Model
    load: Callable[[], None]  # gives it its weights, once it is built
    keras_2: bool
    extras: list[Remark]


class Header(NamedTuple):
    config: dict
    version: str
    backend: str = "tensorflow"


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{what}: {brief(error)}") from None


def load_model(path: Path, weights: Path | None) -> Stored:
    with _explained("it is truncated, or is not a Keras model"):
        header = _header(path)
        if header.version.startswith(("0.", "1.")):
            raise UsageError(f"it is from Keras {header.version}; load it in Keras 2, and save it again")
        vetting = Vetting(header.version, header.backend)
        config = vetting.vetted(header.config)
    architecture_alone = not (h5py.is_hdf5(path) or zipfile.is_zipfile(path))
    if architecture_alone and not weights:
        raise UsageError("it holds the architecture, and no weights; give those with --weights")
    with _explained("Keras cannot build it"):
        if vetting.keras_2:
            freeze(part := Rebuilding().part(config), config)
        else:
            with ObjectSharingScope():
                part = Part.of(keras.saving.deserialize_keras_object(config, safe_mode=True))
    load = partial(_load, part, weights or path, own_file=architecture_alone or not weights)
    return Stored(part.layer, load, vetting.keras_2, vetting.extras)


def load_weights(model: keras.Layer, path: Path) -> None:
    _load(Part.of(model), path, own_file=False)


def _header(path: Path) -> Header:
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if "model_config" not in file.attrs:
                advice = "give the model as file.py:name or as the .json of to_json(), and this file with --weights"
                raise UsageError(f"it holds weights, but not the architecture; {advice}")
            check_size(weights=count_weights(file.get("model_weights", file)))
            config = json.loads(attribute(file, "model_config"))
            return Header(config, attribute(file, "keras_version"), attribute(file, "backend"))
    if path.suffix.lower() == ".json":
        config = json.loads(path.read_bytes())
        return Header(config, config.get("keras_version", "3"), config.get("backend", ""))
    with zipfile.ZipFile(path) as archive:
        _check_members(archive)
        return Header(json.loads(archive.read("config.json")), _version(archive))


def _check_members(archive: zipfile.ZipFile) -> None:
    if (size := sum(member.file_size for member in archive.infolist())) > MOST_BYTES:
        raise UsageError(f"it holds {size:,} bytes, and the limit is {MOST_BYTES:,}; take a part of it at a time")


def _version(archive: zipfile.ZipFile) -> str:
    return json.loads(archive.read("metadata.json"))["keras_version"]


def _load(model: Part, path: Path, own_file: bool) -> None:
    """Keras passes over some weights that a file lacks, so all are marked first."""
    variables = [variable for variable in model.layer.weights if "float" in variable.dtype]
    for variable in variables:
        variable.assign(np.full(variable.shape, np.nan))
    _assign(model, path, own_file)
    if lacking := [variable.path for variable in variables if np.isnan(variable).any()]:
        raise UsageError(
            f"{path.name} has no values, or NaN, for {lacking[0]}; give this model's weights, or earlier ones"
        )


def _assign(model: Part, path: Path, own_file: bool) -> None:
    with _explained(f"the weights in {path.name} do not fit the model"), TemporaryDirectory() as folder:
        stored, keras_2 = Path(folder, WEIGHTS), False  # Keras goes by the file's name, and users give any
        if h5py.is_hdf5(path):
            shutil.copyfile(path, stored)
        else:
            with zipfile.ZipFile(path) as archive:
                _check_members(archive)
                archive.extract(WEIGHTS, folder)
                keras_2 = _version(archive).startswith("2.")
        with h5py.File(stored, "r") as file:
            if is_by_name(file):
                return load_by_name(model, file, own_file)
            if keras_2 or "_layer_checkpoint_dependencies" in file:
                return load_by_class(model, file)
        keras.saving.load_weights(model.layer, stored)
