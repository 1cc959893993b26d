"""Tells the watcher of a PyTorch script's models, their calls, its backward passes and its batches."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.data import RandomSampler, SequentialSampler, dataloader

from dropbench.execution.patches import Patches
from dropbench.scripts import places
from dropbench.scripts.events import Batch, Head, Known, Source
from dropbench.scripts.records import Pass
from dropbench.scripts.seeds import Seeds
from dropbench.scripts.shadowing import inner_values, recorded
from dropbench.scripts.watcher import Watcher

from .recorder import record
from .taps_operations import Operations
from .taps_optimizers import OptimizerTaps
from .taps_tensors import TORCH, array, tensors_in


class Taps:
    def __init__(self, watcher: Watcher, patches: Patches, seeds: Seeds) -> None:
        self.watcher, self.patches = watcher, patches
        self.operations = Operations(watcher)
        self.has_weights: Known[bool] = Known()
        self.loaders: Known[list] = Known()
        self.wrapped: set[type] = set()
        patches.at_end(lambda: self.operations.switch(False))
        patches.set(nn.Module, "__call__", self._tapped(nn.Module.__call__))
        for kind in [] if watcher.known.from_the_start else _subclasses(nn.Module):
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
        fixes = "torch" if torch.cuda.is_available() else None
        seeds.tap("torch.cuda.manual_seed_all", torch.cuda, "manual_seed_all", fixes)
        OptimizerTaps(watcher, patches, lambda: self.operations.switch(False))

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
                self.patches.around(kind, "forward", self._outermost)

    def _dropout_made(self, original: Callable, layer: _DropoutNd, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        self.watcher.dropout_made("torch", layer, float(layer.p))

    def _loaded(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            self.watcher.known.loaded.set(parameter, True)

    def _tapped(self, original: Callable) -> Callable:
        """Every layer's call pays for this, so it does without the further frame of `Patches.around`."""
        watcher = self.watcher

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if watcher.current is not None:
                return self.operations.call_layer(original, module, args, kwargs)
            if watcher.inside:
                return original(module, *args, **kwargs)
            return self._outermost(original, module, *args, **kwargs)

        return call

    def _outermost(self, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        watcher = self.watcher
        if watcher.is_busy:
            return original(module, *args, **kwargs)
        if (has_weights := self.has_weights.get(module)) is None:
            has_weights = self.has_weights.set(module, next(module.parameters(), None) is not None)
        if not has_weights:
            watcher.modes.layer_called(module)
            return original(module, *args, **kwargs)
        x = args[0] if args and type(args[0]) is Tensor else next(tensors_in([args, kwargs]), None)
        site = watcher.known.site(TORCH, module, module.training, torch.is_grad_enabled())
        if not site.close_looks and places.called_from("torch.optim.swa_utils"):  # it sets batch norm's statistics
            site.serves_training = True
        self.operations.switch(False)
        made = watcher.begin(site, x)
        if made is not None and made.close:
            call = partial(self.operations.call_layer, original, module, args, kwargs)
            return self._closely(made, call, module, list(tensors_in([args, kwargs])))
        with watcher.within():
            result = original(module, *args, **kwargs)
        if made is not None:
            outputs = list(tensors_in(result))
            watcher.end(made, outputs)
            self._await_backward(made, outputs)
        return result

    def _closely(self, made: Pass, call: Callable, model: nn.Module, inputs: list[Tensor]) -> Any:
        watcher = self.watcher
        self.operations.pass_begins(made, model)

        def followed() -> Any:
            self.operations.switch(True)  # above the recorder's mode, whose own calls then stay unseen
            try:
                return call()
            finally:
                self.operations.switch(False)

        with watcher.within():
            result = recorded(made, followed, lambda once: record(model, once, inputs), watcher.findings)
        outputs = list(tensors_in(result))
        self._await_backward(made, outputs)
        for head, _, scores in watcher.end(made, outputs):
            if scores.requires_grad:
                scores.register_hook(partial(_take_delta, head))
        for value, edge in inner_values(made):
            edge.node.register_prehook(partial(_take_from_edge, value, edge.output_nr))
        self.operations.owners = {}  # or the model would outlive the script's use of it
        self.operations.switch(made.site.differentiable)
        return result

    def _await_backward(self, made: Pass, outputs: list[Tensor]) -> None:
        for output in outputs:
            if output.requires_grad:
                output.register_hook(lambda _: self.watcher.reach(made))

    def _backward(self, original: Callable, /, *args: Any, **kwargs: Any) -> None:
        watcher = self.watcher
        if watcher.is_busy:
            return original(*args, **kwargs)
        self.operations.switch(False)
        weights = watcher.backward_begins()
        held = {weight: array(live.grad) for weight, live in weights.items() if live.grad is not None}
        with watcher.within():
            original(*args, **kwargs)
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
