"""Weights in Keras's HDF5 layouts, matched to layers by name.

Their order cannot be trusted: a nested model's trainable weights are stored first, whichever layers have them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
import numpy as np

from dropbench.network import Array

from .rebuilding import Part

NUMBER = re.compile(r"_(\d+)$")
Stored = dict[str, Array]  # in the file's order


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def attribute(group: h5py.Group, name: str) -> str:
    return _text(group.attrs.get(name, ""))


def _names(group: h5py.Group, key: str) -> list[str]:
    """A long list is stored in numbered pieces."""
    pieces = [name for name in group.attrs if re.fullmatch(rf"{key}\d*", name)]
    pieces.sort(key=lambda name: (len(name), name))
    return [_text(name) for piece in pieces for name in group.attrs[piece]]


def _array(dataset: h5py.Dataset) -> Array:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} points to another file")
    return np.asarray(dataset)


def _datasets(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """By path. Links to other files are not followed. Keras 2 wrote paths with backslashes on Windows."""
    found: dict[str, Any] = {}
    group.visititems(lambda path, item: found.update({path.replace("\\", "/"): item}))
    return {path: item for path, item in found.items() if isinstance(item, h5py.Dataset)}


def count_weights(group: h5py.Group) -> int:
    return sum(dataset.size for dataset in _datasets(group).values())


def is_by_name(file: h5py.File) -> bool:
    """Whether it has the layout of `.h5` files, and not that of `.keras` and `.weights.h5`."""
    return "model_weights" in file or bool(_names(file, "layer_names"))


def load_by_name(model: Part, file: h5py.File, own_file: bool) -> None:
    """`own_file` says that the architecture was saved with these weights, and so has the same names."""
    root = file.get("model_weights", file)
    datasets, groups = _datasets(root), {}
    for name in _names(root, "layer_names"):
        if paths := _names(root[name], "weight_names"):
            groups[name] = {path: _array(datasets[f"{name}/{path}"]) for path in paths}
    parts = [part for part in model.parts if part.layer.weights]
    if len(parts) != len(groups):
        raise ValueError(f"it has weights for {len(groups)} layers, and the model has {len(parts)} layers with weights")
    # Names that Keras numbers depend on what else was built before, so Keras goes by the order of these groups.
    names = [part.name for part in parts] if {part.name for part in parts} == groups.keys() else list(groups)
    for part, name in zip(parts, names, strict=True):
        if not part.parts:
            _assign(part, groups[name])
            continue
        owners: dict[str, Stored] = {}
        for path, array in groups[name].items():
            owners.setdefault(path.rpartition("/")[0], {})[path] = array
        leaves = list({id(leaf.layer): leaf for leaf in part.leaves()}.values())
        for leaf, own in zip(leaves, _matched(part.name, leaves, list(owners), own_file), strict=True):
            _assign(leaf, {path: array for owner in own for path, array in owners[owner].items()})


def _matched(model: str, leaves: Sequence[Part], owners: list[str], own_file: bool) -> list[list[str]]:
    """For each layer, the scopes that its weights are stored under."""

    def lies_in(owner: str, name: str) -> bool:
        return f"/{name}/" in f"/{owner}/"

    exact = [[owner for owner in owners if lies_in(owner, leaf.name)] for leaf in leaves]
    if all(exact) and sorted(owner for own in exact for owner in own) == sorted(owners):
        return exact
    names = [leaf.name for leaf in leaves]
    if own_file:  # TensorFlow 1 numbered a scope again when the model was built a second time
        choices = [
            {each for each in owners if any(f"/{form}".endswith(f"/{name}") for form in (each, _stem(each)))}
            for name in names
        ]
    else:
        ranks = _ranks([owner.rpartition("/")[2] for owner in owners])
        choices = [{owner for owner, its in zip(owners, ranks, strict=True) if its == rank} for rank in _ranks(names)]
    settled: dict[int, str] = {}
    while single := next(((at, own) for at, own in enumerate(choices) if len(own) == 1), None):
        settled[single[0]] = next(iter(single[1]))
        choices = [own - single[1] for own in choices]
    if not len(settled) == len(leaves) == len(owners):
        raise ValueError(f"the names of the weights in {model!r} do not say which of its layers each belongs to")
    return [[settled[at]] for at in range(len(leaves))]


def _stem(name: str) -> str:
    return NUMBER.sub("", name)


def _number(name: str) -> int:
    return int(found[1]) if (found := NUMBER.search(name)) else 0


def _ranks(names: Sequence[str]) -> list[tuple[str, int]]:
    """Each name's stem, and how many of that stem were made before it."""
    return [
        (_stem(name), sum(_stem(each) == _stem(name) and _number(each) < _number(name) for each in names))
        for name in names
    ]


def _assign(part: Part, stored: Stored) -> None:
    """By role if the names allow. Within one of Keras's own layers, the order is always the same."""
    by_role = {_stem(path.rpartition("/")[2].removesuffix(":0")): array for path, array in stored.items()}
    roles = [variable.name for variable in part.layer.weights]
    named = len(by_role) == len(stored) and Counter(roles) == Counter(by_role.keys())
    _set(part, [by_role[role] for role in roles] if named else stored.values())


def _set(part: Part, arrays: Iterable[Array]) -> None:
    arrays, variables = list(arrays), part.layer.weights
    shapes, wanted = [array.shape for array in arrays], [tuple(variable.shape) for variable in variables]
    if shapes != wanted:
        raise ValueError(f"the layer {part.name!r} has weights of the shapes {wanted}, and the file has {shapes}")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
    if hasattr(part.layer, "finalize_state"):  # Normalization computes with copies
        part.layer.finalize_state()


def load_by_class(model: Part, file: h5py.File) -> None:
    """Keras 2's `.keras` names a layer's weights after its class, and numbers those of one class in rising order."""
    _by_class(model, _datasets(file), set())


def _by_class(model: Part, datasets: dict[str, h5py.Dataset], done: set[int]) -> None:
    groups: dict[str, dict[str, h5py.Dataset]] = {}
    for path, dataset in datasets.items():
        if found := re.fullmatch(r"(?:layers|_layer_checkpoint_dependencies)/([^/]+)/(.+)", path):
            groups.setdefault(found[1], {})[found[2]] = dataset
    names = sorted(groups, key=_number)
    for part in model.parts:
        if not part.layer.weights or id(part.layer) in done:
            continue
        done.add(id(part.layer))
        kind = type(part.layer).__name__.lower()
        if (name := next((name for name in names if _stem(name).replace("_", "") == kind), None)) is None:
            raise ValueError(f"it has no weights for the layer {part.name!r}")
        names.remove(name)
        if part.parts:
            _by_class(part, groups[name], done)
        else:  # a bidirectional layer has its forward half first
            paths = sorted(groups[name], key=lambda path: ("backward" in path, len(path), path))
            _set(part, (_array(groups[name][path]) for path in paths))
