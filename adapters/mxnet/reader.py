"""MXNet's models: symbol files, modules, and Gluon blocks whether or not they can be hybridized."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mxnet as mx
import numpy as np
from mxnet import gluon, nd, sym

from dropbench.errors import UsageError
from dropbench.network import Array, Shape
from dropbench.porting.graph import Graph
from dropbench.porting.portable import Original, ShapeNeeded, check_size

from . import files, recorder
from .original import MXNetModel
from .recorder import Stored
from .shapes import Guess, worked_out
from .symbols import LOSSES, SymbolGraph, parsed
from .tape import Tape, as_array, listed

MODELS = (gluon.Block, mx.mod.Module)
USUAL_IN_LOSSES = {"grad_scale": 1, "smooth_alpha": 0, "use_ignore": False, "normalization": "null"}


def _without_labelled(symbol: sym.Symbol, known: Collection[str]) -> tuple[sym.Symbol, list[str]]:
    """The outputs that are predictions, and the names of the others: losses, which are computed from a label."""
    kept, others = [], []
    for index, name in enumerate(symbol.list_outputs()):
        labels = [each for each in SymbolGraph(symbol[index]).variables if each.endswith("label") and each not in known]
        if labels:
            others.append(name)
        else:
            kept.append(symbol[index])
    if not kept:
        raise UsageError(f"its output needs the label {labels[0]!r}; save the part that predicts, from get_internals()")
    return (sym.Group(kept) if others else symbol), others


class SymbolModel(MXNetModel):
    def __init__(
        self,
        symbol: sym.Symbol,
        arrays: Mapping[str, nd.NDArray],
        inputs: Mapping[str, Shape | None] | None = None,
        fixed: Collection[str] = (),
    ) -> None:
        """A module knows its `inputs`, and their shapes once it is bound."""
        symbol, self.left_out = _without_labelled(symbol, {*arrays, *(inputs or ())})
        self.symbol, self.graph, self.fixed = symbol, SymbolGraph(symbol), fixed
        self.arrays = {name: arrays[name].as_in_context(self.device) for name in symbol.list_inputs() if name in arrays}
        check_size(weights=sum(array.size for array in self.arrays.values()))
        self.names = list(inputs or (name for name in self.graph.variables if name not in arrays))
        if all(re.fullmatch(r"data\d+", name) for name in self.names):  # Gluon numbers a block's arguments
            self.names.sort(key=lambda name: (len(name), name))
        self.bound_shapes = inputs or {}
        if lacking := [name for name in self.graph.weights() if name not in arrays]:
            raise UsageError(f"the weights file has no {lacking[0]!r}; give the one that was saved with this symbol")
        if not self.names:
            raise UsageError("it has no input: the weights file holds an array for each of its variables")

    def stated_shapes(self) -> list[Shape] | None:
        shapes = []
        for name in self.names:
            declared = parsed(self.graph.variables[name].attributes.get("__shape__", "()")) or ()
            shapes.append(self.bound_shapes.get(name) or declared[1:])
        return shapes if all(shape and min(shape) > 0 for shape in shapes) else None

    def guess(self, name: str) -> Guess:
        known = {name: array.shape for name, array in self.arrays.items()}

        def outputs(shape: Shape) -> list[Shape] | None:
            with suppress(mx.MXNetError):  # the public methods print every argument when a shape does not fit
                found = self.symbol._infer_shape_impl(True, **known, **{name: (3, *shape)})[1]
                return found if all(each[:1] in ((), (0,), (3,)) for each in found) else None
            return None

        matrices = (known[each] for each in self.graph.weights(after=name) if len(known[each]) > 1)
        return worked_out(next(matrices, None), outputs)

    def prepare(self, shapes: Sequence[Shape]) -> None:
        if len(shapes) != len(self.names):
            raise UsageError(f"give a shape for each of its inputs, which are {', '.join(self.names)}")

    @contextmanager
    def on_copies(self) -> Iterator[list[Stored]]:
        yield recorder.of_symbol(self.graph, {name: array.copy() for name, array in self.arrays.items()}, self.fixed)

    def run(self, tape: Tape, inputs: list[nd.NDArray], stored: list[Stored]) -> Any:
        arrays = {each.name: each.array for each in stored} | dict(zip(self.names, inputs, strict=True))
        with tape.listening():
            results = self.graph.run(arrays, tape.node)
        return results[0] if len(results) == 1 else results

    def annotate(self, graph: Graph) -> None:
        for node in (node for node in self.graph.operators() if node.operator in LOSSES):
            own = (
                f"{key}={text}"
                for key, text in node.settings.items()
                if parsed(text) != USUAL_IN_LOSSES.get(key, parsed(text))
            )
            loss = " and ".join([LOSSES[node.operator], *own])
            graph.extra(node.name, f"as {node.operator} it also trains on a label, with {loss}")
        for name in self.left_out:
            graph.extra("", f"the output {name!r} is computed from a label")

    def outputs(self, inputs: list[Array]) -> list[Array]:
        given = dict(zip(self.names, inputs, strict=True))
        shapes = {name: array.shape for name, array in (self.arrays | given).items()}
        executor = self.symbol.simple_bind(self.device, grad_req="null", **shapes)
        executor.copy_params_from(self.arrays, self.arrays, allow_extra_params=True)
        return [output.asnumpy() for output in executor.forward(is_train=False, **given)]


class BlockModel(MXNetModel):
    def __init__(self, block: gluon.Block) -> None:
        self.block, self.parameters = block, list(block.collect_params().values())
        check_size(weights=sum(each.list_data()[0].size for each in self.parameters if each._data is not None))
        if any(each._data is None and not each._deferred_init for each in self.parameters):
            raise UsageError("its parameters have no values; give the file that save_parameters wrote with --weights")
        self.device = next((each.list_ctx()[0] for each in self.parameters), mx.cpu())
        self.names = recorder.input_names(self._arguments())

    def _arguments(self) -> int:
        if isinstance(self.block, gluon.SymbolBlock):
            return len(self.block._cached_graph[0])
        hybrid = isinstance(self.block, gluon.HybridBlock) and type(self.block).forward is gluon.HybridBlock.forward
        given = list(inspect.signature(self.block.hybrid_forward if hybrid else self.block.forward).parameters.values())
        needed = [each for each in given if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]
        return max(1, sum(each.name not in self.block._reg_params for each in needed[1:]) if hybrid else len(needed))

    @cached_property
    def as_symbol(self) -> SymbolModel | None:
        """None for a block that cannot be called on symbols."""
        try:
            result = self.block(*map(sym.var, self.names))
            symbol = result if isinstance(result, sym.Symbol) else sym.Group(list(result))
            return SymbolModel(symbol, {each.name: each.data(self.device) for each in self.parameters})
        except Exception:
            return None

    def stated_shapes(self) -> list[Shape] | None:
        return None

    def guess(self, name: str) -> Guess:
        if any(each._data is None for each in self.parameters):
            raise ShapeNeeded("it has never been called, so its weights have no shapes yet")
        if self.as_symbol is not None:
            return self.as_symbol.guess(name)
        if len(self.names) > 1:
            raise ShapeNeeded(f"it takes {len(self.names)} inputs")

        def outputs(shape: Shape) -> list[Shape] | None:
            with suppress(Exception):
                return [result.shape for result in self.outputs([np.zeros((1, *shape))])]
            return None

        return worked_out(next((each.shape for each in self.parameters if len(each.shape) > 1), None), outputs)

    def prepare(self, shapes: Sequence[Shape]) -> None:
        self.names = recorder.input_names(len(shapes))
        if any(each._data is None for each in self.parameters):  # Gluon draws them in the first call
            self.block(*(as_array(np.zeros((2, *shape)), self.device) for shape in shapes))

    @contextmanager
    def on_copies(self) -> Iterator[list[Stored]]:
        with ExitStack() as stack:
            for each in (each for each in self.parameters if each._data is not None):
                stack.enter_context(patch.object(each, "_data", [array.copy() for array in each._data]))
            yield recorder.of_block(self.block, self.device)

    def run(self, tape: Tape, inputs: list[nd.NDArray], stored: list[Stored]) -> Any:
        with tape.listening(self.block):
            return self.block(*inputs)

    def outputs(self, inputs: list[Array]) -> list[Array]:
        with self.on_copies():
            return [each.asnumpy() for each in listed(self.block(*(as_array(each, self.device) for each in inputs)))]


def read(path: Path, weights: Path | None) -> Original:
    return SymbolModel(files.read_symbol(path), files.read_arrays(weights or files.weights_beside(path)))


def wrap(model: Any, weights: Path | None) -> Original:
    if isinstance(model, mx.mod.Module):
        return _of_module(model, weights)
    if weights:
        files.read_arrays(weights)
        try:
            model.load_parameters(str(weights))
        except (AssertionError, mx.MXNetError) as error:
            text = files.cause(error).replace(str(weights), weights.name)
            raise UsageError(f"{weights.name} does not hold this block's parameters: {text}") from None
    return BlockModel(model)


def _of_module(module: mx.mod.Module, weights: Path | None) -> SymbolModel:
    if weights:
        arrays = files.read_arrays(weights)
    elif module.params_initialized:
        arguments, statistics = module.get_params() if module.binded else (module._arg_params, module._aux_params)
        arrays = arguments | statistics
    else:
        raise UsageError("the module has no weights yet; train it, or give a .params file with --weights")
    shapes = {each.name: each.shape[1:] for each in module.data_shapes} if module.binded else {}
    inputs = {name: shapes.get(name) for name in module.data_names}
    return SymbolModel(module.symbol, arrays, inputs, module._fixed_param_names)
