"""The spec's layers and losses in MXNet. Matrices are stored (units, inputs)."""

from operator import attrgetter
from typing import Any

import mxnet as mx
from mxnet import nd, sym

from dropbench.network import Array, Model, index_and_role

from ..code import Site, units_first, units_last
from .operations import ATTRIBUTES, NAMES
from .operations.normalization import codes_of
from .stacks import stacked_layer


class Network:
    """The model's Gluon blocks, from the table, as they are called on symbols, or with F=nd on arrays."""

    def __init__(self, model: Model, stack: tuple[int, ...] = (), F: Any = sym) -> None:
        self.model, self.stack, self.F = model, stack, F
        self.blocks: list[Any] = []
        self.calls: list[Any] = []
        self.parameters: dict[str, mx.gluon.Parameter] = {}  # by the spec's names
        for index, (layer, code) in enumerate(zip(model.layers, codes_of(model), strict=True)):
            block, call = code.built(Site.of(model, index), NAMES | {"F": F})
            self.blocks.append(self.blocks[model.owner(index)] if layer.shares else block)
            self.calls.append(call)
            for role in () if layer.shares else model.weight_shapes(index):
                self.parameters[f"{index}.{role}"] = attrgetter(code.attributes.get(role) or ATTRIBUTES[role])(block)

    def inputs(self, x: sym.Symbol) -> dict[int, sym.Symbol]:
        values = {-1: x}
        for place, span in self.model.columns.items() if self.model.parts else ():
            flat = x.slice_axis(axis=1, begin=span.start, end=span.stop)
            values[place] = flat.reshape((0, *self.model.row_shapes[place]))
        return values

    def layer(self, index: int, values: dict[int, sym.Symbol]) -> sym.Symbol:
        given = [values[source] for source in self.model.sources[index]]
        if self.stack:
            own = stacked_layer(self.model.layers[index], index, given[0], self.model.input_shape(index), self.stack[0])
            if own is not None:
                return own
        return self.calls[index](self.blocks[index], *given)

    def scores(self, values: dict[int, sym.Symbol]) -> sym.Symbol:
        heads = self.model.heads
        if len(heads) == len(self.model.row_shapes[heads[0]]) == 1:
            return values[heads[0]]
        return self.F.concat(*(values[head].flatten() for head in heads))

    def variable(self, name: str) -> str:
        """What the graph calls a weight."""
        return name if self.stack else self.parameters[name].name

    def constants(self, device: mx.Context) -> dict[str, nd.NDArray]:
        """What the blocks hold besides the spec's weights, such as a scale that is not trained."""
        held = (each for block in self.blocks if block is not None for each in block.collect_params().values())
        others = [each for each in dict.fromkeys(held) if each not in self.parameters.values()]
        for each in others:
            each.initialize(ctx=device)
        return {each.name: each.data() for each in others}

    def in_own_layout(self, name: str, array: Array) -> Array:
        role = index_and_role(name)[1]
        if not self.stack:
            return units_first(role, array).reshape(self.parameters[name].shape)
        return {"weight": array, "bias": array[:, None]}.get(role, array.ravel())

    def in_spec_layout(self, name: str, array: nd.NDArray) -> Array:
        own = array.asnumpy() if self.stack else units_last(index_and_role(name)[1], array.asnumpy())
        return own.reshape(*self.stack, *self.model.shapes[name])


def row_losses(model: Model, scores: Any, y: Any, F: Any = sym) -> Any:
    """Gluon's binary cross-entropy has the wrong gradient at a score of 0, so it is written with softrelu."""
    spec, smoothing = model.loss, model.loss.label_smoothing
    if model.task == "multiclass":
        # A temperature selects MXNet's own operator; oneDNN's takes a rougher logarithm.
        logarithms = F.log_softmax(scores, temperature=1.0)
        losses = -F.pick(logarithms, y)
        if smoothing:
            losses = (1 - smoothing) * losses - smoothing * logarithms.mean(axis=-1)
    else:
        if model.task == "binary":
            targets = y * (1 - smoothing) + smoothing / 2 if smoothing else y
            each = F.Activation(scores, act_type="softrelu") - scores * targets
        elif spec.kind == "huber":
            each = spec.delta * F.smooth_l1(scores - y, scalar=spec.delta**-0.5)
        else:
            each = (F.abs if spec.kind == "absolute" else F.square)(scores - y)
        losses = each.squeeze(axis=-1) if model.widths[-1] == 1 else each.mean(axis=-1)
    if spec.class_weights:
        labels = y if model.task == "multiclass" else y.squeeze(axis=-1)
        return losses * F.add_n(*((labels == label) * weight for label, weight in enumerate(spec.class_weights)))
    return losses
