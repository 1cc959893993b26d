"""Records the operators that MXNet runs, with their values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.ndarray import register

from dropbench.network import Array
from dropbench.network.operations.activations import SELU_ALPHA, SELU_SCALE

from ..dataflow.program import Call, Program, Value
from .symbols import Node, SymbolGraph, applied, operator_name, parsed

# Symbols, arrays and `mxnet.np` call other operators for the same arithmetic.
SAME_AS = {f"elemwise_{kind}": f"broadcast_{kind}" for kind in ("add", "sub", "mul", "div")}
SAME_AS |= {
    "_maximum": "broadcast_maximum",
    "_npi_add": "broadcast_add",
    "_npi_subtract": "broadcast_sub",
    "_npi_multiply": "broadcast_mul",
    "_npi_add_scalar": "_plus_scalar",
    "_npi_subtract_scalar": "_minus_scalar",
    "_npi_multiply_scalar": "_mul_scalar",
    "_npi_true_divide_scalar": "_div_scalar",
    "_npi_concatenate": "Concat",
    "_npi_tanh": "tanh",
    "_npx_relu": "relu",
    "_npx_sigmoid": "sigmoid",
    "_np_reshape": "Reshape",
    "_npx_reshape": "Reshape",
    "_np_transpose": "transpose",
}
BY_SHAPE_ALONE = {"ones_like", "zeros_like", "shape_array", "size_array"}
# Methods of arrays that call no operator, or several.
METHODS = {"reshape": "Reshape", "__getitem__": "__getitem__", "detach": "BlockGrad"}


def has_wrong_gradient(operator: str, settings: dict[str, Any]) -> bool:
    """Below zero, MXNet gives SELU the slope λ(α + y), where it is λα + y."""
    return operator == "LeakyReLU" and settings.get("act_type") == "selu"


def as_array(values: Array, device: mx.Context) -> nd.NDArray:
    """Of the kind that blocks take, which `npx.set_np()` changes."""
    array = nd.array(values, device)
    return array.as_np_ndarray() if mx.npx.is_np_array() else array


def listed(given: Any) -> list[nd.NDArray]:
    """The arrays in what a model takes or gives."""
    if isinstance(given, nd.NDArray):
        return [given]
    parts = given.values() if isinstance(given, dict) else given if isinstance(given, list | tuple) else ()
    return [array for part in parts for array in listed(part)]


def block_paths(block: gluon.Block, path: str = "") -> dict[gluon.Block, str]:
    """Each block's name as `save_parameters` has it."""
    paths = {block: path}
    for name, child in block._children.items():
        paths = block_paths(child, f"{path}.{name}" if path else name) | paths
    return paths


class Tape:
    def __init__(self, inputs: Mapping[str, nd.NDArray], training: bool, tapped: bool = False) -> None:
        """With `tapped`, a zero is added to each value, whose gradient is the value's: MXNet keeps no other."""
        self.training, self.tapped = training, tapped
        self.calls: list[Call] = []
        self.live: dict[Value, nd.NDArray] = {}
        self.taps: dict[Value, nd.NDArray] = {}
        self.escapes: list[str] = []  # the layers in which a computed value was taken out of MXNet
        self.paused_in: list[str] = []  # and those that ran with autograd paused, in a model that did not
        self._recording = autograd.is_recording()
        self._values: dict[int, Value] = {}  # by the id of an array, which `live` keeps alive
        self._names = [""]
        self._paused = False
        self.inputs = {name: self.value(array) for name, array in inputs.items()}
        for value in self.inputs.values():
            value.varies = True

    def value(self, array: nd.NDArray) -> Value:
        if id(array) not in self._values:
            with self._pause():
                self._bind(Value(array.asnumpy()), array)
        return self._values[id(array)]

    def program(self, result: Any, trained: Sequence[nd.NDArray]) -> Program:
        """The trained weights come last, as a Gluon block may make them during its first call."""
        for array in trained:
            weight = self.value(array)
            weight.trained, weight.call = True, None
        for call in self.calls:
            for value in call.outputs:
                value.trained |= call.operator not in BY_SHAPE_ALONE and any(each.trained for each in call.given)
        return Program(self.inputs, self.calls, [self.value(array) for array in listed(result)])

    def note(
        self, operator: str, settings: dict[str, Any], inputs: Sequence[nd.NDArray], run: Callable[[], Any]
    ) -> Any:
        """Runs an operator, and gives its result."""
        if self._paused:
            return run()
        acts = autograd.is_training() or settings.get("mode") == "always"
        given, held = list(map(self.value, inputs)), self.training and not acts
        call = Call(SAME_AS.get(operator, operator), self._names[-1], settings, given, in_training=acts, held=held)
        self.calls.append(call)
        with self._pause():
            arrays = listed(result := run())
            values = call.gives((array.asnumpy() for array in arrays), operator in BY_SHAPE_ALONE)
            if self._recording and not autograd.is_recording() and any(value.varies for value in values):
                self.paused_in.append(call.name)
            if self.tapped and not any(id(array) in self._values for array in arrays):
                arrays = list(map(self._tapped, values, arrays))
                result = arrays[0] if isinstance(result, nd.NDArray) else arrays
        for value, array in zip(values, arrays, strict=True):
            self._bind(value, array)
        return result

    def node(self, index: int, node: Node, inputs: list[nd.NDArray]) -> list[nd.NDArray]:
        """Runs a symbol's node, while listening."""
        with self.named(node.short_name):
            return applied(node, inputs)

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        self._names.append(name)
        try:
            yield
        finally:
            self._names.pop()

    @contextmanager
    def listening(self, model: gluon.Block | None = None) -> Iterator[None]:
        paths = {} if model is None else block_paths(model)
        listeners = [
            (register, "_imperative_invoke", self._invoking(register._imperative_invoke)),
            (gluon.Block, "__call__", self._calling(gluon.Block.__call__, paths)),
            (nd.NDArray, "asnumpy", self._escaping(nd.NDArray.asnumpy)),
            *((nd.NDArray, name, self._noting(getattr(nd.NDArray, name), METHODS[name])) for name in METHODS),
        ]
        with self._unhybridized(model), ExitStack() as stack:
            for listener in listeners:
                stack.enter_context(patch.object(*listener))
            yield

    def _invoking(self, invoke: Callable) -> Callable:
        def listen(handle: int, inputs: list[nd.NDArray], keys: list[str], values: list, *others: Any) -> Any:
            operator = operator_name(handle)
            settings = {key: parsed(str(value)) for key, value in zip(keys, values, strict=True)}

            def run() -> Any:
                if self.tapped and has_wrong_gradient(operator, settings):
                    selu = SELU_SCALE * nd.LeakyReLU(inputs[0], act_type="elu", slope=SELU_ALPHA)
                    return [selu] if others[-1] else selu
                if self.tapped and operator == "Embedding":  # it refuses to give its codes a gradient
                    return invoke(handle, [inputs[0].detach(), *inputs[1:]], keys, values, *others)
                return invoke(handle, inputs, keys, values, *others)

            return self.note(operator, settings, inputs, run)

        return listen

    def _noting(self, method: Callable, operator: str) -> Callable:
        def listen(array: nd.NDArray, *arguments: Any, **options: Any) -> Any:
            settings = {"key": arguments[0]} if operator == "__getitem__" else {}
            return self.note(operator, settings, [array], lambda: method(array, *arguments, **options))

        return listen

    def _escaping(self, asnumpy: Callable) -> Callable:
        def listen(array: nd.NDArray) -> Any:
            if not self._paused and id(array) in self._values and self.value(array).varies:
                self.escapes.append(self._names[-1])
            return asnumpy(array)

        return listen

    def _calling(self, call: Callable, paths: dict[gluon.Block, str]) -> Callable:
        def listen(block: gluon.Block, *inputs: Any) -> Any:
            if len(listed(inputs)) == 0:  # Gluon calls a block on symbols to work out its weights' shapes
                return call(block, *inputs)
            with self.named(paths.get(block, block.name)), self._unhybridized(block):
                result = call(block, *inputs)
            for array in listed(result):
                self.value(array).ends_layer = True
            return result

        return listen

    @contextmanager
    def _unhybridized(self, block: gluon.Block | None) -> Iterator[None]:
        with ExitStack() as stack:
            if isinstance(block, gluon.HybridBlock):
                stack.enter_context(patch.object(block, "_active", False))
            if isinstance(block, gluon.SymbolBlock):
                stack.enter_context(patch.object(block, "_call_cached_op", lambda *own: self._imported(block, own)))
            yield

    def _imported(self, block: gluon.SymbolBlock, inputs: tuple) -> Any:
        variables, symbol = block._cached_graph
        arrays = dict(zip((each.name for each in variables), listed(inputs), strict=True))
        device = listed(inputs)[0].context
        graph, parameters = SymbolGraph(symbol), block.collect_params()
        arrays |= {name: parameters[name].data(device) for name in graph.variables if name not in arrays}
        return gluon.block._regroup(graph.run(arrays, self.node), block._out_format)

    def _tapped(self, value: Value, array: nd.NDArray) -> nd.NDArray:
        if not value.varies or array.dtype != np.float32:
            return array
        self.taps[value] = tap = as_array(np.zeros(array.shape, np.float32), array.ctx)
        tap.attach_grad()
        return array + tap

    def _bind(self, value: Value, array: nd.NDArray) -> None:
        self._values[id(array)], self.live[value] = value, array

    @contextmanager
    def _pause(self) -> Iterator[None]:
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused
