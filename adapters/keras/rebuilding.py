"""A model of Keras 2, built again from Keras 3's layers so that it computes what it did."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from dropbench.errors import UsageError, brief

from .configs import FUNCTIONAL, FUNCTIONS, SEQUENTIAL, WRAPPED_FUNCTIONS
from .layers import WideGaussianNoise

CONSTANT = "_CONSTANT_VALUE"


class Part(NamedTuple):
    """A layer or model under the name that its weights are stored by."""

    name: str
    layer: Any
    parts: tuple["Part", ...] = ()  # in the order of the file

    @classmethod
    def of(cls, layer: Any) -> "Part":
        inner = layer._flatten_layers(include_self=False, recursive=False) if is_composite(layer) else ()
        return cls(layer.name, layer, tuple(map(cls.of, inner)))

    def leaves(self) -> Iterator["Part"]:
        """The layers that have weights."""
        if self.layer.weights and not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()


def is_composite(layer: Any) -> bool:
    """Whether all its weights are those of the layers in it."""
    own = layer._trainable_variables or layer._non_trainable_variables
    return isinstance(layer, keras.Model) or not (own or type(layer).__module__.startswith("keras."))


class InMode(keras.Layer):
    """A call with `training=`. Keras 2 keeps to that, and Keras 3 overrides it with the whole model's mode."""

    def __init__(self, layer: keras.Layer, training: bool) -> None:
        super().__init__()
        self.layer, self.training, self.built = layer, training, True

    def call(self, inputs: Any) -> Any:
        return self.layer(inputs, training=self.training)

    def compute_output_spec(self, inputs: Any) -> Any:
        return self.layer(inputs)


class TensorFunction(keras.Layer):
    """One of TensorFlow's functions between layers."""

    def __init__(self, name: str, function: str, constants: dict[str, Any]) -> None:
        super().__init__(name=name, autocast=False)
        self.function, self.constants = FUNCTIONS[function], constants

    def applied(self, first: Any, options: dict[str, Any]) -> Any:
        arguments = list(first) if self.constants or (isinstance(first, list) and not options) else [first]
        for place in sorted(self.constants, key=int):
            arguments.insert(int(place), self.constants[place])
        self.given = Given((arguments, options))
        return self([each for each in keras.tree.flatten(self.given.all) if isinstance(each, keras.KerasTensor)])

    def call(self, inputs: list[Any]) -> Any:
        tensors = iter(inputs)
        arguments, options = keras.tree.map_structure(
            lambda each: next(tensors) if isinstance(each, keras.KerasTensor) else each, self.given.all
        )
        return self.function(*arguments, **options)


class Given:
    """Keeps a call's arguments from Keras's tracking of a layer's attributes."""

    def __init__(self, arguments: Any) -> None:
        self.all = arguments


def _is_reference(value: Any) -> bool:
    """[layer, call, output] and perhaps the call's options."""
    return isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str) and isinstance(value[1], int)


def _references(value: Any) -> Iterator[list]:
    if _is_reference(value):
        yield value
        yield from _references(value[3:])
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _references(each)


def _alone(values: Any) -> Any:
    return values[0] if isinstance(values, list) and len(values) == 1 else values


class Rebuilding:
    def __init__(self) -> None:
        self.shared: dict[int, Part] = {}

    def part(self, config: dict) -> Part:
        if (known := self.shared.get(config.get("shared_object_id", -1))) is not None:
            return known
        kind, settings = config["class_name"], config["config"]
        name = config.get("name") or settings.get("name") or kind.lower()
        own = settings | {"name": name.replace("/", "_")}  # which Keras 3 does not allow
        if kind in (SEQUENTIAL, FUNCTIONAL):
            parts = tuple(map(self.part, settings["layers"]))
            part = Part(name, (_sequential if kind == SEQUENTIAL else _functional)(own, parts), parts)
        elif kind in WRAPPED_FUNCTIONS:
            part = Part(name, TensorFunction(**own))
        else:
            part = Part(name, _layer(config, own))
        if "shared_object_id" in config:
            self.shared[config["shared_object_id"]] = part
        return part


def freeze(part: Part, config: dict) -> None:
    """In Keras 2 nothing in a frozen model trains, whatever its layers say."""
    if not config["config"].get("trainable", True):
        for variable in part.layer.weights:
            variable.trainable = False
    for inner, its_config in zip(part.parts, config["config"].get("layers", ()), strict=True):
        freeze(inner, its_config)


def _layer(config: dict, settings: dict) -> keras.Layer:
    own = {key: value for key, value in settings.items() if key not in ("batch_input_shape", "trainable")}
    if config["class_name"] == "Embedding":
        own.pop("dtype", None)  # early versions give that of the codes
    try:
        kind = getattr(keras.layers, config["class_name"])
        layer = (WideGaussianNoise if kind is keras.layers.GaussianNoise else kind).from_config(own)
    except (TypeError, ValueError) as error:
        cause = brief(error.__context__ or error)
        raise UsageError(f"Keras 3 cannot build the layer {settings['name']!r}: {cause}") from None
    layer.trainable = settings.get("trainable", True)
    return layer


def _sequential(settings: dict, parts: tuple[Part, ...]) -> keras.Model:
    layers, first = [part.layer for part in parts], settings["layers"][0]["config"]
    shape = first.get("batch_input_shape") or settings.get("build_input_shape")
    if shape and not isinstance(layers[0], keras.layers.InputLayer):
        layers.insert(0, keras.Input(batch_shape=shape, name="input"))
    return keras.Sequential(layers, name=settings["name"])


def _functional(settings: dict, parts: tuple[Part, ...]) -> keras.Model:
    layers = {part.name: part.layer for part in parts}
    calls = {part.name: config["inbound_nodes"] for part, config in zip(parts, settings["layers"], strict=True)}
    # A nested model's calls are counted from 0 or from 1, by its kind and the version. Every call is used.
    counted: dict[str, set[int]] = defaultdict(set)
    for name, number, *_ in _references([*calls.values(), settings["output_layers"]]):
        counted[name].add(number)
    outputs = {(name, 0): [layer.output] for name, layer in layers.items() if not calls[name]}

    def key(reference: list) -> tuple[str, int]:
        return reference[0], reference[1] - min(counted.get(reference[0], [0]))

    def resolved(value: Any) -> Any:
        if _is_reference(value):
            return value[2] if value[0] == CONSTANT else outputs[key(value)][value[2]]
        if isinstance(value, dict):
            return {name: resolved(each) for name, each in value.items()}
        return list(map(resolved, value)) if isinstance(value, list) else value

    waiting = {(name, number): call for name, own in calls.items() for number, call in enumerate(own)}
    while waiting:
        before = len(waiting)
        for (name, number), call in list(waiting.items()):
            references = list(_references(call))
            if all(each[0] == CONSTANT or key(each) in outputs for each in references):
                options = resolved(references[0][3]) if references[0][3:] else {}
                outputs[name, number] = keras.tree.flatten(_called(layers[name], _alone(resolved(call)), options))
                del waiting[name, number]
        if len(waiting) == before:
            raise ValueError(f"the input of the layer {next(iter(waiting))[0]!r} is missing")
    ends = (_alone(resolved(settings[end])) for end in ("input_layers", "output_layers"))
    return keras.Model(*ends, name=settings["name"])


def _called(layer: keras.Layer, inputs: Any, options: dict[str, Any]) -> Any:
    options = {key: value for key, value in options.items() if value is not None}
    if isinstance(layer, TensorFunction):
        return layer.applied(inputs, {key: value for key, value in options.items() if key != "name"})
    if "training" in options:
        return InMode(layer, bool(options.pop("training")))(inputs, **options)
    return layer(inputs, **options)
