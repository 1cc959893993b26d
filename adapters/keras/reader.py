"""A Keras model as an `Original`: it is read by recording real calls."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dropbench.errors import UsageError, brief
from dropbench.network import Array, BatchNorm, Noise, Operation, Shape, Weights, output_of
from dropbench.porting.portable import Original, Portable, Recording, Remark, ShapeNeeded, Traced, check_size

from .files import load_model, load_weights
from .kernels import safe_gradients
from .recorder import by_name, record

MODELS = (keras.Layer,)
ROWS = 3  # of the call in training that is read


class KerasModel(Original):
    def __init__(
        self,
        model: keras.Layer,
        load: Callable[[], None] | None = None,
        inference: bool | None = None,
        extras: Sequence[Remark] = (),
    ) -> None:
        """`load` gives the model its weights once it is built. `inference` is what `training` is then set to."""
        self.model, self.load, self.extras = model, load, tuple(extras)
        self.augmentation = [layer for layer in model._flatten_layers() if _augments(layer)]
        # Keras 3 overrides a layer's own training=True with the mode that the model is given, so none is given.
        # Augmentation, though, is on unless it is told otherwise.
        inference = False if self.augmentation else inference
        self.inference = {} if inference is None else {"training": inference}
        self.loaded: list[tuple[Any, Any]] = []  # variables, and the values that they have in our calls
        self.seeds = np.random.default_rng(0)

    def describe(self, shapes: Sequence[Shape] | None) -> Portable:
        self.stated = _stated_inputs(self.model, len(shapes or ()))
        specs = list(by_name(self.stated)[1].values())
        known = all(None not in spec.shape[1:] for spec in specs if spec.shape)
        if any(spec.dtype == "string" for spec in specs):
            raise UsageError("it takes text; give the part of the model that follows its lookup layers")
        sizes = _row_shapes(specs, shapes)
        check_size(values=sum(map(math.prod, sizes)))

        def zeros(rows: int) -> list[Array]:
            return [np.zeros((rows, *size), spec.dtype) for size, spec in zip(sizes, specs, strict=True)]

        try:
            self._prepare(zeros(1))
            with self._borrowed():
                one_row = self._record(zeros(1), training=False)
            with self._borrowed():
                self.read = self._record(zeros(ROWS), training=True)._replace(result=None, outputs=[], tensors={})
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"it fails on rows of shape {' and '.join(map(str, sizes))}: {brief(error)}") from None
        network, other = self.read.network, one_row.network
        obstacles, places = [*network.obstacles, *other.obstacles], _lined_up(self.read, one_row)
        if places is None and not obstacles:
            what = f"its code runs other layers at inference on one row than in training on {ROWS}"
            obstacles.append(Remark(layer="", what=what))
        names = {
            other.model.layers[own].name: network.model.layers[index].name for index, own in (places or {}).items()
        }
        return network.replace(
            obstacles=tuple(dict.fromkeys(obstacles)),
            extras=(*network.extras, *self.extras, *map(_as_extra, self.augmentation)),
            stuck_on=tuple(names.get(name, name) for name in other.stuck_on),
            notes=(*network.notes, *_overridden(self.model)),
            states_shapes=known and hasattr(self.model, "inputs"),
        )

    def outputs(self, inputs: list[Array]) -> list[Array]:
        with self._borrowed():
            return _arrays(self.model(self._packed(inputs), **self.inference))

    def trace(self, inputs: list[Array], deltas: list[Array] | None) -> Traced:
        model = self.read.network.model
        with self._borrowed(), tf.GradientTape(watch_accessed_variables=deltas is not None) as tape:
            recording = self._record(inputs, deltas is not None, tape)
            if deltas is not None:
                pairs = zip(by_name(recording.result)[1].values(), deltas, strict=True)
                total = sum(
                    tf.reduce_sum(tf.reshape(tf.cast(y, tf.float32), delta.shape) * delta) for y, delta in pairs
                )
        results, places = _arrays(recording.result), _lined_up(self.read, recording)
        if places is None:
            return Traced(results, [None] * len(model.layers), {}, {})
        outputs: list[Array | None] = []
        for index, (source, *_) in enumerate(model.sources):
            passed_on = outputs[source] if source >= 0 else model.split(recording.x)[source]
            outputs.append(recording.outputs[places[index]] if index in places else passed_on)
        after = {id(recording.parameters[name].live): array for name, array in recording.statistics.items()}
        statistics = {name: after[id(self.read.parameters[name].live)] for name in self.read.statistics}
        gradients = {} if deltas is None else self._gradients(tape, total, recording, places)
        return Traced(results, outputs, gradients, statistics)

    def _gradients(self, tape: Any, total: Any, call: Recording, places: dict[int, int]) -> Weights:
        """A value that comes from integers alone is not on the tape, and has no gradient."""
        model = self.read.network.model
        sources = {name: self.read.parameters[name].live.value for name in model.trained}
        shapes = dict(model.shapes)
        for place, own in (places | {place: place for place in model.named_inputs}).items():
            if own in call.tensors and call.tensors[own].dtype == tf.float32:
                sources[output_of(place)] = call.tensors[own]
                shapes[output_of(place)] = (len(call.x), *model.row_shapes[place])
        with safe_gradients():
            found = {name: each for name, each in tape.gradient(total, sources).items() if each is not None}
        unreached = {name: np.zeros(shapes[name], np.float32) for name in model.trained if name not in found}
        return unreached | {name: np.reshape(tf.convert_to_tensor(found[name]), shapes[name]) for name in found}

    def _prepare(self, inputs: list[Array]) -> None:
        model = self.model
        if not model.built:
            if not self.ours:
                raise UsageError("the model is not built, so it has no weights; call it once")
            model(self._packed(inputs), **self.inference)
        check_size(weights=sum(math.prod(variable.shape) for variable in model.weights))
        if self.load:
            with self._borrowed():
                self.load()
                loaded = [(variable, tf.identity(variable.value)) for variable in model.weights]
            self.loaded, self.load = loaded, None

    def _packed(self, inputs: list[Array]) -> Any:
        form, specs = by_name(self.stated)
        tensors = list(map(tf.constant, inputs))
        return {"one": tensors[0], "list": tensors, "dict": dict(zip(specs, tensors, strict=True))}[form]

    def _record(self, inputs: list[Array], training: bool, tape: Any = None) -> Recording:
        given = self._packed(inputs)
        if tape and training:
            tape.watch([each for each in keras.tree.flatten(given) if each.dtype.is_floating])
        call = partial(self.model, given, **({"training": True} if training else self.inference))
        return record(self.model, call, without=self.augmentation)

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        """The model with our weights and with fresh seeds, run eagerly. Then all its variables are as they were."""
        before = [(variable, tf.identity(variable.value)) for variable in self.model.variables]
        eager = tf.config.functions_run_eagerly()
        try:
            tf.config.run_functions_eagerly(True)
            self._assign(self.loaded)
            for layer in self.model._flatten_layers():
                for generator in layer._seed_generators:
                    generator.state.assign([self.seeds.integers(2**30), 0])
            yield
        finally:
            self._assign(before)
            tf.config.run_functions_eagerly(eager)

    def _assign(self, values: list[tuple[Any, Any]]) -> None:
        for variable, value in values:
            variable.value.assign(value, read_value=False)
        for layer in self.model._flatten_layers():
            if isinstance(layer, keras.layers.Normalization):  # it computes with copies
                layer.finalize_state()


def _arrays(result: Any) -> list[Array]:
    return list(map(np.array, by_name(result)[1].values()))


def _augments(layer: keras.Layer) -> bool:
    """Whether it distorts images in training alone. Other frameworks leave that to the script's data loader."""
    of_images = type(layer).__module__.startswith("keras.src.layers.preprocessing.image_preprocessing.random_")
    return of_images and not isinstance(layer, keras.layers.RandomCrop)


def _as_extra(layer: keras.Layer) -> Remark:
    return Remark(layer=layer.name, what=f"it augments the images with {type(layer).__name__}", in_training=True)


def _overridden(model: keras.Layer) -> Iterator[str]:
    """Keras 3 gives each layer of a functional model that model's mode, whatever the layer was called with."""
    for holder in model._flatten_layers():
        for nodes in getattr(holder, "_nodes_by_depth", {}).values():
            for node in nodes:
                follows_mode = isinstance(node.operation, keras.Model | keras.layers.BatchNormalization)
                if follows_mode and node.arguments.kwargs.get("training") is False:
                    yield f"Keras 3 overrides the training=False of {node.operation.name!r}, so it trains like the rest"


def _stated_inputs(model: keras.Layer, count: int) -> Any:
    """The inputs as symbolic tensors, in the form in which the model takes them. An unknown shape is ()."""
    graph = getattr(model, "_functional", None) or model
    if hasattr(graph, "_inputs_struct"):
        stated = graph._inputs_struct
        return stated[0] if isinstance(stated, list | tuple) and len(stated) == 1 else stated
    if model._build_shapes_dict:  # as it was first called
        first = next(iter(model._build_shapes_dict.values()))
        return keras.tree.map_shape_structure(keras.KerasTensor, first)
    return [keras.KerasTensor(())] * count if count > 1 else keras.KerasTensor(())


def _row_shapes(specs: list[Any], given: Sequence[Shape] | None) -> list[Shape]:
    stated = [tuple(spec.shape[1:]) for spec in specs]
    if given is None:
        if any(not spec.shape or None in spec.shape[1:] for spec in specs):
            raise ShapeNeeded(f"it is given as {', '.join(map(str, stated))}" if any(stated) else "")
        return stated
    if len(given) != len(specs):
        raise UsageError(f"it takes {len(specs)} inputs, not {len(given)}")
    return [
        () if spec.shape and not own and shape == (1,) else shape
        for spec, own, shape in zip(specs, stated, given, strict=True)
    ]


def _settings(layer: Operation) -> dict[str, Any]:
    """All that is the same in each mode. A batch norm that is held shows it only in training."""
    return layer.model_dump(exclude={"name", "inputs", "shares", *(["held"] if isinstance(layer, BatchNorm) else [])})


def _lined_up(read: Recording, call: Recording) -> dict[int, int] | None:
    """The place in `call` of each layer that was read, or None if it ran other layers. It may leave out dropout."""
    model, other = read.network.model, call.network.model
    places: dict[int, int] = {}
    values = {place: place for place in model.named_inputs}
    for index, (layer, sources) in enumerate(zip(model.layers, model.sources, strict=True)):
        at, inputs = len(places), tuple(values[source] for source in sources)
        if at < len(other.layers) and other.sources[at] == inputs and _settings(other.layers[at]) == _settings(layer):
            for role in model.weight_shapes(index):
                variable = read.parameters[f"{model.owner(index)}.{role}"].live
                if variable is not call.parameters[f"{other.owner(at)}.{role}"].live:
                    return None
            places[index] = values[index] = at
        elif isinstance(layer, Noise):
            values[index] = inputs[0]
        else:
            return None
    return places if tuple(values[head] for head in model.heads) == other.heads else None


def read(path: Path, weights: Path | None) -> Original:
    stored = load_model(path, weights)
    original = KerasModel(stored.model, stored.load, False if stored.keras_2 else None, stored.extras)
    original.ours = True
    return original


def wrap(model: keras.Layer, weights: Path | None) -> Original:
    if keras.backend.backend() != "tensorflow":
        raise UsageError("a live Keras model must be on TensorFlow; save it as .keras, and give the file")
    return KerasModel(model, partial(load_weights, model, weights) if weights else None)
