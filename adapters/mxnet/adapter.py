"""MXNet, on bound Symbol executors. Where it departs from the spec:

- Matrices are stored (units, inputs).
- On a GPU, cuDNN's dropout ignores the seed and its batch norm keeps the unbiased variance, so it is off for both.
- Gluon's binary cross-entropy has the wrong gradient at a score of 0, so it is written with softrelu.
- Nesterov's `wd` reads weights that it has already updated, so L2 is added to the gradient here.
- Schedules count updates from 1.
- Each call from Python is slow, so the weights are views of one flat array that the optimizer updates whole.
"""

import json
import math
from operator import attrgetter
from typing import Any

import mxnet as mx
from mxnet import nd, sym

from dropbench.adapter import Adapter, Batch, Trace, each_step
from dropbench.errors import UsageError
from dropbench.network import (
    Array,
    Model,
    Optimizer,
    Weights,
    index_and_role,
    is_decayed,
    is_matrix,
    is_trained,
    output_of,
    stack_of,
)

from ..code import Site, units_first, units_last
from .operations import ATTRIBUTES, NAMES
from .operations.normalization import codes_of
from .stacks import SGD, stacked_layer

SMALLEST_RATE = 1e-36  # the update operators refuse a rate too small for float32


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
        values, start = {-1: x}, 0
        for place, part in self.model.named_inputs.items() if self.model.parts else ():
            end = start + math.prod(part.shape)
            values[place], start = x.slice_axis(axis=1, begin=start, end=end).reshape((0, *part.shape)), end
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


def without_cudnn(symbol: sym.Symbol) -> sym.Symbol:
    """For dropout and batch norm (apache/mxnet 15662 and 21111)."""
    graph = json.loads(symbol.tojson())
    for node in graph["nodes"]:
        if node["op"] in ("Dropout", "BatchNorm"):
            node.setdefault("attrs", {})["cudnn_off"] = "True"
    return sym.load_json(json.dumps(graph))


def row_losses(model: Model, scores: Any, y: Any, F: Any = sym) -> Any:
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


def build_optimizer(spec: Optimizer, schedule_steps: int) -> mx.optimizer.Optimizer:
    rate = {"learning_rate": spec.learning_rate, "lr_scheduler": build_schedule(spec, schedule_steps)}
    match spec.kind:
        case "sgd":
            return (mx.optimizer.NAG if spec.nesterov else SGD)(momentum=spec.momentum, **rate)
        case "adam":
            return mx.optimizer.Adam(beta1=spec.beta1, beta2=spec.beta2, epsilon=spec.epsilon, **rate)
        case "rmsprop":
            return mx.optimizer.RMSProp(gamma1=spec.rho, epsilon=spec.epsilon, **rate)


def build_schedule(spec: Optimizer, steps: int) -> mx.lr_scheduler.LRScheduler | None:
    rate, schedule = spec.learning_rate, spec.schedule
    if schedule is None:
        return None
    match schedule.kind:
        case "step":
            return mx.lr_scheduler.FactorScheduler(steps, schedule.factor, stop_factor_lr=SMALLEST_RATE, base_lr=rate)
        case "exponential":
            return mx.lr_scheduler.FactorScheduler(
                1, schedule.factor ** (1 / steps), stop_factor_lr=SMALLEST_RATE, base_lr=rate
            )
        case "cosine":
            return mx.lr_scheduler.CosineScheduler(steps + 1, rate, rate * schedule.factor, warmup_steps=1)


class Group:
    """Weights that train with the same settings, as views of one flat array."""

    def __init__(self, spec: Optimizer, schedule_steps: int, arrays: Weights, device: mx.Context) -> None:
        self.spec, self.optimizer = spec, build_optimizer(spec, schedule_steps)
        self.flat, self.arrays = _flattened(arrays, device)
        self.flat_gradient, self.gradients = _flattened(arrays, device)
        self.flat_gradients = [self.flat_gradient]
        self.matrices = {name: array for name, array in self.arrays.items() if is_decayed(name)}
        self.state = self.optimizer.create_state(0, self.flat)

    def apply(self) -> None:
        self.optimizer.update(0, self.flat, self.flat_gradient, self.state)

    def update(self, stacked: bool) -> None:
        spec = self.spec
        if spec.l2:
            for name, matrix in self.matrices.items():
                self.gradients[name] += spec.l2 * matrix
        if spec.weight_decay:
            schedule = self.optimizer.lr_scheduler
            rate = schedule(self.optimizer.num_update + 1) if schedule else spec.learning_rate
            for matrix in self.matrices.values():
                matrix *= 1 - rate * spec.weight_decay
        self.apply()
        if spec.max_norm:
            for matrix in self.matrices.values():
                rows = matrix if stacked else matrix.reshape((0, -1))
                lengths = nd.norm(rows, axis=-2 if stacked else -1, keepdims=True)
                rows *= spec.max_norm / nd.maximum(lengths, spec.max_norm)


def _flattened(arrays: Weights, device: mx.Context) -> tuple[nd.NDArray, dict[str, nd.NDArray]]:
    """One flat copy of `arrays`, and a view of each one's part."""
    flat, views, start = nd.zeros(sum(array.size for array in arrays.values()), device), {}, 0
    for name, array in arrays.items():
        views[name] = flat[start : start + array.size].reshape(array.shape)
        views[name][:] = array
        start += array.size
    return flat, views


class MXNetAdapter(Adapter):
    stacks = True
    packages = ("mxnet",)
    device = mx.cpu()

    @classmethod
    def use_device(cls, device: str) -> None:
        if device == "cuda" and not mx.context.num_gpus():
            raise UsageError("this build of MXNet sees no GPU; leave out --device, or install a CUDA build")
        cls.device = mx.gpu() if device == "cuda" else mx.cpu()

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.model, self.network = model, Network(model, stack_of(weights))
        stored = {name: self.network.in_own_layout(name, array) for name, array in weights.items()}
        self.groups = [
            Group(spec, model.schedule_steps, {name: stored[name] for name in names}, self.device)
            for spec, names in model.groups
        ]
        self.gradients = {name: array for group in self.groups for name, array in group.gradients.items()}
        self.arrays = {name: nd.array(stored[name], self.device) for name in stored if name not in self.gradients}
        self.arrays |= {name: array for group in self.groups for name, array in group.arrays.items()}
        self.constants = self.network.constants(self.device)
        self.executors: dict[tuple, Any] = {}
        mx.random.seed(seed)

    def weights(self) -> Weights:
        return {name: self.network.in_spec_layout(name, array) for name, array in self.arrays.items()}

    def step(self, batch: Batch) -> Trace:
        executor = self._executor(batch.x.shape, training=True, traced=True)
        self._backpropagate(executor, batch)
        gradients = {name: self.network.in_spec_layout(name, array) for name, array in self.gradients.items()}
        gradients |= {name: executor.grad_dict[name].asnumpy() for name in map(output_of, self.model.after_trained)}
        losses, *outputs = (output.asnumpy() for output in executor.outputs)
        self._update()
        return Trace(outputs, losses.sum(-1), gradients)

    def train(self, batches: Batch) -> None:
        # Beyond plain chains the leaner graph gives other numbers: where branches join, and with PReLU.
        executor = self._executor(batches.x.shape[1:], training=True, traced=not self.model.stacks)
        for batch in each_step(batches):
            self._backpropagate(executor, batch)
            self._update()
        nd.waitall()

    def forward(self, x: Array) -> list[Array]:
        return self._infer(x, traced=True)

    def predict(self, x: Array) -> Array:
        return self._infer(x, traced=False)[-1]

    def _layer(self, index: int, values: dict[int, sym.Symbol]) -> sym.Symbol:
        return self.network.layer(index, values)

    def _losses(self, scores: sym.Symbol, y: sym.Symbol) -> sym.Symbol:
        return row_losses(self.model, scores, y)

    def _backpropagate(self, executor: Any, batch: Batch) -> None:
        for name, array in zip(batch._fields, batch, strict=True):
            executor.arg_dict[name]._sync_copyfrom(array)
        executor.forward(is_train=True)
        executor.backward()

    def _update(self) -> None:
        spec, gradients = self.model.optimizer, [each for group in self.groups for each in group.flat_gradients]
        if spec.clip_value:
            for gradient in gradients:
                nd.clip(gradient, -spec.clip_value, spec.clip_value, out=gradient)
        if spec.clip_norm:
            factor = spec.clip_norm / nd.maximum(nd.norm(nd.concat(*gradients, dim=0)), spec.clip_norm)
            for gradient in gradients:
                gradient *= factor
        for group in self.groups:
            group.update(stacked=bool(self.network.stack))

    def _infer(self, x: Array, traced: bool) -> list[Array]:
        executor = self._executor(x.shape, training=False, traced=traced)
        executor.arg_dict["x"]._sync_copyfrom(x)
        return [output.asnumpy() for output in executor.forward(is_train=False)]

    def _executor(self, shape: tuple[int, ...], training: bool, traced: bool) -> Any:
        if (key := (shape, training, traced)) not in self.executors:
            self.executors[key] = self._bound(*key)
        return self.executors[key]

    def _bound(self, shape: tuple[int, ...], training: bool, traced: bool) -> Any:
        """The graph for one shape of batch. A traced graph also keeps each layer's output, and its gradient."""
        model, network, rows = self.model, self.network, shape[:-1]
        values, taps = network.inputs(sym.var("x")), {}

        def tap(place: int) -> None:
            """The gradient at a place is that of a zero which is added there."""
            if output_of(place) not in taps:
                taps[output_of(place)] = (*rows, *model.row_shapes[place])
                values[place] = values[place] + sym.var(output_of(place))

        for index, layer in enumerate(model.layers):
            if training and layer.kind == "batch_norm" and index not in model.after_trained:
                tap(model.sources[index][0])  # its statistics move in the backward pass, so it must have one
            values[index] = self._layer(index, values)
            if training and traced and index in model.after_trained:
                tap(index)
        heads = [sym.BlockGrad(values[index]) for index in range(len(model.layers))] if traced else []
        inputs = {"x": shape} | taps
        if training:
            heads.insert(0, sym.make_loss(self._losses(network.scores(values), sym.var("y")) * sym.var("share")))
            inputs |= {"y": rows if model.task == "multiclass" else (*rows, model.widths[-1]), "share": rows}
        arrays = {network.variable(name): array for name, array in self.arrays.items()} | self.constants
        arrays |= {name: nd.zeros(size, self.device) for name, size in inputs.items()}
        # Frozen weights get one too, or oneDNN leaves out the gradient of the bias beside them.
        frozen = {
            name: nd.zeros_like(self.arrays[name])
            for name in model.shapes
            if is_trained(name) and name not in self.gradients
        }
        gradients = {network.variable(name): array for name, array in (frozen | self.gradients).items()}
        gradients |= {name: nd.zeros(size, self.device) for name, size in taps.items()}
        graph = without_cudnn(sym.Group(heads or [network.scores(values)]))
        # oneDNN rearranges a convolution's kernel in place, which a view does not allow, so it gets a copy.
        if kernels := [network.variable(name) for name in model.shapes if is_decayed(name) and not is_matrix(name)]:
            graph = graph(**{name: sym.var(name) * 1 for name in kernels})
        return graph.bind(self.device, arrays, gradients if training else None, aux_states=arrays)
