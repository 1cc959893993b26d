"""PyTorch. Where it departs from the spec:

- `nn.Linear` stores (units, inputs), and batch norm's momentum weighs the new value.
- SGD keeps the rate outside the velocity, so the velocity is rescaled when the rate changes.
- Adam adds ε after the bias correction, so ε is divided by that correction at each step.
- `clip_grad_norm_` adds 1e-6 to the norm, so the gradients are scaled here.
- RMSprop's ε and the unbiased running variance have no switch, and are declared.
"""

import math
from operator import attrgetter

import torch
import torch._dynamo  # torch.optim imports it on first use; here it counts as import time
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import lr_scheduler

from dropbench.adapter import Adapter, Batch, Trace
from dropbench.errors import UsageError
from dropbench.network import Array, Model, Weights, index_and_role, is_decayed, output_of, stack_of

from ..code import Site, units_first, units_last
from .operations import ATTRIBUTES, NAMES, TABLE
from .stacks import SGD, tuned_layer


class Network(nn.ModuleList):
    """The model's layers, from the table, on a copy of these weights."""

    def __init__(self, model: Model, weights: Weights, device: str = "cpu", tuned: bool = False) -> None:
        super().__init__()
        self.model, self.calls, self.stack = model, [], stack_of(weights)
        self.is_flat_chain = model.is_chain and not model.parts
        self.tensors: dict[str, Tensor] = {}
        for index, layer in enumerate(model.layers):
            code = TABLE.code(layer, site := Site.of(model, index))
            module, call = code.built(site, NAMES)
            if layer.shares:
                module = self[model.owner(index)]
            elif tuned:
                module = tuned_layer(layer, site.shape, self.stack) or module
            self.append(nn.Identity() if module is None else module.to(device))
            self.calls.append(call)
            for role in () if layer.shares else model.weight_shapes(index):
                self.tensors[f"{index}.{role}"] = attrgetter(code.attributes.get(role) or ATTRIBUTES[role])(module)
        self.requires_grad_(False)
        for name in model.trained:
            self.tensors[name].requires_grad_()
        for name, tensor in self.tensors.items():
            array = weights[name] if self.stack else units_first(index_and_role(name)[1], weights[name])
            tensor.data.copy_(torch.tensor(array).reshape(tensor.shape))

    def in_spec_layout(self, name: str, tensor: Tensor) -> Array:
        array = _array(tensor) if self.stack else units_last(index_and_role(name)[1], _array(tensor))
        return array.reshape(*self.stack, *self.model.shapes[name])

    def forward(self, x: Tensor) -> list[Tensor]:
        """Each layer's output."""
        if self.is_flat_chain:
            return [x := call(layer, x) for call, layer in zip(self.calls, self, strict=True)]
        values = self.model.split(x)
        for index, (call, layer, sources) in enumerate(zip(self.calls, self, self.model.sources, strict=True)):
            output = call(layer, *(values[source] for source in sources))
            values[index] = output.view_as(output)  # a layer may return its very input, whose gradient is another
        return [values[index] for index in range(len(self))]

    def scores(self, outputs: list[Tensor]) -> Tensor:
        if self.stack or (self.is_flat_chain and outputs[-1].ndim == 2):
            return outputs[-1]
        return torch.cat([outputs[head].flatten(1) for head in self.model.heads], 1)


def row_losses(model: Model, scores: Tensor, y: Tensor) -> Tensor:
    spec = model.loss
    if model.task == "multiclass":
        losses = F.cross_entropy(scores.movedim(-1, 1), y, reduction="none", label_smoothing=spec.label_smoothing)
    else:
        if model.task == "binary":
            targets = y * (1 - spec.label_smoothing) + spec.label_smoothing / 2 if spec.label_smoothing else y
            each = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        elif spec.kind == "huber":
            each = F.huber_loss(scores, y, reduction="none", delta=spec.delta)
        else:
            each = (F.l1_loss if spec.kind == "absolute" else F.mse_loss)(scores, y, reduction="none")
        losses = each.squeeze(-1) if each.shape[-1] == 1 else each.mean(-1)
    if spec.class_weights:
        return losses * scores.new_tensor(spec.class_weights)[y.long().view(losses.shape)]
    return losses


def build_optimizer(model: Model, trained: dict[str, Tensor], tuned: bool = True) -> torch.optim.Optimizer:
    spec, groups = model.optimizer, []
    for own, names in model.groups:
        decayed = list(filter(is_decayed, names)) if own.l2 or own.weight_decay else []
        for members, acted_on in ((decayed, True), ([name for name in names if name not in decayed], False)):
            if members:
                decays = {"weight_decay": own.l2, "decoupled_decay": own.weight_decay} if acted_on else {}
                groups.append({"params": [trained[name] for name in members], "lr": own.learning_rate} | decays)
    match spec.kind:
        case "sgd":
            kind = SGD if tuned else torch.optim.SGD
            return kind(groups, spec.learning_rate, spec.momentum, nesterov=spec.nesterov)
        case "adam":
            return torch.optim.Adam(
                groups, spec.learning_rate, (spec.beta1, spec.beta2), spec.epsilon, fused=tuned or None
            )
        case "rmsprop":
            return torch.optim.RMSprop(groups, spec.learning_rate, spec.rho, spec.epsilon, foreach=tuned or None)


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
            # CosineAnnealingLR would rise again past its end, and takes every group to one rate.
            def share(step: int) -> float:
                return schedule.factor + (1 - schedule.factor) * (1 + math.cos(math.pi * min(step / steps, 1))) / 2

            return lr_scheduler.LambdaLR(optimizer, share)


class TorchAdapter(Adapter):
    stacks = True
    conventions = ("rmsprop_epsilon_outside", "unbiased_running_variance")
    packages = ("torch",)
    device = "cpu"
    tuned = True  # with the layers of stacks.py, and the optimizer's fastest form

    @classmethod
    def use_device(cls, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise UsageError("this build of PyTorch sees no GPU; leave out --device, or install a CUDA build")
        cls.device = device
        torch.set_float32_matmul_precision("highest")  # no TF32
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
        torch.set_flush_denormal(True)  # the velocity of a dead unit decays into them, and they are slow

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.model, self.layers = model, Network(model, weights, self.device, self.tuned)
        self.tensors = self.layers.tensors
        self.trained = {name: self.tensors[name] for name in model.trained}
        self.optimizer = build_optimizer(model, self.trained, self.tuned)
        self.schedule = build_schedule(model, self.optimizer)
        self.updates = 0
        torch.manual_seed(seed)

    def weights(self) -> Weights:
        return {name: self.layers.in_spec_layout(name, tensor) for name, tensor in self.tensors.items()}

    def step(self, batch: Batch) -> Trace:
        self.layers.train()
        x, y, share = map(self._tensor, batch)
        outputs, losses = self._backpropagate(x, y, share, traced=True)
        gradients = {
            name: self.layers.in_spec_layout(name, tensor.grad).copy() for name, tensor in self.trained.items()
        }
        gradients |= {output_of(index): _array(outputs[index].grad).copy() for index in self.model.after_trained}
        self._update()
        return Trace([_array(output) for output in outputs], _array((losses * share).sum(-1)), gradients)

    def train(self, batches: Batch) -> None:
        self.layers.train()
        for x, y, share in zip(*map(self._tensor, batches), strict=True):
            self._backpropagate(x, y, share)
            self._update()
        if self.device == "cuda":
            torch.cuda.synchronize()

    def forward(self, x: Array) -> list[Array]:
        return [_array(output) for output in self._infer(x)]

    def predict(self, x: Array) -> Array:
        return _array(self.layers.scores(self._infer(x)))

    def _infer(self, x: Array) -> list[Tensor]:
        self.layers.eval()
        with torch.inference_mode():
            return self.layers.forward(self._tensor(x))

    def _losses(self, scores: Tensor, y: Tensor) -> Tensor:
        return row_losses(self.model, scores, y)

    def _backpropagate(self, x: Tensor, y: Tensor, share: Tensor, traced: bool = False) -> tuple[list[Tensor], Tensor]:
        for tensor in self.trained.values():
            tensor.grad = None
        outputs = self.layers.forward(x)
        for index in self.model.after_trained if traced else ():
            outputs[index].retain_grad()
        losses = self._losses(self.layers.scores(outputs), y)
        losses.backward(share)
        return outputs, losses

    def _update(self) -> None:
        spec, groups = self.model.optimizer, self.optimizer.param_groups
        rate = groups[0]["lr"]
        self.updates += 1
        if spec.clip_value:
            nn.utils.clip_grad_value_(self.trained.values(), spec.clip_value)
        if spec.clip_norm:
            gradients = [tensor.grad for tensor in self.trained.values()]
            torch._foreach_mul_(
                gradients, spec.clip_norm / nn.utils.get_total_norm(gradients).clamp(min=spec.clip_norm)
            )
        for group in groups:
            if spec.kind == "adam":
                group["eps"] = spec.epsilon / math.sqrt(1 - spec.beta2**self.updates)
            if decay := group.get("decoupled_decay"):
                torch._foreach_mul_([tensor.data for tensor in group["params"]], 1 - group["lr"] * decay)
        self.optimizer.step()
        if spec.max_norm:
            for name in filter(is_decayed, self.trained):
                matrix = self.trained[name].data
                incoming = -2 if self.layers.stack else tuple(range(1, matrix.ndim))
                lengths = torch.linalg.vector_norm(matrix, dim=incoming, keepdim=True)
                matrix.mul_(spec.max_norm / lengths.clamp(min=spec.max_norm))
        if self.schedule:
            self.schedule.step()
            if spec.momentum and 0 < groups[0]["lr"] != rate:
                velocities = [state["momentum_buffer"] for state in self.optimizer.state.values()]
                torch._foreach_mul_(velocities, rate / groups[0]["lr"])

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)
