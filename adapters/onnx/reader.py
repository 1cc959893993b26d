"""An ONNX file as the original of a port. It has no training mode and no gradients."""

import math
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from dropbench.errors import UsageError, brief
from dropbench.network import Array, Dropout, Shape
from dropbench.porting.portable import Original, Portable, ShapeNeeded, Slot, Traced, check_size

from ..dataflow.program import Call, Program, Value
from ..dataflow.reading import Reading
from . import files
from .operations import READERS

MODELS = ()
BY_SHAPE_ALONE = ("Shape", "Size")
RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
PROBED_ROWS = 3


def _session(model: onnx.ModelProto, optimized: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise UsageError(f"ONNX Runtime cannot load it: {brief(error)}") from None


def _setting(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(value) if isinstance(value, list) else value


def _settings(node: onnx.NodeProto, version: int) -> dict[str, Any]:
    """With what an old operator set implies."""
    settings = {each.name: _setting(each) for each in node.attribute}
    if node.op_type in ("Softmax", "LogSoftmax") and version < 13:
        settings["first_axis"] = settings.pop("axis", 1)
    if node.op_type in ("Upsample", "Resize") and version < 11:
        settings |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return settings


def _layer_name(node: onnx.NodeProto, taken: Collection[str]) -> str:
    """As its author called the layer, as far as the exporter has kept that."""
    for name in node.input[1:2]:
        if name.endswith(".weight"):
            return name.removesuffix(".weight")
    scopes = node.name.strip("/").split("/")
    if len(scopes) == 1:
        return scopes[0].removeprefix("node_") or node.op_type.lower()
    return f"{scopes[-2]}_{node.op_type.lower()}" if scopes[-2] in taken else scopes[-2]


class OnnxModel(Original):
    trains = False

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, self.version = model.graph, files.operator_set(model)
        self.nodes, self.results = list(graph.node), [each.name for each in graph.output]
        self.constants = {each.name: each for each in graph.initializer}
        # Old files list their weights as inputs too.
        self.inputs = {each.name: each.type.tensor_type for each in graph.input if each.name not in self.constants}
        if not self.inputs:
            raise UsageError("it has no input")
        for name, each in self.inputs.items():
            if each.elem_type in (0, onnx.TensorProto.STRING):
                raise UsageError(f"its input {name!r} is not an array of numbers")
        self.usual = _session(model, optimized=True)
        used = {name for node in files.within(graph, onnx.NodeProto) for name in node.input}
        for node in self.nodes:
            shown = [name for name in node.output if name in used or node.op_type == "Split"]
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in shown if name and name not in self.results)
        self.showing = _session(model, optimized=False)
        self.shown = [each.name for each in graph.output]
        self.batch: int | None = None  # the only number of rows that it takes, if there is one
        self.tensors: list[tuple[str, Shape] | None] = []  # of each layer

    def describe(self, shapes: Sequence[Shape] | None) -> Portable:
        stated = [tuple(size.dim_value for size in each.shape.dim) for each in self.inputs.values()]
        states_shapes = all(shape and min(shape[1:], default=1) > 0 for shape in stated)
        if shapes is None and not states_shapes:
            raise ShapeNeeded("the file leaves some sizes open")
        shapes = self._checked(shapes, stated) if shapes else [shape[1:] for shape in stated]
        check_size(values=sum(map(math.prod, shapes)))
        self.batch = next((shape[0] for shape in stated if shape and shape[0] > 0), None)
        values = self._probed(shapes)
        program, names = self._program(values)
        reading = Reading(program, READERS)
        graph = reading.graph(trains=False)
        self.tensors = [
            (names[step.value], graph.shapes[index]) if step.value and reading.output(step) is not None else None
            for index, step in enumerate(reading.steps)
        ]
        for index, step in enumerate(reading.steps):
            if isinstance(step.layer, Dropout) and any(each.array.any() for each in step.call.inputs[2:] if each):
                graph.stuck_on.append(graph.names[index])
        for call in (call for call in program.calls if call.operator in RANDOM and not call.outputs[0].varies):
            graph.obstacle(call.name, f"it is {call.operator}")
        outputs = zip(self.results, reading.heads, program.outputs, strict=True)
        slots = [Slot(name=name, shape=graph.shapes[head] if value.rank > 1 else ()) for name, head, value in outputs]
        return graph.portable(reading.heads, slots, states_shapes=states_shapes)

    def outputs(self, inputs: list[Array]) -> list[Array]:
        return self._run(self.usual, self.results, inputs)

    def trace(self, inputs: list[Array], deltas: list[Array] | None) -> Traced:
        names = list(dict.fromkeys([*self.results, *(each[0] for each in self.tensors if each)]))
        found, rows = dict(zip(names, self._run(self.showing, names, inputs), strict=True)), len(inputs[0])
        results = [found[name] if found[name].ndim > 1 else found[name][:, None] for name in self.results]
        outputs: list[Array | None] = [None] * len(self.tensors)
        for index, (name, shape) in ((index, each) for index, each in enumerate(self.tensors) if each):
            if found[name].size == rows * math.prod(shape):  # an unknown layer's size may depend on the values
                outputs[index] = found[name].reshape(rows, *shape).astype(np.float32)
        return Traced(results, outputs, {}, {})

    def _checked(self, shapes: Sequence[Shape], stated: list[Shape]) -> list[Shape]:
        if len(shapes) != len(stated):
            raise UsageError(f"give a shape for each of its inputs, which are {', '.join(self.inputs)}")
        checked = []
        for name, shape, own in zip(self.inputs, shapes, stated, strict=True):
            shape = () if len(own) == 1 and shape == (1,) else shape
            sizes_fit = all(size <= 0 or size == new for size, new in zip(own[1:], shape, strict=False))
            if own and not (len(own) == len(shape) + 1 and sizes_fit):
                takes = ",".join(str(size) if size > 0 else "any" for size in own[1:])
                raise UsageError(f"its input {name!r} takes rows of shape {takes}, not {','.join(map(str, shape))}")
            checked.append(shape)
        return checked

    def _probed(self, shapes: list[Shape]) -> dict[str, Array]:
        """Every value of one run. Exporters often leave the batch's size open, and then build in a size of 1."""
        types = {name: helper.tensor_dtype_to_np_dtype(each.elem_type) for name, each in self.inputs.items()}
        for rows in [self.batch] if self.batch else [PROBED_ROWS, 1]:
            given = {name: np.zeros((rows, *shape), types[name]) for name, shape in zip(types, shapes, strict=True)}
            try:
                found = dict(zip(self.shown, self.showing.run(self.shown, given), strict=True))
            except Exception as error:
                cause = brief(error)
                continue
            # A list or a map, which is no layer's output, stands as an empty array.
            found = {name: each if isinstance(each, np.ndarray) else np.zeros(0) for name, each in found.items()}
            if rows != PROBED_ROWS or self.batch or all(found[name].shape[:1] == (rows,) for name in self.results):
                self.batch = self.batch or (1 if rows == 1 else None)
                return found | given
        raise UsageError(f"ONNX Runtime cannot run it on rows of shape {' and '.join(map(str, shapes))}: {cause}")

    def _program(self, arrays: dict[str, Array]) -> tuple[Program, dict[Value, str]]:
        """The run, and the name of each of its values."""
        inputs = {name: Value(arrays[name], varies=True) for name in self.inputs}
        values = {name: Value(numpy_helper.to_array(each)) for name, each in self.constants.items()} | inputs
        calls, names = [], set[str]()
        for node in _in_order(self.nodes):
            settings = _settings(node, self.version)
            # A branch or a loop may use any earlier value, without listing it.
            inner = [name for each in files.within(node, onnx.NodeProto) if each is not node for name in each.input]
            taken = [values.get(name) for name in (*node.input, *(name for name in inner if name in values))]
            operator = node.op_type if node.domain in files.STANDARD else f"{node.domain}.{node.op_type}"
            calls.append(call := Call(operator, _layer_name(node, names), settings, taken))
            names.add(call.name)
            made = (arrays.get(name, np.zeros(0)) for name in node.output)
            values |= zip(node.output, call.gives(made, operator in BY_SHAPE_ALONE), strict=True)
            values.pop("", None)
        program = Program(inputs, calls, [values[name] for name in self.results])
        return program, {each: name for name, each in values.items()}

    def _run(self, session: onnxruntime.InferenceSession, names: list[str], inputs: list[Array]) -> list[Array]:
        """In batches of the size that it takes, of which the last is filled up with the first rows."""
        rows = len(inputs[0])
        size, parts = self.batch or rows, []
        for start in range(0, rows, size):
            chosen = np.arange(start, start + size) % rows
            given = {name: each[chosen] for name, each in zip(self.inputs, inputs, strict=True)}
            parts.append(session.run(names, given))
        return [np.concatenate([_as_rows(each, size) for each in column])[:rows] for column in zip(*parts, strict=True)]


def _as_rows(array: Array, rows: int) -> Array:
    if not isinstance(array, np.ndarray):
        raise UsageError("one of its outputs is a list or a map; export it with arrays as its outputs")
    return array if array.shape[:1] == (rows,) else np.resize(array, (rows, max(1, math.ceil(array.size / rows))))


def _in_order(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The standard asks for each node to follow its inputs, but ONNX Runtime also takes files in which they do not."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {index: [makers[name] for name in node.input if name in makers] for index, node in enumerate(nodes)}
    if all(each < index for index, earlier in needs.items() for each in earlier):
        return nodes
    return [nodes[index] for index in TopologicalSorter(needs).static_order()]


def read(path: Path, weights: Path | None) -> Original:
    if weights:
        raise UsageError("an ONNX file holds its own weights; leave out --weights")
    return OnnxModel(files.load(path))
