"""Tells the watcher what a PyTorch script does. Operations are seen only while a step is looked at closely."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import TorchFunctionMode
from torch.utils.data import RandomSampler, SequentialSampler, dataloader

from dropbench.execution.patches import Patches
from dropbench.network import Array
from dropbench.scripts import places
from dropbench.scripts.events import Batch, DropoutCall, Framework, Head, Known, LossCall, NormCall, Source, Weight
from dropbench.scripts.records import Pass
from dropbench.scripts.seeds import Seeds
from dropbench.scripts.shadowing import inner_values, recorded
from dropbench.scripts.watcher import Watcher

from .recorder import record
from .taps_optimizers import OptimizerTaps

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


def array(tensor: Tensor) -> Array:
    with torch._C.DisableTorchFunction():
        plain = tensor.detach().cpu()
        plain = plain.to_dense() if plain.is_sparse else plain
        return (plain.half() if plain.dtype == torch.bfloat16 else plain).numpy().copy()


TORCH = Framework("torch", array)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


class Operations(TorchFunctionMode):
    def __init__(self, taps: "Taps") -> None:
        super().__init__()
        self.taps, self.is_on = taps, False

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not self.taps.watcher.is_close:
            return function(*args, **(kwargs or {}))
        return self.taps.operation(function, args, kwargs or {})

    def switch(self, on: bool) -> None:
        """The script's own modes keep their places, as this one comes and goes in the middle of their blocks."""
        if on != self.is_on:
            modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
            for mode in [*(mode for mode in reversed(modes) if mode is not self), *([self] if on else [])]:
                torch._C._push_on_torch_function_stack(mode)
            self.is_on = on


class Taps:
    def __init__(self, watcher: Watcher, patches: Patches, seeds: Seeds) -> None:
        self.watcher, self.patches = watcher, patches
        self.operations = Operations(self)
        self.has_weights: Known[bool] = Known()
        self.loaders: Known[list] = Known()
        self.modules: list[nn.Module] = []  # whose calls are under way in a close pass
        self.owners: dict[int, tuple[str, nn.Module]] = {}  # of each parameter of the model in that pass
        self.wrapped: set[type] = set()
        patches.at_end(lambda: self.operations.switch(False))
        patches.set(nn.Module, "__call__", self._tapped(nn.Module.__call__))
        for kind in [] if watcher.from_the_start else _subclasses(nn.Module):
            self._wrap_forward(kind)
        patches.before(nn.Module, "__init__", lambda module, *_, **__: self._module_made(module))
        patches.before(nn.Module, "register_parameter", lambda module, name, value: self._parameter_made(value))
        patches.around(_DropoutNd, "__init__", self._dropout_made)
        patches.before(nn.Module, "load_state_dict", lambda module, *_, **__: self._loaded(module))
        patches.around(Tensor, "backward", self._backward)
        patches.around(torch.autograd, "backward", self._backward)
        patches.around(dataloader._BaseDataLoaderIter, "__init__", self._epoch_begins)
        patches.around(dataloader._BaseDataLoaderIter, "__next__", self._batch)
        for owner, name in ((torch.jit, "script"), (torch.jit, "trace"), (torch.export, "export")):
            patches.around(owner, name, self._untapped)
        patches.set(torch, "compile", self._uncompiled)
        patches.set(nn.Module, "compile", lambda module, *_, **__: self._uncompiled(module) and None)
        for owner, fixes in ((torch, "torch"), (torch.random, "torch"), (torch.cuda, None)):
            seeds.tap(f"{owner.__name__}.manual_seed", owner, "manual_seed", fixes)
        seeds.tap(
            "torch.cuda.manual_seed_all", torch.cuda, "manual_seed_all", "torch" if torch.cuda.is_available() else None
        )
        OptimizerTaps(watcher, patches, TORCH, lambda: self.operations.switch(False))

    def _untapped(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Compilers read the source of what they find, and their trial calls are no scorings."""
        self.operations.switch(False)
        with self.patches.lifted():
            return original(*args, **kwargs)

    def _uncompiled(self, model: Any = None, *_: Any, **__: Any) -> Any:
        self.watcher.findings.note("torch.compile was left out, as it hides the layers.")
        return self._uncompiled if model is None else model

    def _module_made(self, module: nn.Module) -> None:
        self.watcher.layer_made(module)
        self._wrap_forward(type(module))

    def _parameter_made(self, value: Any) -> None:
        if value is not None:
            self.watcher.weights_made()

    def _wrap_forward(self, kind: type) -> None:
        """For scripts that call model.forward(x)."""
        forward = getattr(kind, "forward", None) if kind is nn.Sequential else vars(kind).get("forward")
        if kind not in self.wrapped and inspect.isfunction(forward):
            self.wrapped.add(kind)
            if kind is nn.Sequential or places.is_users(inspect.unwrap(forward).__code__.co_filename):
                self.patches.around(kind, "forward", self._forward)

    def _forward(self, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (
            original(module, *args, **kwargs)
            if self.watcher.is_busy
            else self._outermost(original, module, args, kwargs)
        )

    def _dropout_made(self, original: Callable, layer: _DropoutNd, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if not self.watcher.inside:
            self.watcher.modes.dropout_made("torch", layer, float(layer.p))

    def _loaded(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            self.watcher.loaded.set(parameter, True)

    def _tapped(self, original: Callable) -> Callable:
        watcher = self.watcher

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if watcher.inside and watcher.current is None:
                return original(module, *args, **kwargs)
            if watcher.current is not None:
                return self._inner(original, module, args, kwargs)
            return (
                original(module, *args, **kwargs)
                if watcher.is_busy
                else self._outermost(original, module, args, kwargs)
            )

        return call

    def _outermost(self, original: Callable, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        watcher = self.watcher
        if (has_weights := self.has_weights.get(module)) is None:
            has_weights = self.has_weights.set(module, next(module.parameters(), None) is not None)
        if not has_weights:
            if isinstance(module, _DropoutNd):
                watcher.modes.dropout_called("torch", None, DropoutCall(places.Place(), module.p), module)
            return original(module, *args, **kwargs)
        x = args[0] if args and type(args[0]) is Tensor else next(tensors_in([args, kwargs]), None)
        site = watcher.site(TORCH, module, module.training, torch.is_grad_enabled())
        if not site.close_looks and places.called_from("torch.optim.swa_utils"):  # it sets batch norm's statistics
            site.serves_training = True
        self.operations.switch(False)
        made = watcher.begin(site, x)
        if made is not None and made.close:
            return self._closely(made, partial(self._inner, original, module, args, kwargs), module, [args, kwargs])
        watcher.inside = True
        try:
            result = original(module, *args, **kwargs)
        finally:
            watcher.inside = False
        if made is not None:
            outputs = list(tensors_in(result))
            watcher.end(made, outputs)
            self._await_backward(made, outputs)
        return result

    def _closely(self, made: Pass, call: Callable, model: nn.Module, inputs: Any) -> Any:
        watcher, self.modules, self.owners = self.watcher, [], {}
        for prefix, module in model.named_modules():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                self.owners.setdefault(id(parameter), (name, module))
            if isinstance(module, _DropoutNd) and module.p and not watcher.from_the_start:
                watcher.modes.dropout_found(module, prefix, made.site)
            if isinstance(module, torch.jit.ScriptModule):
                made.learner.opaque = True
                made.weights |= {self._weight(each, module): each for each in module.parameters()}

        def followed() -> Any:
            self.operations.switch(True)  # above the recorder's mode, whose own calls then stay unseen
            try:
                return call()
            finally:
                self.operations.switch(False)

        with watcher.within():
            result = recorded(
                made, followed, lambda once: record(model, once, list(tensors_in(inputs))), watcher.findings
            )
        outputs = list(tensors_in(result))
        self._await_backward(made, outputs)
        for head, _, scores in watcher.end(made, outputs):
            if scores.requires_grad:
                scores.register_hook(partial(_take_delta, head))
        for value, edge in inner_values(made):
            edge.node.register_prehook(partial(_take_from_edge, value, edge.output_nr))
        self.modules, self.owners = [], {}
        self.operations.switch(made.site.differentiable)
        return result

    def _await_backward(self, made: Pass, outputs: list[Tensor]) -> None:
        for output in outputs:
            if output.requires_grad:
                output.register_hook(lambda _: self.watcher.reach(made))

    def _inner(self, original: Callable, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        hides_dropout = isinstance(module, nn.MultiheadAttention) or (
            isinstance(module, nn.RNNBase) and module.num_layers > 1
        )
        if hides_dropout and module.dropout:
            call = DropoutCall(
                self.watcher.place_of(module), module.dropout, on=module.training, neighbours=self._neighbours()
            )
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
        weight = self.watcher.weight(parameter, owner, partial(Weight, name, role, tuple(parameter.shape)))
        weight.trainable = parameter.requires_grad
        return weight

    def _neighbours(self) -> list[Weight]:
        blocks = (module for module in reversed(self.modules[1:]) if next(module.parameters(), None) is not None)
        block = next(blocks, None)
        return [] if block is None else [self._weight(parameter, block) for parameter in block.parameters()]

    def operation(self, function: Callable, args: tuple, kwargs: dict) -> Any:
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
                    place, momentum = watcher.place_of(self.modules[-1]), getattr(self.modules[-1], "momentum", None)
                    made.norms.append(NormCall(place, kwargs["training"], None if momentum is None else 1 - momentum))
        return result

    def _dropout(self, made: Pass, name: str, given: Array, result: Tensor, rate: float) -> None:
        layer = self.modules[-1] if isinstance(self.modules[-1], _DropoutNd) else None
        shared: tuple[int, ...] = ()
        if name[-2:] in ("1d", "2d", "3d"):
            is_unbatched = name != "dropout2d" and given.ndim == int(name[-2]) + 1
            shared = tuple(range(1 if is_unbatched else 2, given.ndim))
        place = places.here() if layer is None else self.watcher.place_of(layer)
        call = DropoutCall(
            place, float(rate), given, array(result), DROPOUTS[name], shared, neighbours=self._neighbours()
        )
        call.unused = result
        self.watcher.modes.dropout_called("torch", made, call, layer)

    def _loss(self, name: str, args: tuple, kwargs: dict) -> None:
        given = dict(zip(("input", "target"), args, strict=False)) | kwargs
        kind, wants = LOSSES[name]
        call = LossCall(places.here(), kind, wants, array(given["input"]), array(given["target"]))
        smoothing, knee = given.get("label_smoothing", 0.0), given.get("delta", given.get("beta", 1.0))
        if smoothing and given.get("weight") is not None:
            call = call._replace(class_weights=array(given["weight"]))
        self.watcher.loss_called(call._replace(smoothing=smoothing, knee=knee, broadcasts=wants == "values"))

    def _backward(self, original: Callable, /, *args: Any, **kwargs: Any) -> None:
        watcher = self.watcher
        if watcher.is_busy:
            return original(*args, **kwargs)
        self.operations.switch(False)
        weights = watcher.backward_begins()
        held = {weight: array(live.grad) for weight, live in weights.items() if live.grad is not None}
        watcher.inside = True
        try:
            original(*args, **kwargs)
        finally:
            watcher.inside = False
        now = {weight: array(live.grad) for weight, live in weights.items() if live.grad is not None}
        watcher.backward_ended(now, held)

    def _epoch_begins(self, original: Callable, iterator: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(iterator, loader, *args, **kwargs)
        rows = batches = shuffled = None
        if loader.batch_size and type(loader.sampler).__module__ == RandomSampler.__module__:
            rows, batches = len(loader.sampler), len(loader)
            shuffled = not isinstance(loader.sampler, SequentialSampler)
        self.loaders.set(iterator, [Source(rows, batches, shuffled, places.here()), 0])

    def _batch(self, original: Callable, iterator: Any) -> Any:
        batch = original(iterator)
        if known := self.loaders.get(iterator):
            self.watcher.batch = Batch(list(tensors_in(batch)), *known)
            known[1] += 1
        return batch


def _take_delta(head: Head, gradient: Tensor) -> None:
    if gradient is not None and gradient.numel() == head.scores.size:
        head.delta = array(gradient).reshape(head.scores.shape)


def _take_from_edge(head: Head, index: int, gradients: tuple[Tensor, ...]) -> None:
    _take_delta(head, gradients[index])


def _subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [each for child in children for each in (child, *_subclasses(child))]
