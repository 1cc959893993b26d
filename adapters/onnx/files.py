"""Loads an ONNX file, with its external data, as a model that ONNX Runtime can run."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, inliner, numpy_helper, version_converter

from dropbench.errors import UsageError, brief
from dropbench.porting.portable import check_size

STANDARD = ("", "ai.onnx")
BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow")
OLDEST_RUN = 7  # the first operator set that ONNX Runtime runs
OLDEST_CONVERTED = 6  # and the first that ONNX's converter takes on from


def within(message: Any, kind: type) -> Iterator[Any]:
    """Every part of this kind, at any depth."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from within(part, kind)


def operator_set(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in STANDARD), default=OLDEST_RUN)


def load(path: Path) -> onnx.ModelProto:
    check_size(weights=path.stat().st_size // 8)  # at least as many, before the file is loaded
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node:
        raise UsageError("it is truncated, or is not an ONNX model")
    tensors = list(within(model, onnx.TensorProto))
    check_size(weights=sum(math.prod(tensor.dims) for tensor in tensors))
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        _load_external(tensor, path.parent.resolve())
    if model.functions:
        model = inliner.inline_local_functions(model)
    return _upgraded(model) if operator_set(model) < OLDEST_RUN else model


def _load_external(tensor: onnx.TensorProto, folder: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if "\0" in location or not (file := (folder / location).resolve()).is_relative_to(folder):
        raise UsageError(f"the data of {tensor.name!r} lies outside the model's folder; save the two side by side")
    if not file.is_file():
        raise UsageError(f"its weights are in {file.name}, which is missing; put that file beside it")
    try:
        size = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        data = np.fromfile(file, np.uint8, size, offset=int(entries.get("offset", 0))).tobytes()
    except (KeyError, OSError, OverflowError, ValueError) as error:
        raise UsageError(f"the data of {tensor.name!r} cannot be read from {file.name}: {brief(error)}") from None
    if len(data) < size:
        raise UsageError(f"{file.name}, which holds its weights, is truncated")
    tensor.raw_data, tensor.data_location = data, onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    first = operator_set(model)
    del model.graph.value_info[:]  # early exporters noted wrong shapes, which would mislead the converter
    if first < OLDEST_CONVERTED:
        for node in list(model.graph.node):
            _modernize(node, model.graph)
        for each in (each for each in model.opset_import if each.domain in STANDARD):
            each.version = OLDEST_CONVERTED
    try:
        _broadcast_from_the_end(model)
        model = version_converter.convert_version(model, OLDEST_RUN)
    except (KeyError, RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        advice = f"export it again with set {OLDEST_RUN} or a later one"
        raise UsageError(f"its operator set {first} cannot be converted ({brief(error)}); {advice}") from None
    del model.graph.value_info[:]  # the converter leaves some without a type
    return model


def _broadcast_from_the_end(model: onnx.ModelProto) -> None:
    """Old arithmetic names the axis at which its second input lines up, and the converter gets that wrong."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    typed = (each for each in (*graph.input, *graph.value_info) if each.type.tensor_type.HasField("shape"))
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in typed}
    ranks |= {each.name: len(each.dims) for each in graph.initializer}
    for position, node in reversed(list(enumerate(model.graph.node))):
        for axis in [each for each in node.attribute if each.name == "axis" and node.op_type in BROADCASTING]:
            first, second = node.input
            if added := list(range(ranks[second], ranks[first] - axis.i)):
                node.input[1] = f"{node.output[0]} lined up"
                unsqueeze = onnx.helper.make_node("Unsqueeze", [second], node.input[1:], axes=added)
                model.graph.node.insert(position, unsqueeze)
            node.attribute.remove(axis)


def _modernize(node: onnx.NodeProto, graph: onnx.GraphProto) -> None:
    """What changed up to set 6: a hint about memory went, and Reshape's shape became an input."""
    for attribute in list(node.attribute):
        if attribute.name == "consumed_inputs":
            node.attribute.remove(attribute)
        elif (node.op_type, attribute.name) == ("Reshape", "shape"):
            name, shape = f"{node.output[0]} shape", np.array(attribute.ints, np.int64)
            graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=numpy_helper.from_array(shape)))
            node.input.append(name)
            node.attribute.remove(attribute)
