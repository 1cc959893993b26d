"""One real call of a Keras model, as a graph with each layer's values."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from pydantic import ValidationError

from dropbench.errors import UsageError
from dropbench.frozen import explain
from dropbench.network import Array, BatchNorm, Noise, Operation, Shape, is_trained
from dropbench.network.operations.arithmetic import Combination
from dropbench.network.operations.arrangement import Arrangement, Reshape
from dropbench.network.operations.dense import Embedding
from dropbench.network.operations.unknown import Unknown
from dropbench.porting.graph import Graph
from dropbench.porting.portable import Form, Parameter, Recording, Slot

from ..readers import Unsupported, require, with_frozen
from .calls import Taps
from .operations import variable_of
from .operations.table import Call, Read, Seen, Values, read_call, row_shape

SHAPE_ALONE = ("Shape", "ShapeN", "Size", "Rank", "OnesLike", "ZerosLike")  # they ignore their input's values
OF_WEIGHTS = ("ReadVariableOp", "ResourceGather")


def record(model: keras.Layer, call: Callable[[], Any], inputs: Any = None, without: Sequence[Any] = ()) -> Recording:
    """`call` runs `model` once, eagerly. `inputs` are needed only if it does so by another way than `model(...)`.

    The layers in `without` are passed over, which is the one way in which a recording can change a call.
    """
    taps = Taps(model, without)
    with taps.active():
        result = call()
    return Reading(taps, inputs if taps.given is None else taps.given, result).recording()


def by_name(values: Any) -> tuple[Form, dict[str, Any]]:
    """A model's inputs or outputs in their order. Only those of a dict have names of their own."""
    form: Form = "dict" if isinstance(values, dict) else "list" if isinstance(values, list | tuple) else "one"
    listed = dict(enumerate([values] if form == "one" else values)) if form != "dict" else values
    if any(not hasattr(each, "shape") for each in listed.values()):
        raise UsageError("the model must take and give tensors: one, or a flat list or dict of them")
    return form, {str(key): each for key, each in listed.items()}


class Reading:
    def __init__(self, taps: Taps, given: Any, result: Any) -> None:
        self.taps, self.result, self.graph, self.values = taps, result, Graph(), Values()
        self.takes, self.inputs = by_name(given)
        self.rows = len(next(iter(self.inputs.values())))
        self.places: dict[int, int] = {}  # by the tensor's id
        self.tensors: dict[int, Any] = {}  # by place
        self.parameters: dict[str, Parameter] = {}
        self.owners: dict[int, int] = {}  # the first place of each variable, by its id

    def recording(self) -> Recording:
        gives, results = by_name(self.result)
        self._add_inputs()
        self._follow_values()
        if any(id(each) not in self.values.flowing for each in results.values()):
            raise UsageError("an output of the model is not computed from its inputs by TensorFlow or Keras")
        for seen, read in self._steps(list(results.values())):
            self._add(seen, read)
        self._add_branches()
        self._add_extras()
        heads = [self.places[id(each)] for each in results.values()]
        names = results if gives == "dict" else [self.graph.names[head] for head in heads]
        slots = [_slot(name, tensor) for name, tensor in zip(names, results.values(), strict=True)]
        network = self.graph.portable(heads, slots, self.takes, gives)
        x = np.concatenate([np.asarray(each, np.float32).reshape(self.rows, -1) for each in self.inputs.values()], 1)
        outputs = [self._array(place) for place in range(len(self.graph.layers))]
        after = {name: np.array(each.live) for name, each in self.parameters.items() if not is_trained(name)}
        return Recording(self.result, network, x, outputs, after, self.parameters, self.tensors)

    def _array(self, place: int) -> Array | None:
        if place not in self.tensors:
            return None
        return np.asarray(self.tensors[place], np.float32).reshape(self.rows, *self.graph.shapes[place])

    def _add_inputs(self) -> None:
        stated = [each.name for each in getattr(self.taps.model, "inputs", None) or ()]
        if self.takes == "dict" or len(stated) != len(self.inputs):
            stated = [key if self.takes == "dict" else "input" for key in self.inputs]
        for name, tensor in zip(stated, self.inputs.values(), strict=True):
            slot = _slot("input" if name.startswith("keras_tensor") else name, tensor)
            place = self.graph.input(slot.name, slot.shape, slot.dtype)
            self.places[id(tensor)], self.tensors[place] = place, tensor
            self.values.flowing.add(id(tensor))

    def _follow_values(self) -> None:
        values = self.values
        for call in self.taps.calls:
            given, made = set(map(id, call.arguments)), list(map(id, call.outputs))
            values.makers |= {each: call for each in made if each not in given and each not in self.places}
            if call.kind in SHAPE_ALONE:
                continue
            if not given.isdisjoint(values.flowing):
                values.flowing.update(made)
            elif not given.isdisjoint(values.varying) or _varies(call):
                values.varying.update(made)

    def _steps(self, results: list[Any]) -> list[tuple[Seen, Read]]:
        """Those on which the results depend, in order. They are read backward, as one may cover those before it."""
        wanted, steps = set(map(id, results)), []
        for call in reversed(self.taps.calls):
            for part, output in reversed(list(enumerate(call.outputs))):
                is_made_here = id(output) in self.values.flowing and self.values.makers.get(id(output)) is call
                if is_made_here and id(output) in wanted:
                    seen = Seen(call, part, self.values)
                    steps.append((seen, read := self._read(seen)))
                    wanted.update(map(id, read.inputs))
        return steps[::-1]

    def _read(self, seen: Seen) -> Read:
        output = seen.call.outputs[seen.part]
        try:
            read = read_call(seen)
            read = read._replace(inputs=read.inputs or seen.inputs)
            self._check(seen, read)
            return read
        except Unsupported as error:
            why = str(error)
        except ValueError as error:
            why = f"that does not fit: {explain(error) if isinstance(error, ValidationError) else error}"
        kind = seen.call.kind
        what = f"TensorFlow's {kind}" if isinstance(kind, str) else with_article(type(seen.layer).__name__)
        shape = row_shape(output) if self._has_rows(output) else (1,)
        return Read([Unknown(what=f"{what} {why}".strip(), shape=shape)], seen.inputs)

    def _has_rows(self, tensor: Any) -> bool:
        return tuple(tensor.shape[:1]) == (self.rows,) and all(tensor.shape)

    def _check(self, seen: Seen, read: Read) -> None:
        output, layer = seen.call.outputs[seen.part], seen.layer
        require(all(map(self._has_rows, [*read.inputs, output])), "that does not keep the rows along the first axis")
        if layer and layer.dtype_policy.name != "float32":
            raise Unsupported(f"that computes in {layer.dtype_policy.name}, not float32")
        if output.dtype != tf.float32 and not all(isinstance(each, Arrangement) for each in read.operations):
            raise Unsupported(f"that computes in {output.dtype.name}, not float32")
        # Multiply finds masks by itself, and the others are given theirs.
        masks = map(keras.src.backend.get_keras_mask, read.inputs if seen.call.kind is keras.layers.Multiply else ())
        require(all(mask is None for mask in (seen.call.options.get("mask"), *masks)), "that is given a mask")
        shapes = list(map(row_shape, read.inputs))
        for operation in read.operations:
            if isinstance(operation, Combination):
                shapes = _of_one_rank(shapes)
            shapes = [operation.output_shape(*shapes)]
        require(shapes == [seen.output_shape], "that changes the shape of its input")

    def _add(self, seen: Seen, read: Read) -> None:
        graph, call, output = self.graph, read.call or seen.call, seen.call.outputs[seen.part]
        sources = [self.places[id(each)] for each in read.inputs]
        for operation in read.operations:
            name = _named(call, operation.kind if not isinstance(operation, Unknown) else str(call.kind).lower())
            if isinstance(operation, Combination):
                sources = self._broadcast(sources)
            if isinstance(operation, Unknown):
                sources = [graph.unknown(name, operation.what, operation.shape, *sources)]
            else:
                sources = [self._add_operation(name, call, operation, sources)]
        self.places[id(output)] = sources[0]
        if read.operations and self._has_rows(output) and (output.dtype.is_floating or output.dtype.is_integer):
            self.tensors[sources[0]] = output

    def _broadcast(self, sources: list[int]) -> list[int]:
        shapes = [self.graph.shapes[source] for source in sources]
        pairs = zip(sources, shapes, _of_one_rank(shapes), strict=True)
        return [at if own == whole else self.graph.add("", Reshape(shape=whole), at) for at, own, whole in pairs]

    def _add_operation(self, name: str, call: Call, operation: Operation, sources: list[int]) -> int:
        graph, acts, training = self.graph, bool(call.options.get("training")), self.taps.training
        shapes = operation.weight_shapes(graph.shapes[sources[0]])
        variables = {role: variable_of(call.layer, role) for role in shapes}
        owners = {self.owners.get(id(variable)) for variable in variables.values()} or {None}
        if what := self._obstacle(operation, owners, sources[0]):
            return graph.unknown(name, what, operation.output_shape(graph.shapes[sources[0]]), *sources)
        trains = {role: each.trainable and self.taps.model.trainable for role, each in variables.items()}
        changes: dict[str, Any] = {}
        if isinstance(operation, BatchNorm) and training and not acts:
            changes["held"] = True
        if (owner := owners.pop()) is not None:
            changes["shares"], variables = graph.names[owner], {}
        weights = {role: np.reshape(call.before.get(id(each), each), shapes[role]) for role, each in variables.items()}
        place = graph.add(name, with_frozen(operation, trains).replace(**changes), *sources, **weights)
        for role, variable in variables.items():
            self.owners[id(variable)] = place
            self.parameters[f"{place}.{role}"] = Parameter(variable, partial(_reshaped, shapes[role]))
        if isinstance(operation, Noise) and acts != training:
            (graph.stuck_on if acts else graph.stuck_off).append(graph.names[place])
        if isinstance(operation, BatchNorm) and acts and not training and not operation.held:
            graph.obstacle(graph.names[place], "it uses the batch's statistics at inference too")
        return place

    def _obstacle(self, operation: Operation, owners: set[int | None], source: int) -> str:
        if len(owners) > 1:
            return "a layer that shares only some of its weights"
        if owners != {None} and isinstance(operation, BatchNorm):
            return "a batch norm that is used twice"
        while source >= 0 and isinstance(self.graph.layers[source], Arrangement):
            source = self.graph.sources[source][0]
        return "an Embedding of computed values" if isinstance(operation, Embedding) and source >= 0 else ""

    def _add_branches(self) -> None:
        """A single number that no operation or loss takes can only have gone to Python, which may act on it."""
        taken = {id(each) for call in self.taps.calls for each in call.arguments}
        taken |= {id(loss) for _, layer in self.taps.layers.values() for loss in layer._losses}
        untaken = self.values.flowing - taken
        for call in self.taps.calls:
            if any(not each.shape.rank and id(each) in untaken for each in call.outputs):
                what = "its code takes a branch by the values that it computes, or reads them in Python"
                self.graph.obstacle(_named(call, ""), what)

    def _add_extras(self) -> None:
        for name, layer in self.taps.layers.values():
            for what in _extras(layer):
                self.graph.extra(name, what)
            if isinstance(getattr(layer, "seed", None), int):
                self.graph.notes.append(f"{name!r} draws from the fixed seed {layer.seed}, which is not carried over")


def _of_one_rank(shapes: list[Shape]) -> list[Shape]:
    """Keras's merging layers give an input the axes that it lacks."""
    return [(1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]


def with_article(kind: str) -> str:
    vowel_sound = kind[0] in "AEIOU" or (kind[:2].isupper() and kind[0] in "FHLMNRSX")
    return f"{'an' if vowel_sound else 'a'} {kind}"


def _named(call: Call, kind: str) -> str:
    return call.name.replace("{}", kind)


def _slot(name: str, tensor: Any) -> Slot:
    return Slot(name=name, shape=tuple(tensor.shape[1:]), dtype=keras.backend.standardize_dtype(tensor.dtype))


def _reshaped(shape: Sequence[int], array: Any) -> Array:
    return np.reshape(tf.convert_to_tensor(array) if isinstance(array, tf.IndexedSlices) else array, shape)


def _varies(call: Call) -> bool:
    """Whether a call on constants reads weights or draws."""
    if call.layer:
        return bool(call.layer.variables)
    reads_weight = call.kind in OF_WEIGHTS or any(hasattr(each, "assign") for each in call.arguments)
    return reads_weight or call.kind == "dropout" or "Random" in str(call.kind) or "Call" in str(call.kind)


def _extras(layer: keras.Layer) -> Iterator[str]:
    """What a layer adds to training that other frameworks leave to the script."""
    for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
        if variable.regularizer:
            yield f"its {variable.name} has the penalty {_described(variable.regularizer)}"
        if variable.constraint:
            yield f"its {variable.name} has the constraint {_described(variable.constraint)}"
    if layer.activity_regularizer:
        yield f"its output has the penalty {_described(layer.activity_regularizer)}"
    elif layer._losses:
        yield "it adds a term to the loss"
    for method in ("train_step", "compute_loss") if isinstance(layer, keras.Model) else ():
        if getattr(type(layer), method) is not getattr(keras.Model, method):
            yield f"it has a {method} of its own"
    if getattr(layer, "mask_zero", False):
        yield "it masks the code 0, which Keras's losses then leave out"


def _described(rule: Any) -> str:
    if not type(rule).__module__.startswith("keras."):
        return getattr(rule, "__name__", type(rule).__name__)
    settings = (
        f"{key}={value:.7g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in rule.get_config().items()
    )
    return f"{type(rule).__name__}({', '.join(settings)})"
