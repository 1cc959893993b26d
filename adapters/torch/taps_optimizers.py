"""PyTorch's optimizers, schedulers and clipping, for the watcher."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dropbench.execution.patches import Patches
from dropbench.network.optimizers import Rule
from dropbench.scripts import places
from dropbench.scripts.events import Change, Clip, Group, Known, sample
from dropbench.scripts.records import Scheduler
from dropbench.scripts.watcher import Watcher

from .taps_tensors import array

STATES = {
    "momentum_buffer": "velocity",
    **dict.fromkeys(("exp_avg", "grad_avg"), "first"),
    **dict.fromkeys(("exp_avg_sq", "square_avg", "sum"), "second"),
    **dict.fromkeys(("max_exp_avg_sq", "exp_inf"), "most"),
    "acc_delta": "moved",
    "mu_product": "product",
}
SETTINGS = {
    name: name for name in ("momentum", "dampening", "nesterov", "amsgrad", "centered", "rho", "momentum_decay")
}
SETTINGS |= {"alpha": "rho", "eps": "epsilon", "initial_accumulator_value": "first_sum"}


def rule_of(optimizer: torch.optim.Optimizer, group: dict) -> Rule:
    kind = type(optimizer).__name__
    if not type(optimizer).__module__.startswith("torch.optim") or kind in ("Adafactor", "ASGD", "Muon"):
        return Rule(kind=f"the optimizer {kind}")
    settings = {ours: group[theirs] for theirs, ours in SETTINGS.items() if theirs in group}
    settings |= dict(zip(("beta1", "beta2"), map(float, group.get("betas", ())), strict=False))
    is_decoupled = kind == "AdamW" or group.get("decoupled_weight_decay")
    settings["weight_decay" if is_decoupled else "l2"] = group.get("weight_decay", 0.0)
    settings["rate_outside"] = bool(settings.get("momentum"))
    settings["epsilon_outside"] = kind not in ("SGD", "Adadelta", "NAdam")
    return Rule(kind="adam" if kind == "AdamW" else kind.lower(), **settings)


def _rate(group: dict, earlier: int) -> float:
    return float(group.get("lr") or 0) / (1 + earlier * group.get("lr_decay", 0))


def _group(optimizer: torch.optim.Optimizer, group: dict) -> Group:
    """As it was in the update that has just been made."""
    states = (optimizer.state.get(live, {}) for live in group["params"] if group.get("lr_decay"))
    earlier = max((int(state.get("step", 1)) - 1 for state in states), default=0)
    settings = {"rate": _rate(group, earlier), "decay": group.get("weight_decay", 0.0)}
    settings["momentum"] = group.get("momentum", 0.0)
    settings |= zip(("beta1", "beta2"), map(float, group.get("betas", ())), strict=False)
    return Group(settings, [id(live) for live in group["params"] if live.requires_grad])


class OptimizerTaps:
    def __init__(self, watcher: Watcher, patches: Patches, rest: Callable[[], None]) -> None:
        self.watcher, self.rest = watcher, rest
        self.stepping: Any = None
        self.changes: list[Change] | None = None
        self.schedulers: Known[Scheduler] = Known()
        for hook in (register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after)):
            patches.at_end(hook.remove)
        patches.before(
            torch.optim.Optimizer, "__init__", lambda optimizer, *_, **__: watcher.known.optimizer(optimizer)
        )
        for kind in vars(lr_scheduler).values():
            if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler) and "step" in vars(kind):
                patches.around(kind, "step", self._scheduled)
        patches.around(torch.nn.utils, "clip_grad_norm_", partial(self._clipped, "norm", "max_norm"))
        patches.around(torch.nn.utils, "clip_grad_value_", partial(self._clipped, "value", "clip_value"))

    def _clipped(self, kind: Any, name: str, original: Callable, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)  # a generator runs only once
        result = original(parameters, *args, **kwargs)
        limit = float(args[0] if args else kwargs[name])
        order = float(args[1] if kind == "norm" and args[1:] else kwargs.get("norm_type", 2))
        if parameters and limit < float("inf"):
            self.watcher.clipped(Clip(kind, limit, tuple(map(id, parameters)), order))
        return result

    def _scheduled(self, original: Callable, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A scheduler steps once as it is made."""
        if (known := self.schedulers.get(scheduler)) is None:
            length = getattr(scheduler, "T_max", getattr(scheduler, "total_steps", None))
            known = Scheduler(places.here(), self.watcher.known.optimizer(scheduler.optimizer), length)
            self.watcher.known.schedulers.append(self.schedulers.set(scheduler, known))
        if not getattr(scheduler, "_is_initial", False) and known.optimizer.updates:
            known.steps += 1
            if known.steps == 1:
                for learner in known.optimizer.learners:
                    learner.places.setdefault("schedule", places.here())
        return original(scheduler, *args, **kwargs)

    def _before(self, optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict) -> tuple | None:
        self.rest()
        self.stepping, self.changes = optimizer, None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._read(optimizer)
            return None

        def read_after_closure() -> Any:
            loss = closure()
            self.rest()
            self._read(optimizer)
            return loss

        return args[:1], kwargs | {"closure": read_after_closure}

    def _read(self, optimizer: torch.optim.Optimizer) -> None:
        if self.watcher.update_begins(optimizer):
            with self.watcher.guarded():
                self.changes = [each for group in optimizer.param_groups for each in self._changes(optimizer, group)]

    def _changes(self, optimizer: torch.optim.Optimizer, group: dict) -> list[Change]:
        rule, changes = rule_of(optimizer, group), []
        for live in group["params"]:
            if (weight := self.watcher.known.weights.get(live)) and live.requires_grad:
                held = optimizer.state.get(live, {})
                state = {STATES[k]: sample(array(v)) for k, v in held.items() if k in STATES and isinstance(v, Tensor)}
                earlier, before = int(held.get("step", 0)), sample(array(live))
                rate = _rate(group, earlier)
                gradient = None if live.grad is None else sample(array(live.grad))
                changes.append(Change(weight, live, rule, rate, earlier, before, gradient, state, before))
        return changes

    def _after(self, optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict) -> None:
        if self.stepping is not optimizer:  # it wraps one that has reported already
            return
        self.stepping, changes, groups = None, self.changes, optimizer.param_groups
        if changes is not None:
            changes = [change._replace(after=sample(array(change.live))) for change in changes]
        self.changes = None
        weights = (live for group in groups for live in group["params"])
        self.watcher.update_ended(optimizer, lambda: [_group(optimizer, each) for each in groups], weights, changes)
