"""How two recipes differ in the optimizer and the schedules of any weight."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dropbench.network.optimizers import Rule
from dropbench.scripts import swaps, wording
from dropbench.scripts.differences import Difference, close, paired_weights, weights_differ
from dropbench.scripts.recipe import Handover, Recipe, Schedule, WeightUse

NEGLIGIBLE_EPSILON = 1e-6  # up to this, its side of Adam's bias correction, which no script can choose, is all one
TOLD_APART = {"kind", "epsilon", "epsilon_outside", "rate_outside"}  # a rule's fields that have their own wording


def _trained_pairs(a: Recipe, b: Recipe) -> list[tuple[WeightUse, WeightUse]]:
    """If no weight is trained in both, their optimizers are still compared."""
    pairs = paired_weights(a, b)
    return [(own, other) for own, other in pairs if own.trained and other.trained] or pairs


def in_optimizer(a: Recipe, b: Recipe) -> Iterator[Difference]:
    pairs = _trained_pairs(a, b)
    is_same_kind = all(own.rule.kind == other.rule.kind for own, other in pairs)
    if is_same_kind:
        yield from _in_settings(a, b)
    else:  # a rate means nothing apart from its optimizer
        yield Difference("optimizer", wording.optimizers_and_rates_text, "use {}", swaps.of_optimizer)
    if any(own.clip != other.clip for own, other in pairs):
        edit = "clip {}, after the backward pass and before the update"
        edit = edit if any(weight.clip for weight in a.weights) else "do not clip"
        yield Difference(
            "clipping", partial(wording.of_trained, text=wording.clip_text), edit, swaps.of_weights("clip")
        )
    if a.gradients_changed != b.gradients_changed:
        setting, edit = "change to the gradients by hand", "make the same changes to the gradients before each update"
        yield Difference(setting, lambda each: "some" if each.gradients_changed else "none", edit, None)
    if a.gradients != b.gradients:
        edit = "clear the gradients once in each step, before the backward pass"
        yield Difference("gradients", lambda each: each.gradients.replace("_", " "), edit, swaps.of_recipe("gradients"))
    if weights_differ(a, b, groups := ("trained", "rate_share") if is_same_kind else ("trained",), 0.002):
        text = partial(wording.by_role, text=wording.group_text, nothing="all at the full rate")
        yield Difference("trained weights", text, "train {}", swaps.of_weights(*groups))
    if not all(close(own.steps, other.steps, 0.02) for own, other in pairs):
        text = partial(wording.of_trained, text=lambda weight: f"{weight.steps:g} in each update")
        yield Difference("steps of a weight", text, "have the optimizers make these steps: {}", None)
    if not all(_is_handed_over_alike(own.handovers, other.handovers) for own, other in pairs):
        has_some = any(weight.handovers for weight in a.weights)
        edit = "make a new optimizer: {}" if has_some else "keep one optimizer, as a new one forgets its state"
        text = partial(wording.of_trained, text=wording.handovers_text)
        yield Difference("change of optimizer", text, edit, swaps.of_weights("handovers"))


def _in_settings(a: Recipe, b: Recipe) -> Iterator[Difference]:
    def of_rules(text: Callable[[Rule], str]) -> Callable[[Recipe], str]:
        return partial(wording.of_trained, text=lambda weight: text(weight.rule))

    if not close(a.peak_rate, b.peak_rate, 1e-4):
        yield Difference("learning rate", wording.rate_text, "set the learning rate to {}", swaps.of_setup("rate"))
    pairs = _trained_pairs(a, b)
    unlike = {name: (own.rule, other.rule) for own, other in pairs for name in _unlike(own.rule, other.rule)}
    for name, (one, other) in unlike.items():
        optimizer = wording.optimizer_name(one)
        if name == "epsilon":
            edit = _epsilon_edit(one, other) if len({own.rule.epsilon for own, _ in pairs}) == 1 else "set ε to {}"
            swap = swaps.of_rules("epsilon", "epsilon_outside")
            yield Difference(f"{optimizer}'s ε", of_rules(wording.epsilon_text), edit, swap)
        else:
            setting, text = f"{optimizer}'s {name.replace('_', ' ')}", partial(wording.rule_setting_text, name=name)
            yield Difference(setting, of_rules(text), f"set {setting} to {{}}", swaps.of_rules(name))
    with_momentum = [(own, other) for own, other in pairs if own.rule.momentum and other.rule.momentum]
    other_form = [own for own, other in with_momentum if own.rule.rate_outside != other.rule.rate_outside]
    if any(_changes_while_training(a.schedule("rate", own)) for own in other_form):
        edit = "the two forms agree only at a constant rate; rescale the velocity whenever the rate changes"
        yield Difference("momentum's form", of_rules(wording.momentum_form_text), edit, swaps.of_rules("rate_outside"))


def _changes_while_training(rates: Schedule) -> bool:
    return len({rate for _, rate in rates.curve if rate}) > 1


def _unlike(one: Rule, other: Rule) -> Iterator[str]:
    """The settings in which two rules of one kind differ."""
    for name in Rule.model_fields:
        if name not in TOLD_APART and not close(getattr(one, name), getattr(other, name), 1e-6):
            yield name
    side_matters = one.epsilon > (NEGLIGIBLE_EPSILON if one.kind in ("adam", "adamax") else 0)
    if not close(one.epsilon, other.epsilon) or (side_matters and one.epsilon_outside != other.epsilon_outside):
        yield "epsilon"


def _epsilon_edit(one: Rule, other: Rule) -> str:
    if one.epsilon_outside == other.epsilon_outside or one.kind not in ("rmsprop", "adagrad"):
        return f"set ε to {one.epsilon:g}"
    return f"set ε to {one.epsilon**2 if one.epsilon_outside else one.epsilon**0.5:.2g}, which comes closest"


def _is_handed_over_alike(ours: tuple[Handover, ...], theirs: tuple[Handover, ...]) -> bool:
    return len(ours) == len(theirs) and all(
        close(own.after, other.after) and own.rule.kind == other.rule.kind and not any(_unlike(own.rule, other.rule))
        for own, other in zip(ours, theirs, strict=True)
    )


def in_schedule(a: Recipe, b: Recipe) -> Iterator[Difference]:
    pairs = _trained_pairs(a, b)
    moving = {name for pair in pairs for weight in pair for name in weight.schedules}
    for name in ["rate", *sorted(moving - {"rate"})]:
        relevant = [pair for pair in pairs if name == "rate" or any(name in each.schedules for each in pair)]
        schedules = {(a.schedule(name, own), b.schedule(name, other)) for own, other in relevant}
        if all(_agree(one, other, a, b) for one, other in schedules):
            continue
        what = "the learning rate" if name == "rate" else name
        edit = f"have {what} follow {{}}" if any(one.curve[1:] for one, _ in schedules) else f"keep {what} constant"
        setting = "schedule" if name == "rate" else f"{name}'s schedule"
        yield Difference(setting, partial(wording.schedule_text, name=name), edit, swaps.of_schedule(name))


def _agree(one: Schedule, other: Schedule, a: Recipe, b: Recipe) -> bool:
    """Two schedules are the same if they agree epoch by epoch, or over the whole of each training."""

    def agree(stretch: float) -> bool:
        at = np.unique(np.linspace(0, min(one.updates, other.updates / stretch) - 1, 500).astype(int))
        slack = np.where(at > 250, at // 100 + 64, 0 if stretch == 1 else 1)  # later values are noted less often
        own, near = one.at(at), [other.at((at + shift * slack) * stretch) for shift in (-1, 0, 1)]
        least = 1e-6 * own.max()
        return bool(np.all((own >= np.min(near, 0) * 0.999 - least) & (own <= np.max(near, 0) * 1.001 + least)))

    by_epoch = b.batches.per_epoch / a.batches.per_epoch if a.batches.per_epoch and b.batches.per_epoch else 1
    return agree(by_epoch) or agree(other.updates / one.updates)
