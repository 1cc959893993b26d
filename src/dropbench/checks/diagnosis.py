"""Name the cause of a difference: replay it under each known convention and each wrong setting, and see which fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import get_args

import numpy as np

from dropbench.checks.verdicts import Check, Comparison
from dropbench.reference.conventions import CONVENTIONS, Convention
from dropbench.reference.network import Reference
from dropbench.reference.rounding import TINY
from dropbench.spec import Activation, ActivationKind, Model

UNKNOWN = "no known convention or mistake explains this"
NOT_FINITE = "the numbers turned NaN or infinite", "lower the learning rate, or scale the data"
BELOW_ONE = ("rate", "momentum", "beta1", "beta2", "rho")
LAYER_SETTINGS = {"dropout": ("rate",), "leaky_relu": ("slope",), "batch_norm": ("epsilon", "momentum")}
Edit = Callable[[Model, float], Model]


class Case:
    """A failed comparison, and the means to try it again under other formulas."""

    def __init__(
        self,
        reference: Reference,
        failure: Comparison,
        retry: Callable[[Reference], Comparison],
        holds: Callable[[Reference], bool],
    ) -> None:
        self.reference, self.failure = reference, failure
        self.retry = retry  # the failed comparison alone
        self.holds = holds  # whether that check passes on every step in view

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

    def root(check: Check) -> Check | None:
        if check.cause == NOT_FINITE[0]:
            return next(iter(named), None)
        # Masks cannot be judged if their layer is wrong, nor their rate if they are not independent.
        sources = {"mask_rate": ("layer_outputs", "mask_freshness"), "mask_freshness": ("layer_outputs",)}
        return next(
            (each for each in named if each.check in sources.get(check.check, ()) and "(dropout)" in each.where), None
        )

    roots = [root(check) if check.status == "fail" else None for check in checks]
    return [
        check.replace(cause=each.cause, fix=each.fix) if each else check
        for check, each in zip(checks, roots, strict=True)
    ]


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


def _with_layers(model: Model, indexes: list[int], **changes: object) -> Model:
    layers = (layer.replace(**changes) if index in indexes else layer for index, layer in enumerate(model.layers))
    return model.replace(layers=tuple(layers))


def _scopes(model: Model, index: int) -> list[list[int]]:
    """A mistake may be in all layers like this one, or in this one alone."""
    alike = [other for other, layer in enumerate(model.layers) if layer == model.layers[index]]
    return [alike] if alike == [index] else [alike, [index]]


def _other_activations(case: Case) -> Iterator[Convention]:
    model, index = case.reference.model, case.failure.layer
    if index is not None and isinstance(layer := model.layers[index], Activation):
        for kind, scope in product(get_args(ActivationKind), _scopes(model, index)):
            yield Convention(
                f"uses {kind} where the spec has {layer.kind}",
                f"use {layer.kind}",
                bool,
                edit=lambda model, kind=kind, scope=scope: _with_layers(model, scope, kind=kind),  # type: ignore[misc]
            )


def _settings(case: Case) -> Iterator[tuple[str, str, float, Edit]]:
    """The numbers of the spec that bear on the failure: whose each is, its name, its value and how to change it."""
    model, index = case.reference.model, case.failure.layer
    if case.failure.check == "updates":
        optimizer = model.optimizer
        for name in ("learning_rate", *optimizer.own_settings, "l2", "weight_decay", "max_norm"):
            if isinstance(value := getattr(optimizer, name), float):

                def edit(model: Model, to: float, name: str = name) -> Model:
                    return model.replace(optimizer=model.optimizer.replace(**{name: to}))

                yield optimizer.kind, name, value, edit
    elif index is not None:
        layer = model.layers[index]
        for name, scope in product(LAYER_SETTINGS.get(layer.kind, ()), _scopes(model, index)):

            def edit_layers(model: Model, to: float, name: str = name, scope: list[int] = scope) -> Model:
                return _with_layers(model, scope, **{name: to})

            yield layer.kind, name, getattr(layer, name), edit_layers


def _wrong_settings(case: Case) -> Iterator[Convention]:
    """For each setting, the shortest number that explains the failure, if one does."""
    for owner, name, value, edit in _settings(case):
        fitted = _fit(case, edit, value, upper=0.99999 if name in BELOW_ONE else 1e6)
        for candidate in dict.fromkeys([0.0, *(float(f"{fitted:.{digits}g}") for digits in range(1, 7))]):
            suspect = Convention(
                f"uses a {owner} {name.replace('_', ' ')} of {candidate:g} where the spec has {value:g}",
                f"set it to {value:g}",
                bool,
                edit=lambda model, edit=edit, candidate=candidate: edit(model, candidate),  # type: ignore[misc]
            )
            if candidate != value and case.explained_by(suspect):
                yield suspect
                break


def _fit(case: Case, edit: Edit, start: float, upper: float) -> float:
    from scipy.optimize import least_squares

    def residuals(logarithm: np.ndarray) -> np.ndarray:
        changed = replace(case.reference, model=edit(case.reference.model, float(np.exp(logarithm[0]))))
        return case.residuals(changed) / case.failure.ratio

    first = np.log(min(start or 0.01, upper * 0.9999))
    fit = least_squares(residuals, [first], bounds=(-40, np.log(upper)), max_nfev=25, gtol=None)
    return float(np.exp(fit.x[0]))
