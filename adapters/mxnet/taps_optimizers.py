"""MXNet's optimizers and clipping, for the watcher, and what the taps of Gluon and of Module share."""

from collections.abc import Callable
from typing import Any, Protocol

import mxnet as mx
import numpy as np
from mxnet import gluon, nd

from dropbench.execution.patches import Patches
from dropbench.network import Array
from dropbench.network.optimizers import Rule
from dropbench.scripts.events import Change, Clip, Framework, sample
from dropbench.scripts.watcher import Watcher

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
AS_NUMPY = nd.NDArray.asnumpy  # the recorder takes a call of the method for the model leaving MXNet
SQUASHES = {"softmax": "softmax", "softmaxactivation": "softmax", "log_softmax": "log_softmax", "sigmoid": "sigmoid"}


def array(live: Any) -> Array:
    return AS_NUMPY(live if isinstance(live, nd.NDArray) else live.list_data()[0])


MXNET = Framework("mxnet", array)


def arrays_in(value: Any) -> list[nd.NDArray]:
    if isinstance(value, list | tuple):
        return [found for each in value for found in arrays_in(each)]
    return [value] if isinstance(value, nd.NDArray) else []


def squash_of(operator: str, settings: dict[str, str]) -> str:
    return SQUASHES.get(settings.get("act_type", "") if operator.lower() == "activation" else operator.lower(), "")


def role_of(name: str, shape: tuple[int, ...]) -> str:
    ending = name.rpartition("_")[2]
    return {"bias": "bias", "gamma": "scale", "beta": "shift"}.get(ending, "weight" if len(shape) > 1 else "other")


def rule_of(optimizer: mx.optimizer.Optimizer, index: Any) -> Rule:
    kind = type(optimizer).__name__
    if kind not in STATES or not type(optimizer).__module__.startswith("mxnet"):
        return Rule(kind=f"the optimizer {kind}")
    settings = {ours: getattr(optimizer, theirs) for theirs, ours in SETTINGS.items() if hasattr(optimizer, theirs)}
    settings["weight_decay" if kind in ("AdaGrad", "AdaDelta") else "l2"] = optimizer._get_wd(index)
    if settings.get("centered"):
        settings["momentum"] = optimizer.gamma2
    return Rule(
        kind="sgd" if kind == "NAG" else kind.lower(), nesterov=kind == "NAG" and optimizer.momentum > 0, **settings
    )


class Modules(Protocol):
    def parameters(self, group: Any) -> dict[str, Any]: ...

    def updated(self, module: Any) -> None: ...


class OptimizerTaps:
    def __init__(self, watcher: Watcher, patches: Patches, modules: Modules) -> None:
        self.watcher, self.modules = watcher, modules
        patches.before(mx.optimizer.Optimizer, "__init__", lambda optimizer, *_, **__: watcher.optimizer(optimizer))
        patches.around(gluon.Trainer, "_update", self._trainer)
        patches.around(mx.mod.Module, "update", self._module)
        patches.before(
            gluon.utils, "clip_global_norm", lambda _, max_norm, *__, **___: watcher.clipped(Clip("norm", max_norm))
        )

    def _trainer(self, original: Callable, trainer: gluon.Trainer, /, *args: Any, **kwargs: Any) -> None:
        def weights() -> dict:
            return {index: each for index, each in enumerate(trainer._params) if each.grad_req != "null"}

        self._update(trainer._optimizer, trainer._updaters[0], weights, lambda: original(trainer, *args, **kwargs))

    def _module(self, original: Callable, module: mx.mod.Module) -> None:
        def weights() -> dict:
            own, devices = self.modules.parameters(module._exec_group).values(), len(module._context)
            return {index * devices: each for index, each in enumerate(own) if each.grad_req != "null"}

        self._update(module._optimizer, module._updater, weights, lambda: original(module))
        self.modules.updated(module)

    def _update(self, optimizer: Any, updater: Any, weights: Callable[[], dict], update: Callable[[], None]) -> None:
        watcher, changes = self.watcher, None
        if watcher.is_busy:
            return update()
        read = {}
        if close := watcher.update_begins(optimizer):
            for index, live in weights().items():
                if weight := watcher.weights.get(live):
                    held = arrays_in(updater.states.get(index)) if updater else []
                    names = STATES.get(type(optimizer).__name__, ())
                    state = {name: sample(array(each)) for name, each in zip(names, held, strict=False)}
                    read[index] = weight, live, sample(array(live)), sample(array(live.list_grad()[0])), state
        with watcher.within():
            update()
        if close:
            changes = [self._change(optimizer, index, *found) for index, found in read.items()]
        watcher.update_ended(optimizer, lambda: _rate(optimizer), lambda: weights().values(), changes)

    def _change(
        self, optimizer: Any, index: int, weight: Any, live: Any, before: Array, given: Array, state: dict
    ) -> Change:
        """Read after the update, as that advances the schedule first."""
        rule, gradient = rule_of(optimizer, index), given * np.float32(optimizer.rescale_grad)
        if limit := optimizer.clip_gradient:
            self.watcher.clipped(Clip("value", limit))
            decay = 0 if rule.kind == "sgd" else np.float32(rule.l2) * before  # the others clip it too
            gradient = np.where(np.abs(gradient + decay) > limit, np.sign(gradient + decay) * limit - decay, gradient)
        if "velocity" in state:
            state["velocity"] = -state["velocity"]
        rate = 1.0 if rule.kind == "adadelta" else optimizer._get_lr(index)
        earlier = optimizer._index_update_count.get(index, 1) - 1
        after = sample(array(live))
        return Change(
            weight, live, rule, rate, earlier, before, gradient, state, after, 1 / optimizer.rescale_grad, given
        )


def _rate(optimizer: Any) -> float:
    return 1.0 if isinstance(optimizer, mx.optimizer.AdaDelta) else float(optimizer.learning_rate)
