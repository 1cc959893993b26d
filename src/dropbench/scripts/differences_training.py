"""How two recipes differ in their loss, optimizer, schedule, regularization and batches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dropbench.network.optimizers import Rule
from dropbench.scripts import swaps, wording
from dropbench.scripts.differences import Difference, close
from dropbench.scripts.recipe import Recipe

NEGLIGIBLE_EPSILON = 1e-6  # up to this, its side of Adam's bias correction, which no script can choose, is all one
TOLD_APART = {"kind", "epsilon", "epsilon_outside", "rate_outside"}  # a rule's fields that have their own wording
SHUFFLE = {"torch": "the DataLoader", "keras": "fit", "mxnet": "the DataLoader or NDArrayIter"}
LAST_BATCH = {
    "kept": "keep the short last batch, and divide by its own size",
    "dropped": "drop the short last batch",
    "padded": "fill the short last batch up with the first rows",
    "weighted_as_full": "divide the short last batch's loss by the full batch size",
}


def in_loss(a: Recipe, b: Recipe) -> Iterator[Difference]:
    if a.loss and b.loss and wording.loss_text(a) != wording.loss_text(b):
        is_measurable = a.loss.row_weights == b.loss.row_weights
        yield Difference("loss", wording.loss_text, "train on {}", swaps.of_loss if is_measurable else None)
    is_weighted = any(recipe.loss and (recipe.loss.class_weights or recipe.loss.row_weights) for recipe in (a, b))
    both_sum = all(close(recipe.scale, recipe.batches.size) for recipe in (a, b))
    if a.scale and b.scale and not both_sum and not close(a.scale, b.scale, 0.2 if is_weighted else 0.01):
        yield Difference("reduction", wording.scale_text, "make the loss {}", swaps.of_recipe("scale"))


def in_optimizer(a: Recipe, b: Recipe) -> Iterator[Difference]:
    def with_rate(recipe: Recipe) -> str:
        return f"{wording.optimizer_text(recipe)}, at a rate of {wording.rate_text(recipe)}"

    if a.rule.kind == b.rule.kind:
        yield from _in_settings(a, b)
    else:  # a rate means nothing apart from its optimizer
        yield Difference("optimizer", with_rate, "use {}", swaps.of_optimizer)
    if a.clip != b.clip:
        yield Difference("clipping", wording.clip_text, "clip {}" if a.clip else "do not clip", swaps.of_recipe("clip"))
    if a.gradients != b.gradients:
        edit = "clear the gradients once in each step, before the backward pass"
        yield Difference("gradients", lambda each: each.gradients.replace("_", " "), edit, swaps.of_recipe("gradients"))
    if _weights_differ(a, b, groups := ("trained", "rate_share")):
        text = partial(wording.by_role, text=wording.group_text, nothing="all at the full rate")
        yield Difference("trained weights", text, "train {}", swaps.of_weights(*groups))


def _in_settings(a: Recipe, b: Recipe) -> Iterator[Difference]:
    one, other, optimizer = a.rule, b.rule, wording.optimizer_name(a)
    if not close(a.peak_rate, b.peak_rate, 1e-4):
        yield Difference("learning rate", wording.rate_text, "set the learning rate to {}", swaps.of_setup("rate"))
    for name in Rule.model_fields:
        if name not in TOLD_APART and not close(getattr(one, name), getattr(other, name), 1e-6):
            setting, text = f"{optimizer}'s {name.replace('_', ' ')}", partial(wording.rule_setting_text, name=name)
            yield Difference(setting, text, f"set {setting} to {{}}", swaps.of_part("rule", name))
    side_matters = one.epsilon > (NEGLIGIBLE_EPSILON if one.kind in ("adam", "adamax") else 0)
    if not close(one.epsilon, other.epsilon) or (side_matters and one.epsilon_outside != other.epsilon_outside):
        swap = swaps.of_part("rule", "epsilon", "epsilon_outside")
        yield Difference(f"{optimizer}'s ε", wording.epsilon_text, _epsilon_edit(one, other), swap)
    if one.momentum and other.momentum and one.rate_outside != other.rate_outside and len(a.rates) > 1:
        edit = "the two forms agree only at a constant rate; rescale the velocity whenever the rate changes"
        yield Difference("momentum's form", wording.momentum_form_text, edit, swaps.of_part("rule", "rate_outside"))


def _epsilon_edit(one: Rule, other: Rule) -> str:
    if one.epsilon_outside == other.epsilon_outside or one.kind not in ("rmsprop", "adagrad"):
        return f"set ε to {one.epsilon:g}"
    return f"set ε to {one.epsilon**2 if one.epsilon_outside else one.epsilon**0.5:.2g}, which comes closest"


def _weights_differ(a: Recipe, b: Recipe, fields: tuple[str, ...]) -> bool:
    def differs(own: Any, other: Any) -> bool:
        return not close(own, other, 0.02) if isinstance(own, float) else own != other

    pairs = zip([*a.weights, *b.weights], [*swaps.counterparts(a, b), *swaps.counterparts(b, a)], strict=True)
    return any(differs(getattr(own, name), getattr(other, name)) for own, other in pairs for name in fields)


def in_schedule(a: Recipe, b: Recipe) -> Iterator[Difference]:
    """Two schedules are the same if they agree epoch by epoch, or over the whole of each training."""

    def agree(stretch: float) -> bool:
        at = np.unique(np.linspace(0, min(a.batches.updates, b.batches.updates / stretch) - 1, 500).astype(int))
        slack = np.where(at > 250, at // 100 + 64, 0 if stretch == 1 else 1)  # later rates are noted less often
        own, near = a.rate_shares(at), [b.rate_shares((at + shift * slack) * stretch) for shift in (-1, 0, 1)]
        return bool(np.all((own >= np.min(near, 0) * 0.999 - 1e-6) & (own <= np.max(near, 0) * 1.001 + 1e-6)))

    by_epoch = b.batches.per_epoch / a.batches.per_epoch if a.batches.per_epoch and b.batches.per_epoch else 1
    if not agree(by_epoch) and not agree(b.batches.updates / a.batches.updates):
        edit = "follow the rates {}" if len(a.rates) > 1 else "keep the learning rate constant"
        yield Difference("schedule", wording.schedule_text, edit, swaps.of_setup("schedule"))


def in_regularization(a: Recipe, b: Recipe) -> Iterator[Difference]:
    if _weights_differ(a, b, decays := ("l2", "l1", "weight_decay")):
        edit = "use {}" if any(map(wording.decay_text, a.weights)) else "remove the decay"
        if l2 := max(weight.l2 for weight in a.weights):
            how = {"torch": f"weight_decay={l2:g} in Adam or SGD", "keras": f"L2({l2 / 2:g})", "mxnet": f"wd={l2:g}"}
            edit += f", which is {how[b.framework]}"
        text = partial(wording.by_role, text=wording.decay_text)
        yield Difference("weight decay", text, edit, swaps.of_weights(*decays))
    if _weights_differ(a, b, limits := ("max_norm", "max_norm_reversed", "constraint")):
        swap = None if any(weight.constraint for weight in (*a.weights, *b.weights)) else swaps.of_weights(*limits)
        text = partial(wording.by_role, text=wording.limit_text)
        yield Difference("limit on the weights", text, "set the limits to {}", swap)
    if a.changed_elsewhere != b.changed_elsewhere:
        setting = "change to the weights outside the optimizer"
        edit = "make the same changes to the weights between updates"
        yield Difference(setting, lambda each: "some" if each.changed_elsewhere else "none", edit, None)


def in_batches(a: Recipe, b: Recipe) -> Iterator[Difference]:
    one, other = a.batches, b.batches
    if one.size != other.size and not one.per_epoch == other.per_epoch == 1:
        swap = swaps.of_part("batches", "size", "per_epoch")
        yield Difference("batch size", lambda each: f"{each.batches.size:,}", "use batches of {} rows", swap)
    if None not in (one.shuffled, other.shuffled) and one.shuffled != other.shuffled:
        edit = f"pass shuffle={one.shuffled} to {SHUFFLE[b.framework]}"
        yield Difference("order of the rows", wording.order_text, edit, swaps.of_order)
    if one.last and other.last and one.last != other.last:
        swap = swaps.of_part("batches", "last")
        yield Difference("short last batch", wording.last_batch_text, LAST_BATCH[one.last], swap)
    if one.updates != other.updates and not (one.epochs and close(one.epochs, other.epochs)):
        yield Difference("length of training", wording.length_text, "train for {}", swaps.of_setup("epochs"))
