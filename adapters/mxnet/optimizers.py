"""The spec's updates in MXNet. Where it departs from the spec:

- Nesterov's `wd` reads weights that it has already updated, so L2 is added to the gradient here.
- Schedules count updates from 1.
- Each call from Python is slow, so the weights are views of one flat array that the optimizer updates whole.
"""

import mxnet as mx
from mxnet import nd

from dropbench.network import Optimizer, Weights, is_decayed

from .stacks import SGD

SMALLEST_RATE = 1e-36  # the update operators refuse a rate too small for float32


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
            factor = schedule.factor ** (1 / steps)
            return mx.lr_scheduler.FactorScheduler(1, factor, stop_factor_lr=SMALLEST_RATE, base_lr=rate)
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
