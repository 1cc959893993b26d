"""PyTorch. Where it departs from the spec:

- `nn.Linear` stores (units, inputs), and batch norm's momentum weighs the new value.
- SGD keeps the rate outside the velocity, so the velocity is rescaled when the rate changes.
- Adam adds ε after the bias correction, so ε is divided by that correction at each step.
- RMSprop's ε and the unbiased running variance have no switch, and are declared.
"""

import math

import torch
import torch._dynamo  # torch.optim imports it on first use; here it counts as import time
from torch import Tensor, nn
from torch.optim import lr_scheduler

from dropbench.adapter import Adapter, Batch, Trace
from dropbench.errors import UsageError
from dropbench.machine import processor
from dropbench.network import (
    Array,
    BatchNorm,
    Dense,
    Dropout,
    Layer,
    Model,
    Weights,
    index_and_role,
    is_matrix,
    is_trained,
    stack_of,
)

# MKL leaves AVX-512 unused on AMD's processors. On those without it, oneDNN is a quarter slower than MKL.
ONEDNN_IS_FASTER = "AMD" in processor() and torch.backends.cpu.get_cpu_capability() == "AVX512"
ATTRIBUTES = {"scale": "weight", "shift": "bias", "mean": "running_mean", "variance": "running_var"}
ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "gelu": nn.GELU}


class Linear(nn.Linear):
    """Where MKL takes a slow path, PyTorch's oneDNN tensors make large products twice as fast."""

    def forward(self, x: Tensor) -> Tensor:
        if ONEDNN_IS_FASTER and x.is_cpu and x.numel() * self.out_features > 5_000_000:
            return super().forward(x.to_mkldnn()).to_dense()
        return super().forward(x)


class StackedLinear(nn.Module):
    def __init__(self, models: int, inputs: int, units: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(models, inputs, units))
        self.bias = nn.Parameter(torch.empty(models, 1, units)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x, self.weight) if self.bias is None else torch.baddbmm(self.bias, x, self.weight)


class StackedBatchNorm(nn.BatchNorm1d):
    """Each unit of each model is a channel of its own."""

    def forward(self, x: Tensor) -> Tensor:
        rows_first = x.transpose(0, 1)
        return super().forward(rows_first.flatten(1)).view(rows_first.shape).transpose(0, 1).contiguous()


class UnitDropout(nn.Dropout1d):
    """Drops a unit for the whole batch. Dropout1d itself drops whole rows."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT


def build_layer(layer: Layer, inputs: int, stack: tuple[int, ...]) -> nn.Module:
    match layer:
        case Dense():
            sizes = inputs, layer.units, layer.bias
            return StackedLinear(stack[0], *sizes) if stack else Linear(*sizes)
        case BatchNorm():
            kind = StackedBatchNorm if stack else nn.BatchNorm1d
            return kind(math.prod(stack) * inputs, eps=layer.epsilon, momentum=1 - layer.momentum).requires_grad_(False)
        case Dropout():
            return {None: nn.Dropout, "features": nn.Dropout1d, "batch": UnitDropout}[layer.shared_along](layer.rate)
        case _ if layer.kind == "leaky_relu":
            return nn.LeakyReLU(layer.slope)
        case _:
            return ACTIVATIONS[layer.kind]()


def build_optimizer(model: Model, trained: dict[str, Tensor]) -> torch.optim.Optimizer:
    spec = model.optimizer
    groups: list[dict] = [{"params": list(trained.values())}]
    if spec.l2:
        groups = [
            {"params": [tensor for name, tensor in trained.items() if is_matrix(name)], "weight_decay": spec.l2},
            {"params": [tensor for name, tensor in trained.items() if not is_matrix(name)]},
        ]
    match spec.kind:
        case "sgd":
            return torch.optim.SGD(groups, spec.learning_rate, spec.momentum, nesterov=spec.nesterov, fused=True)
        case "adam":
            return torch.optim.Adam(groups, spec.learning_rate, (spec.beta1, spec.beta2), spec.epsilon, fused=True)
        case "rmsprop":
            return torch.optim.RMSprop(groups, spec.learning_rate, spec.rho, spec.epsilon, foreach=True)


def build_schedule(model: Model, optimizer: torch.optim.Optimizer) -> lr_scheduler.LRScheduler | None:
    schedule, steps = model.optimizer.schedule, model.schedule_steps
    if schedule is None:
        return None
    match schedule.kind:
        case "step":
            return lr_scheduler.StepLR(optimizer, steps, schedule.factor)
        case "exponential":
            return lr_scheduler.ExponentialLR(optimizer, schedule.factor ** (1 / steps))
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, steps, schedule.factor * model.optimizer.learning_rate)


class TorchAdapter(Adapter):
    stacks = True
    conventions = ("rmsprop_epsilon_outside", "unbiased_running_variance")
    packages = ("torch",)
    device = "cpu"

    @classmethod
    def use_device(cls, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise UsageError("this build of PyTorch sees no GPU; leave out --device, or install a CUDA build")
        cls.device = device
        torch.set_float32_matmul_precision("highest")  # no TF32
        torch.set_flush_denormal(True)  # the velocity of a dead unit decays into them, and they are slow

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.model, self.shapes = model, {name: array.shape for name, array in weights.items()}
        stack = stack_of(weights)
        self.layers = nn.Sequential(*map(build_layer, model.layers, model.widths, [stack] * len(model.layers)))
        self.layers.to(self.device)
        self.transposed = {name for name in weights if is_matrix(name) and not stack}
        self.tensors = {}
        for name, array in weights.items():
            index, role = index_and_role(name)
            tensor = self.tensors[name] = getattr(self.layers[index], ATTRIBUTES.get(role, role))
            tensor.data.copy_(torch.tensor(array.T if name in self.transposed else array).reshape(tensor.shape))
        self.trained = {name: tensor.requires_grad_() for name, tensor in self.tensors.items() if is_trained(name)}
        self.matrices = {name: tensor.data for name, tensor in self.tensors.items() if is_matrix(name)}
        self.optimizer = build_optimizer(model, self.trained)
        self.schedule = build_schedule(model, self.optimizer)
        self.updates = 0
        torch.manual_seed(seed)

    def weights(self) -> Weights:
        return {name: self._in_spec_layout(name, tensor) for name, tensor in self.tensors.items()}

    def step(self, batch: Batch) -> Trace:
        self.layers.train()
        x, y, share = map(self._tensor, batch)
        outputs, losses = self._step(x, y, share)
        gradients = {name: self._in_spec_layout(name, tensor.grad) for name, tensor in self.trained.items()}
        return Trace([_array(output) for output in outputs], _array((losses * share).sum(-1)), gradients)

    def train(self, batches: Batch) -> None:
        self.layers.train()
        for x, y, share in zip(*map(self._tensor, batches), strict=True):
            self._step(x, y, share)
        if self.device == "cuda":
            torch.cuda.synchronize()

    def forward(self, x: Array) -> list[Array]:
        self.layers.eval()
        with torch.inference_mode():
            return [_array(output) for output in self._outputs(self._tensor(x))]

    def _outputs(self, x: Tensor) -> list[Tensor]:
        return [x := layer(x) for layer in self.layers]

    def _losses(self, scores: Tensor, y: Tensor) -> Tensor:
        match self.model.task:
            case "binary":
                return nn.functional.binary_cross_entropy_with_logits(scores, y, reduction="none").squeeze(-1)
            case "multiclass":
                return nn.functional.cross_entropy(scores.movedim(-1, 1), y, reduction="none")
            case "regression":
                return nn.functional.mse_loss(scores, y, reduction="none").squeeze(-1)

    def _step(self, x: Tensor, y: Tensor, share: Tensor) -> tuple[list[Tensor], Tensor]:
        for tensor in self.trained.values():
            tensor.grad = None
        outputs = self._outputs(x)
        losses = self._losses(outputs[-1], y)
        losses.backward(share)
        self._update()
        return outputs, losses

    def _update(self) -> None:
        spec, groups = self.model.optimizer, self.optimizer.param_groups
        rate = groups[0]["lr"]
        self.updates += 1
        if spec.kind == "adam":
            for group in groups:
                group["eps"] = spec.epsilon / math.sqrt(1 - spec.beta2**self.updates)
        if spec.weight_decay:
            torch._foreach_mul_(list(self.matrices.values()), 1 - rate * spec.weight_decay)
        self.optimizer.step()
        if spec.max_norm:
            for name, matrix in self.matrices.items():
                lengths = torch.linalg.vector_norm(matrix, dim=-1 if name in self.transposed else -2, keepdim=True)
                matrix.mul_(spec.max_norm / lengths.clamp(min=spec.max_norm))
        # Past its end, PyTorch's cosine would rise again.
        if spec.schedule and self.schedule and (spec.schedule.kind != "cosine" or self.updates <= self.schedule.T_max):
            self.schedule.step()
            if spec.momentum and 0 < groups[0]["lr"] != rate:
                velocities = [state["momentum_buffer"] for state in self.optimizer.state.values()]
                torch._foreach_mul_(velocities, rate / groups[0]["lr"])

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _in_spec_layout(self, name: str, tensor: Tensor) -> Array:
        return _array(tensor.T if name in self.transposed else tensor).reshape(self.shapes[name])


def _array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)
