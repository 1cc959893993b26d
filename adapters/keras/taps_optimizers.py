"""Keras' optimizers and clipping, for the watcher."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer

from dropbench.execution.patches import Patches
from dropbench.network.optimizers import Rule
from dropbench.scripts.epochs import EXACT_RATES
from dropbench.scripts.events import Change, Clip, Group, sample
from dropbench.scripts.watcher import Watcher

from .taps_compiled import CompiledTaps
from .taps_tensors import array, stored

ADAM = {"_momentums": "first", "_velocities": "second", "_velocity_hats": "most"}
STATES = {
    "SGD": {"momentums": "velocity"},
    "Adam": ADAM,
    "AdamW": ADAM,
    "Nadam": ADAM,
    "Adamax": {"_m": "first", "_u": "most"},
    "RMSprop": {"_velocities": "second", "_average_gradients": "first", "_momentums": "velocity"},
    "Adagrad": {"_accumulators": "second"},
    "Adadelta": {"_accumulated_grads": "second", "_accumulated_delta_vars": "moved"},
}
SETTINGS = {name: name for name in ("momentum", "nesterov", "amsgrad", "centered", "rho", "epsilon")}
SETTINGS |= {"beta_1": "beta1", "beta_2": "beta2", "initial_accumulator_value": "first_sum"}
CLIPS: dict[str, Any] = {"clipnorm": "each_norm", "global_clipnorm": "norm", "clipvalue": "value"}


def rule_of(optimizer: keras.Optimizer) -> Rule:
    kind = type(optimizer).__name__
    if kind not in STATES or not type(optimizer).__module__.startswith("keras"):
        return Rule(kind=f"the optimizer {kind}")
    settings = {ours: getattr(optimizer, theirs) for theirs, ours in SETTINGS.items() if hasattr(optimizer, theirs)}
    settings |= {"weight_decay": optimizer.weight_decay or 0.0, "momentum_decay": 1.0 if kind == "Nadam" else 0.0}
    return Rule(kind="adam" if kind == "AdamW" else kind.lower(), **settings)


class OptimizerTaps:
    def __init__(self, watcher: Watcher, patches: Patches, compiled: CompiledTaps) -> None:
        self.watcher, self.compiled = watcher, compiled
        self.before: dict[int, Any] | None = None  # in a close update, by the variable's identity
        self.changes: list[Change] | None = None
        patches.before(BaseOptimizer, "__init__", lambda optimizer, *_, **__: watcher.known.optimizer(optimizer))
        patches.around(BaseOptimizer, "apply", self._apply)
        patches.around(TFOptimizer, "_backend_update_step", self._update)
        for name, kind in (("clip_by_global_norm", "norm"), ("clip_by_norm", "each_norm")):
            patches.before(tf, name, partial(self._clipped, kind))

    def _clipped(self, kind: Any, /, *args: Any, **kwargs: Any) -> None:
        if tf.executing_eagerly() and not self.watcher.inside:
            self.watcher.clipped(Clip(kind, float(args[1] if len(args) > 1 else kwargs["clip_norm"])))

    def _apply(self, original: Callable, optimizer: Any, /, grads: Any, trainable_variables: Any = None) -> Any:
        watcher = self.watcher
        if watcher.is_busy or not tf.executing_eagerly():
            return original(optimizer, grads, trainable_variables)
        self.compiled.rest()
        variables = list(optimizer._trainable_variables if trainable_variables is None else trainable_variables)
        if watcher.update_begins(optimizer):
            self.before = {id(stored(each)): sample(array(each)) for each in variables}
            self.changes = []
            for name, kind in CLIPS.items():
                if limit := getattr(optimizer, name):
                    watcher.clipped(Clip(kind, float(limit), tuple(self.before)))
        try:
            with watcher.within():
                result = original(optimizer, grads, None if trainable_variables is None else variables)
        finally:
            changes, self.changes, self.before = self.changes, None, None
        if changes:  # a weight without a gradient is given to the optimizer all the same
            seen = {change.weight for change in changes}
            idle = [(weight, each) for each in map(stored, variables) if (weight := watcher.known.weights.get(each))]
            changes += [changes[0]._replace(weight=w, live=live, gradient=None) for w, live in idle if w not in seen]
        if self.compiled.plan is not None:
            self.compiled.plan.updates.append(partial(self._report, weakref.ref(optimizer), None))
        self._report(lambda: optimizer, changes)
        return result

    def _report(self, reference: Callable[[], Any], changes: list[Change] | None) -> None:
        optimizer = reference()
        if not (steps := optimizer.gradient_accumulation_steps) or int(optimizer._iterations.numpy()) % steps == 0:
            weights = map(stored, optimizer._trainable_variables)
            self.watcher.update_ended(optimizer, partial(self._groups, optimizer), weights, changes)

    def _groups(self, optimizer: Any) -> list[Group] | None:
        """Of the update that has just been made. Reading the rate takes a twentieth of a small step."""
        known = self.watcher.known.optimizer(optimizer)
        if known.updates > EXACT_RATES and self.compiled.position and known.updates % 64:
            return None
        rate = optimizer._learning_rate
        if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            rate = rate(optimizer._iterations - 1)
        rate = float(f"{float(stored(rate).numpy() if hasattr(rate, 'numpy') else optimizer.learning_rate):.7g}")
        return [Group({"rate": rate}, [id(stored(each)) for each in optimizer._trainable_variables])]

    def _update(self, original: Callable, optimizer: Any, /, grads: Any, variables: Any, learning_rate: Any) -> None:
        """Here the gradients are accumulated and clipped, and no constraint has acted."""
        if self.before is None or self.changes is None:
            return original(optimizer, grads, variables, learning_rate)
        rule, changes = rule_of(optimizer), []
        rate, earlier = float(array(learning_rate)), int(array(optimizer.iterations))
        for gradient, variable in zip(grads, variables, strict=True):
            if weight := self.watcher.known.weights.get(live := stored(variable)):
                own = rule if optimizer._use_weight_decay(variable) else rule.replace(weight_decay=0.0)
                before, state = self.before[id(live)], self._state(optimizer, variable)
                if rule.kind == "nadam":  # Keras has advanced the product already
                    state["product"] = array(optimizer._u_product) / (rule.beta1 * (1 - 0.5 * 0.96 ** (earlier + 1)))
                changes.append(Change(weight, live, own, rate, earlier, before, sample(array(gradient)), state, before))
        original(optimizer, grads, variables, learning_rate)
        self.changes += [change._replace(after=sample(array(change.live))) for change in changes]

    def _state(self, optimizer: Any, variable: Any) -> dict:
        state, index = {}, optimizer._get_variable_index(variable)
        for theirs, ours in STATES.get(type(optimizer).__name__, {}).items():
            if (held := getattr(optimizer, theirs, None)) and held[index] is not None:
                values = sample(array(held[index]))
                state[ours] = -values if theirs == "momentums" else values
        return state
