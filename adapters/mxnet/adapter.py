"""MXNet, on bound Symbol executors. Where it departs from the spec:

- Matrices are stored (units, inputs), and Symbol's batch norm ignores its scale unless `fix_gamma` is off.
- Dropout gives NaN at rate 1, and so does GELU's gradient at 0. Both are built from other operators.
- Gluon's binary cross-entropy has the wrong gradient at a score of 0, so it is written with softrelu.
- Nesterov's `wd` reads weights that it has already updated, so L2 is added to the gradient here.
- Schedules count updates from 1.
- Each call from Python is slow, so the weights are views of one flat array that the optimizer updates whole.
"""

import math
from typing import Any

import mxnet as mx
from mxnet import nd, sym

from dropbench.adapter import Adapter, Batch, Trace, each_step
from dropbench.errors import UsageError
from dropbench.network import Array, BatchNorm, Dense, Dropout, Layer, Model, Weights, is_matrix, is_trained, stack_of

SMALLEST_RATE = 1e-36  # the update operators refuse a rate too small for float32


class SGD(mx.optimizer.SGD):
    """Calls the operator for one array, which is several times faster than the one for many."""

    def update(self, index: int, weight: nd.NDArray, grad: nd.NDArray, state: nd.NDArray | None) -> None:
        self._update_count(index)
        if state is None:
            nd.sgd_update(weight, grad, lr=self._get_lr(index), out=weight)
        else:
            nd.sgd_mom_update(weight, grad, state, lr=self._get_lr(index), momentum=self.momentum, out=weight)


def stacked_dense(x: sym.Symbol, weight: sym.Symbol, bias: sym.Symbol | None) -> sym.Symbol:
    product = sym.batch_dot(x, weight)
    return product if bias is None else sym.broadcast_add(product, bias)


def build_layer(layer: Layer, index: int, x: sym.Symbol, stack: tuple[int, ...]) -> sym.Symbol:
    def own(role: str) -> sym.Symbol:
        return sym.var(f"{index}.{role}")

    match layer:
        case Dense():
            bias = own("bias") if layer.bias else None
            if stack:
                return stacked_dense(x, own("weight"), bias)
            return sym.FullyConnected(x, own("weight"), bias, num_hidden=layer.units, no_bias=not layer.bias)
        case BatchNorm():
            # In a stack, each unit of each model is a channel of its own.
            channels = x.swapaxes(0, 1).reshape((0, -1)) if stack else x
            weights = map(own, ("scale", "shift", "mean", "variance"))
            normal = sym.BatchNorm(channels, *weights, eps=layer.epsilon, momentum=layer.momentum, fix_gamma=False)
            return normal.reshape((0, *stack, -1)).swapaxes(0, 1) if stack else normal
        case Dropout():
            axes = {None: (), "batch": (len(stack),), "features": (len(stack) + 1,)}[layer.shared_along]
            return sym.Dropout(x, p=layer.rate, axes=axes)
        case _ if layer.kind == "leaky_relu":
            return sym.LeakyReLU(x, slope=layer.slope)
        case _ if layer.kind == "gelu":
            return x * (0.5 + 0.5 * sym.erf(x / math.sqrt(2)))
        case _:
            return sym.Activation(x, act_type=layer.kind)


def build_optimizer(model: Model) -> mx.optimizer.Optimizer:
    spec = model.optimizer
    rate = {"learning_rate": spec.learning_rate, "lr_scheduler": build_schedule(model)}
    match spec.kind:
        case "sgd":
            return (mx.optimizer.NAG if spec.nesterov else SGD)(momentum=spec.momentum, **rate)
        case "adam":
            return mx.optimizer.Adam(beta1=spec.beta1, beta2=spec.beta2, epsilon=spec.epsilon, **rate)
        case "rmsprop":
            return mx.optimizer.RMSProp(gamma1=spec.rho, epsilon=spec.epsilon, **rate)


def build_schedule(model: Model) -> mx.lr_scheduler.LRScheduler | None:
    rate, schedule, steps = model.optimizer.learning_rate, model.optimizer.schedule, model.schedule_steps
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
        self.model, self.shapes = model, {name: array.shape for name, array in weights.items()}
        self.stack = stack_of(weights)
        self.transposed = {name for name in weights if is_matrix(name) and not self.stack}
        stored = {name: self._in_own_layout(name, array) for name, array in weights.items()}
        self.statistics = {name: nd.array(stored[name], self.device) for name in stored if not is_trained(name)}
        trained = {name: array for name, array in stored.items() if is_trained(name)}
        self.flat, self.arrays = self._flatten(trained)
        self.flat_gradient, self.gradients = self._flatten(trained)
        self.matrices = {name: array for name, array in self.arrays.items() if is_matrix(name)}
        self.optimizer = build_optimizer(model)
        self.state = self.optimizer.create_state(0, self.flat)
        self.constants = {  # the operator takes a scale and a shift even when they are not trained
            f"{index}.{role}": nd.full(math.prod(self.stack) * model.widths[index], value, self.device)
            for index, layer in enumerate(model.layers)
            for role, value in (("scale", 1), ("shift", 0))
            if isinstance(layer, BatchNorm) and not getattr(layer, role)
        }
        self.executors: dict[tuple, Any] = {}
        mx.random.seed(seed)

    def weights(self) -> Weights:
        return {name: self._in_spec_layout(name, array) for name, array in (self.arrays | self.statistics).items()}

    def step(self, batch: Batch) -> Trace:
        executor = self._executor(batch.x.shape, training=True, traced=True)
        self._backpropagate(executor, batch)
        gradients = {name: self._in_spec_layout(name, array) for name, array in self.gradients.items()}
        losses, *outputs = (output.asnumpy() for output in executor.outputs)
        self._update()
        return Trace(outputs, losses.sum(-1), gradients)

    def train(self, batches: Batch) -> None:
        executor = self._executor(batches.x.shape[1:], training=True, traced=False)
        for batch in each_step(batches):
            self._backpropagate(executor, batch)
            self._update()
        nd.waitall()

    def forward(self, x: Array) -> list[Array]:
        return self._infer(x, traced=True)

    def predict(self, x: Array) -> Array:
        return self._infer(x, traced=False)[-1]

    def _outputs(self, x: sym.Symbol, training: bool) -> list[sym.Symbol]:
        outputs = []
        for index, layer in enumerate(self.model.layers):
            drops_all = training and isinstance(layer, Dropout) and layer.rate == 1
            outputs.append(x := x * 0 if drops_all else build_layer(layer, index, x, self.stack))
        return outputs

    def _losses(self, scores: sym.Symbol, y: sym.Symbol) -> sym.Symbol:
        match self.model.task:
            case "binary":
                return (sym.Activation(scores, act_type="softrelu") - scores * y).squeeze(axis=-1)
            case "multiclass":
                # A temperature selects MXNet's own operator; oneDNN's takes a rougher logarithm.
                return -sym.pick(sym.log_softmax(scores, temperature=1.0), y)
            case "regression":
                return sym.square(scores - y).squeeze(axis=-1)

    def _backpropagate(self, executor: Any, batch: Batch) -> None:
        for name, array in zip(batch._fields, batch, strict=True):
            executor.arg_dict[name]._sync_copyfrom(array)
        executor.forward(is_train=True)
        executor.backward()

    def _update(self) -> None:
        spec = self.model.optimizer
        if spec.l2:
            for name, matrix in self.matrices.items():
                self.gradients[name] += spec.l2 * matrix
        if spec.weight_decay:
            schedule = self.optimizer.lr_scheduler
            rate = schedule(self.optimizer.num_update + 1) if schedule else spec.learning_rate
            for matrix in self.matrices.values():
                matrix *= 1 - rate * spec.weight_decay
        self.optimizer.update(0, self.flat, self.flat_gradient, self.state)
        if spec.max_norm:
            for name, matrix in self.matrices.items():
                lengths = nd.norm(matrix, axis=-1 if name in self.transposed else -2, keepdims=True)
                matrix *= spec.max_norm / nd.maximum(lengths, spec.max_norm)

    def _infer(self, x: Array, traced: bool) -> list[Array]:
        executor = self._executor(x.shape, training=False, traced=traced)
        executor.arg_dict["x"]._sync_copyfrom(x)
        return [output.asnumpy() for output in executor.forward(is_train=False)]

    def _executor(self, shape: tuple[int, ...], training: bool, traced: bool) -> Any:
        """The graph bound to one shape of batch. A traced graph also keeps each layer's output."""
        if (key := (shape, training, traced)) not in self.executors:
            outputs = self._outputs(sym.var("x"), training)
            heads = [sym.BlockGrad(output) for output in outputs] if traced else [] if training else outputs[-1:]
            inputs = {"x": shape}
            if training:
                heads.insert(0, sym.make_loss(self._losses(outputs[-1], sym.var("y")) * sym.var("share")))
                inputs |= {
                    "y": shape[:-1] if self.model.task == "multiclass" else (*shape[:-1], 1),
                    "share": shape[:-1],
                }
            arguments = self.arrays | self.constants | {name: nd.zeros(inputs[name], self.device) for name in inputs}
            gradients = self.gradients if training else None
            self.executors[key] = sym.Group(heads).bind(self.device, arguments, gradients, aux_states=self.statistics)
        return self.executors[key]

    def _flatten(self, arrays: Weights) -> tuple[nd.NDArray, dict[str, nd.NDArray]]:
        """One flat copy of `arrays`, and a view of each one's part."""
        flat, views, start = nd.zeros(sum(array.size for array in arrays.values()), self.device), {}, 0
        for name, array in arrays.items():
            views[name] = flat[start : start + array.size].reshape(array.shape)
            views[name][:] = array
            start += array.size
        return flat, views

    def _in_own_layout(self, name: str, array: Array) -> Array:
        if is_matrix(name):
            return array if self.stack else array.T
        return array[:, None] if self.stack and name.endswith(".bias") else array.ravel()

    def _in_spec_layout(self, name: str, array: nd.NDArray) -> Array:
        return (array.asnumpy().T if name in self.transposed else array.asnumpy()).reshape(self.shapes[name])
