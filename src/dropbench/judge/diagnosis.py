"""Name the cause of a difference: replay it under each known convention and each wrong setting, and see which fits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple, get_args

import numpy as np

from dropbench.judge.conventions import CONVENTIONS, Convention
from dropbench.judge.findings import Check, Comparison
from dropbench.network import Activation, ActivationKind, Model
from dropbench.network.reference import Reference
from dropbench.network.rounding import TINY

UNKNOWN = "no known convention or mistake explains this"
NOT_FINITE = "the numbers turned NaN or infinite", "lower the learning rate, or scale the data"
BELOW_ONE = ("rate", "momentum", "beta1", "beta2", "rho")
# Masks cannot be judged if their layer is wrong, nor their rate if they are not independent.
RESTS_ON = {"mask_rate": ("layer_outputs", "mask_freshness"), "mask_freshness": ("layer_outputs",)}
LAYER_SETTINGS = {"dropout": ("rate",), "leaky_relu": ("slope",), "batch_norm": ("epsilon", "momentum")}


class Setting(NamedTuple):
    owner: str
    name: str
    value: float
    change: Callable[..., Model]  # takes a model, and the new value under `name`

    def mistaken_for(self, value: float) -> Convention:
        does = f"uses a {self.owner} {self.name.replace('_', ' ')} of {value:g} where the spec has {self.value:g}"
        return Convention(does, f"set it to {self.value:g}", edit=partial(self.change, **{self.name: value}))


@dataclass(frozen=True)
class Case:
    """A failed comparison, and the means to try it again under other formulas."""

    reference: Reference
    failure: Comparison
    retry: Callable[[Reference], Comparison]  # the failed comparison alone
    holds: Callable[[Reference], bool]  # whether that check passes on every step in view

    def residuals(self, reference: Reference) -> np.ndarray:
        """The failed array's errors, over the original limits, so that looser limits explain nothing."""
        errors = (self.failure.got - self.retry(reference).expected.value) / (self.failure.expected.error + TINY)
        return np.nan_to_num(np.ravel(errors), nan=1e30).clip(-1e30, 1e30)

    def explained_by(self, suspect: Convention) -> bool:
        reference = suspect.applied_to(self.reference)
        return bool(np.abs(self.residuals(reference)).max() < self.failure.ratio / 2 and self.holds(reference))


def diagnose(case: Case) -> tuple[str, str]:
    """The cause and its fix."""
    if plain := _plain_cause(case):
        return plain
    model = case.reference.model
    named = (convention for convention in CONVENTIONS.values() if convention.applies(model))
    for suspects in (named, _other_activations(case), _wrong_settings(case)):
        fitting = list({suspect.does: suspect for suspect in suspects if case.explained_by(suspect)}.values())
        if len(fitting) == 1:
            return f"this adapter {fitting[0].does}", fitting[0].fix
        if fitting:
            return f"several causes fit: this adapter {'; or it '.join(suspect.does for suspect in fitting)}", ""
    return UNKNOWN, ""


def with_root_causes(checks: list[Check]) -> list[Check]:
    """A failure that only follows from another takes that one's cause."""
    failed = {check.check: check for check in checks if check.status == "fail"}
    named = [check for check in failed.values() if check.cause not in (UNKNOWN, NOT_FINITE[0])]

    def with_root(check: Check) -> Check:
        if check.cause == NOT_FINITE[0]:
            roots = named
        else:
            roots = [
                each for each in named if each.check in RESTS_ON.get(check.check, ()) and "(dropout)" in each.where
            ]
        return check.replace(cause=roots[0].cause, fix=roots[0].fix) if roots else check

    return [with_root(check) if check.status == "fail" else check for check in checks]


def _plain_cause(case: Case) -> tuple[str, str] | None:
    model, failure = case.reference.model, case.failure
    got, expected = failure.got, failure.expected.value
    if got.shape != expected.shape:
        if failure.check == "layer_outputs" and got.shape[-2:] == (model.batch_size, expected.shape[-1]):
            return "this adapter pads a short last batch", "train on the rows given"
        gave = "nothing" if not got.shape and np.isnan(got) else f"shape {got.shape}"
        return f"this adapter gives {gave} where shape {expected.shape} is due", "follow the shapes in model.shapes"
    if not (np.abs(expected) < np.finfo(np.float32).max).all():
        return NOT_FINITE
    if not np.isfinite(got).all():
        if failure.layer is not None and getattr(model.layers[failure.layer], "rate", 0) == 1:
            return "this adapter's dropout gives NaN at rate 1, as MXNet's does", "multiply by zero at rate 1"
        return "this adapter gives NaN or infinity where the reference is finite", ""
    return None


def _scopes(model: Model, index: int) -> list[list[int]]:
    """A mistake may be in all layers like this one, or in this one alone."""
    alike = [other for other, layer in enumerate(model.layers) if layer == model.layers[index]]
    return [alike] if alike == [index] else [alike, [index]]


def _other_activations(case: Case) -> Iterator[Convention]:
    model, index = case.reference.model, case.failure.layer
    if index is not None and isinstance(layer := model.layers[index], Activation):
        for kind, scope in product(get_args(ActivationKind), _scopes(model, index)):
            edit = partial(Model.with_layers, indexes=scope, kind=kind)
            yield Convention(f"uses {kind} where the spec has {layer.kind}", f"use {layer.kind}", edit=edit)


def _settings(case: Case) -> Iterator[Setting]:
    """The numbers of the spec that bear on the failure."""
    model, index = case.reference.model, case.failure.layer
    if case.failure.check == "updates":
        optimizer = model.optimizer
        for name in ("learning_rate", *optimizer.own_settings, "l2", "weight_decay", "max_norm"):
            if isinstance(value := getattr(optimizer, name), float):
                yield Setting(optimizer.kind, name, value, Model.with_optimizer)
    elif index is not None:
        layer = model.layers[index]
        for name, scope in product(LAYER_SETTINGS.get(layer.kind, ()), _scopes(model, index)):
            yield Setting(layer.kind, name, getattr(layer, name), partial(Model.with_layers, indexes=scope))


def _wrong_settings(case: Case) -> Iterator[Convention]:
    """For each setting, the shortest number that explains the failure, if one does."""
    for setting in _settings(case):
        fitted = _fit(case, setting)
        for candidate in dict.fromkeys([0.0, *(float(f"{fitted:.{digits}g}") for digits in range(1, 7))]):
            if candidate != setting.value and case.explained_by(suspect := setting.mistaken_for(candidate)):
                yield suspect
                break


def _fit(case: Case, setting: Setting) -> float:
    from scipy.optimize import least_squares

    def residuals(logarithm: np.ndarray) -> np.ndarray:
        changed = setting.mistaken_for(float(np.exp(logarithm[0]))).applied_to(case.reference)
        return case.residuals(changed) / case.failure.ratio

    upper = 0.99999 if setting.name in BELOW_ONE else 1e6
    first = np.log(min(setting.value or 0.01, upper * 0.9999))
    fit = least_squares(residuals, [first], bounds=(-40, np.log(upper)), max_nfev=25, gtol=None)
    return float(np.exp(fit.x[0]))
