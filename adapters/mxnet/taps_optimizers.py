"""MXNet's optimizers and clipping, for the watcher."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import count
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon

from dropbench.execution.patches import Patches
from dropbench.network import Array
from dropbench.network.optimizers import Rule
from dropbench.scripts.events import Change, Clip, Group, sample
from dropbench.scripts.watcher import Watcher

from .taps_module import ModuleTaps
from .taps_tensors import array, arrays_in

STATES = {
    "SGD": ("velocity",),
    "NAG": ("velocity",),
    "Adam": ("first", "second"),
    "Adamax": ("first", "most"),
    "RMSProp": ("second", "first", "velocity"),
    "AdaGrad": ("second",),
    "AdaDelta": ("second", "moved"),
}
SETTINGS = {name: name for name in ("momentum", "beta1", "beta2", "rho", "epsilon", "centered")}
SETTINGS |= {"gamma1": "rho", "float_stable_eps": "epsilon"}


def rule_of(optimizer: mx.optimizer.Optimizer, index: Any) -> Rule:
    kind = type(optimizer).__name__
    if kind not in STATES or not type(optimizer).__module__.startswith("mxnet"):
        return Rule(kind=f"the optimizer {kind}")
    settings = {ours: getattr(optimizer, theirs) for theirs, ours in SETTINGS.items() if hasattr(optimizer, theirs)}
    settings["weight_decay" if kind in ("AdaGrad", "AdaDelta") else "l2"] = optimizer._get_wd(index)
    if settings.get("centered"):
        settings["momentum"] = optimizer.gamma2
    if kind == "NAG":
        return Rule(kind="sgd", nesterov=optimizer.momentum > 0, **settings)
    return Rule(kind=kind.lower(), **settings)


class OptimizerTaps:
    def __init__(self, watcher: Watcher, patches: Patches, modules: ModuleTaps) -> None:
        self.watcher, self.modules = watcher, modules
        patches.before(
            mx.optimizer.Optimizer, "__init__", lambda optimizer, *_, **__: watcher.known.optimizer(optimizer)
        )
        patches.around(gluon.Trainer, "_update", self._trainer)
        patches.around(mx.mod.Module, "update", self._module)
        patches.before(gluon.utils, "clip_global_norm", self._clipped)

    def _clipped(self, arrays: Any, max_norm: float, *_: Any, **__: Any) -> None:
        self.watcher.clipped(Clip("norm", max_norm))

    def _trainer(self, original: Callable, trainer: gluon.Trainer, /, *args: Any, **kwargs: Any) -> None:
        update = partial(original, trainer, *args, **kwargs)
        self._update(trainer._optimizer, trainer._updaters[0], trainer._params, 1, update)

    def _module(self, original: Callable, module: mx.mod.Module) -> None:
        weights = self.modules.parameters(module._exec_group).values()
        self._update(module._optimizer, module._updater, weights, len(module._context), partial(original, module))
        self.modules.updated(module)

    def _update(self, optimizer: Any, updater: Any, weights: Collection, devices: int, update: Callable) -> None:
        """The optimizer numbers each weight on each device."""
        watcher, read = self.watcher, {}
        if watcher.is_busy:
            return update()
        if close := watcher.update_begins(optimizer):
            for index, live in zip(count(step=devices), weights):
                if live.grad_req != "null" and (weight := watcher.known.weights.get(live)):
                    held = arrays_in(updater.states.get(index)) if updater else []
                    names = STATES.get(type(optimizer).__name__, ())
                    state = {name: sample(array(each)) for name, each in zip(names, held, strict=False)}
                    read[index] = weight, live, sample(array(live)), sample(array(live.list_grad()[0])), state
        with watcher.within():
            update()
        changes = [self._change(optimizer, index, *found) for index, found in read.items()] if close else None
        trained = {index: live for index, live in zip(count(step=devices), weights) if live.grad_req != "null"}
        watcher.update_ended(optimizer, lambda: _groups(optimizer, trained), trained.values(), changes)

    def _change(
        self, optimizer: Any, index: int, weight: Any, live: Any, before: Array, given: Array, state: dict
    ) -> Change:
        """Read after the update, as that advances the schedule first."""
        rule, gradient = rule_of(optimizer, index), given * np.float32(optimizer.rescale_grad)
        if limit := optimizer.clip_gradient:
            self.watcher.clipped(Clip("value", limit, (id(live),)))
            decay = 0 if rule.kind == "sgd" else np.float32(rule.l2) * before  # the others clip it too
            gradient = np.where(np.abs(gradient + decay) > limit, np.sign(gradient + decay) * limit - decay, gradient)
        if "velocity" in state:
            state["velocity"] = -state["velocity"]
        rate = 1.0 if rule.kind == "adadelta" else optimizer._get_lr(index)
        earlier = optimizer._index_update_count.get(index, 1) - 1
        after, divisor = sample(array(live)), 1 / optimizer.rescale_grad
        return Change(weight, live, rule, rate, earlier, before, gradient, state, after, divisor, given)


def _groups(optimizer: Any, weights: dict[int, Any]) -> list[Group]:
    """Each weight may have its own multiple of the rate and of the decay."""
    indices, momentum = list(weights), getattr(optimizer, "momentum", 0.0)
    rates = [1.0] * len(indices) if isinstance(optimizer, mx.optimizer.AdaDelta) else optimizer._get_lrs(indices)
    alike: dict[tuple[float, float], list[int]] = {}
    for live, rate, decay in zip(weights.values(), rates, optimizer._get_wds(indices), strict=True):
        alike.setdefault((float(rate), float(decay)), []).append(id(live))
    return [Group({"rate": rate, "decay": decay, "momentum": momentum}, own) for (rate, decay), own in alike.items()]
