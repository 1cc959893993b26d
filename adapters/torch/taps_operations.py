"""The layers and operations of a PyTorch step, which are seen only while it is looked at closely."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import TorchFunctionMode

from dropbench.network import Array
from dropbench.scripts import places
from dropbench.scripts.events import DropoutCall, LossCall, NormCall, Weight
from dropbench.scripts.records import Pass
from dropbench.scripts.watcher import Watcher

from .taps_tensors import TORCH, array, tensors_in

SQUASHES = {"softmax": "softmax", "sigmoid": "sigmoid", "sigmoid_": "sigmoid", "log_softmax": "log_softmax"}
DROPOUTS = {"dropout": "dropout", "alpha_dropout": "alpha_dropout", "feature_alpha_dropout": "alpha_dropout"}
DROPOUTS |= dict.fromkeys(("dropout1d", "dropout2d", "dropout3d"), "dropout")
LOSSES: dict[str, Any] = {
    "cross_entropy": ("cross_entropy", "scores"),
    "nll_loss": ("cross_entropy", "log_probabilities"),
    "binary_cross_entropy": ("binary", "probabilities"),
    "binary_cross_entropy_with_logits": ("binary", "scores"),
    "mse_loss": ("squared", "values"),
    "l1_loss": ("absolute", "values"),
    "smooth_l1_loss": ("huber", "values"),
    "huber_loss": ("huber", "values"),
}
NORMS = (_BatchNorm, nn.LayerNorm, nn.GroupNorm)


class Operations(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher, self.is_on = watcher, False
        self.modules: list[nn.Module] = []  # whose calls are under way in a close pass
        self.owners: dict[int, tuple[str, nn.Module]] = {}  # of each parameter of the model in that pass

    def switch(self, on: bool) -> None:
        """The script's own modes keep their places, as this one comes and goes in the middle of their blocks."""
        if on != self.is_on:
            modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
            for mode in [*(mode for mode in reversed(modes) if mode is not self), *([self] if on else [])]:
                torch._C._push_on_torch_function_stack(mode)
            self.is_on = on

    def pass_begins(self, made: Pass, model: nn.Module) -> None:
        watcher, self.owners = self.watcher, {}
        for prefix, module in model.named_modules():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                self.owners.setdefault(id(parameter), (name, module))
            if isinstance(module, _DropoutNd) and module.p and not watcher.known.from_the_start:
                watcher.modes.dropout_found(module, prefix, made.site)
            if isinstance(module, torch.jit.ScriptModule):
                made.learner.opaque = True
                made.weights |= {self._weight(each, module): each for each in module.parameters()}

    def call_layer(self, original: Callable, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        is_stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
        if (is_stacked or isinstance(module, nn.MultiheadAttention)) and module.dropout:  # it hides its dropout
            place = self.watcher.known.place_of(module)
            call = DropoutCall(place, module.dropout, on=module.training, neighbours=self._neighbours())
            self.watcher.modes.dropout_called("torch", self.watcher.current, call, module)
        self.modules.append(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            self.modules.pop()

    def _weight(self, parameter: nn.Parameter, user: nn.Module) -> Weight:
        own = (f"{type(user).__name__}.{name}" for name, each in user.named_parameters() if each is parameter)
        name, owner = self.owners.get(id(parameter)) or (next(own, "a parameter"), user)
        role = "bias" if "bias" in name.rpartition(".")[2] else "weight" if parameter.ndim > 1 else "other"
        if isinstance(owner, NORMS):
            role = "shift" if role == "bias" else "scale"
        elif isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            role = "other"
        weight = self.watcher.known.weight(parameter, owner, partial(Weight, name, role, tuple(parameter.shape)))
        weight.trainable = parameter.requires_grad
        return weight

    def _neighbours(self) -> list[Weight]:
        blocks = (module for module in reversed(self.modules[1:]) if next(module.parameters(), None) is not None)
        block = next(blocks, None)
        return [] if block is None else [self._weight(parameter, block) for parameter in block.parameters()]

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not self.watcher.is_close:
            return function(*args, **kwargs)
        watcher, made, name = self.watcher, self.watcher.current, getattr(function, "__name__", "")
        inputs = list(tensors_in([args, kwargs]))
        given = array(inputs[0]) if made and inputs and name in DROPOUTS else None  # it may act in place
        if name in LOSSES and function is getattr(functional, name):
            with watcher.guarded():
                self._loss(name, args, kwargs)
        result = function(*args, **kwargs)
        if not inputs or next(tensors_in(result), None) is None:
            return result
        with watcher.guarded():
            watcher.operation(TORCH, SQUASHES.get(name, ""), inputs, result)
            if made:
                for parameter in (each for each in inputs if isinstance(each, nn.Parameter)):
                    made.weights[self._weight(parameter, self.modules[-1])] = parameter
                if given is not None:
                    self._dropout(made, name, given, result, args[1] if len(args) > 1 else kwargs.get("p", 0.5))
                elif name == "batch_norm" and function is functional.batch_norm and args[1] is not None:
                    place = watcher.known.place_of(self.modules[-1])
                    momentum = getattr(self.modules[-1], "momentum", None)
                    made.norms.append(NormCall(place, kwargs["training"], None if momentum is None else 1 - momentum))
        return result

    def _dropout(self, made: Pass, name: str, given: Array, result: Tensor, rate: float) -> None:
        layer = self.modules[-1] if isinstance(self.modules[-1], _DropoutNd) else None
        shared: tuple[int, ...] = ()
        if name[-2:] in ("1d", "2d", "3d"):
            is_unbatched = name != "dropout2d" and given.ndim == int(name[-2]) + 1
            shared = tuple(range(1 if is_unbatched else 2, given.ndim))
        place = self.watcher.known.place_of(layer)
        call = DropoutCall(place, float(rate), given, array(result), DROPOUTS[name], shared)
        call.neighbours, call.unused = self._neighbours(), result
        self.watcher.modes.dropout_called("torch", made, call, layer)

    def _loss(self, name: str, args: tuple, kwargs: dict) -> None:
        given = dict(zip(("input", "target"), args, strict=False)) | kwargs
        kind, wants = LOSSES[name]
        call = LossCall(places.here(), kind, wants, array(given["input"]), array(given["target"]))
        smoothing, knee = given.get("label_smoothing", 0.0), given.get("delta", given.get("beta", 1.0))
        if smoothing and given.get("weight") is not None:
            call = call._replace(class_weights=array(given["weight"]))
        self.watcher.loss_called(call._replace(smoothing=smoothing, knee=knee, broadcasts=wants == "values"))
