"""How two recipes differ, each difference with the edit that removes it and the swap that measures it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dropbench.network import Array
from dropbench.network.optimizers import Rule
from dropbench.scripts import networks, wording
from dropbench.scripts.epochs import rate_curve
from dropbench.scripts.recipe import Recipe, WeightUse
from dropbench.scripts.retraining import Setup
from dropbench.scripts.swaps import (
    Difference,
    Swap,
    close,
    counterparts,
    in_their_order,
    of_layers,
    of_part,
    of_recipe,
    of_setup,
    of_weights,
    whole_network,
)

NEGLIGIBLE_EPSILON = (
    1e-6  # up to this, its side of Adam's bias correction, which no script can choose, is no difference
)
FORMS = {"epsilon", "epsilon_outside", "rate_outside"}
SHUFFLE = {"torch": "the DataLoader", "keras": "fit", "mxnet": "the DataLoader or NDArrayIter"}
LAST_BATCH = {
    "kept": "keep the short last batch, and divide by its own size",
    "dropped": "drop the short last batch",
    "padded": "fill the short last batch up with the first rows",
    "weighted_as_full": "divide the short last batch's loss by the full batch size",
}


def normalized(recipe: Recipe, other: Recipe) -> Recipe:
    """The same training in the other's terms, where plain SGD allows two ways to say it."""
    if recipe.rule.kind != "sgd" or other.rule.kind != "sgd":
        return recipe
    if not recipe.rule.momentum:
        weights = (each.replace(l2=each.l2 + each.weight_decay, weight_decay=0.0) for each in recipe.weights)
        recipe = recipe.replace(weights=tuple(weights))
    if not recipe.scale or not other.scale or recipe.clip or close(recipe.scale, other.scale):
        return recipe
    factor = recipe.scale / other.scale
    if not close(wording.peak_rate(recipe) * factor, wording.peak_rate(other)):
        return recipe
    shrunk = (
        each.replace(**{k: getattr(each, k) / factor for k in ("l2", "l1", "weight_decay")}) for each in recipe.weights
    )
    rates = tuple((start, rate * factor) for start, rate in recipe.rates)
    return recipe.replace(scale=other.scale, rates=rates, weights=tuple(shrunk))


def differences(a: Recipe, b: Recipe) -> list[Difference]:
    """But for the data's, which need the rows."""
    finders = (_layers, _dropout, _loss, _optimizer, _schedule, _regularization, _init, _batches)
    found = [each for finder in finders for each in finder(a, b)]
    fallback = {"schedule": "optimizer", "regularization": "optimizer"}
    return [
        each._replace(where=each.where or b.lines.get(each.topic) or b.lines.get(fallback.get(each.topic, ""), ""))
        for each in found
    ]


def _told(
    topic: str, setting: str, text: Callable[[Recipe], str], a: Recipe, b: Recipe, edit: str, swap: Swap | None
) -> Difference:
    return Difference(topic, setting, text(a), text(b), edit.replace("{}", text(a)), swap)


def has_same_weights(a: Recipe, b: Recipe) -> bool:
    return [(w.role, math.prod(w.shape)) for w in a.weights] == [(w.role, math.prod(w.shape)) for w in b.weights]


def _layers(a: Recipe, b: Recipe) -> Iterator[Difference]:
    whole = _told("layers", "layers", wording.layers_text, a, b, "build the layers {}", whole_network)
    if a.norms_in_training != b.norms_in_training or a.norms_at_inference != b.norms_at_inference:
        swap = of_recipe("norms_in_training", "norms_at_inference")
        yield _told("layers", "batch norm's mode", wording.norm_mode_text, a, b, "have batch norm use {}", swap)
    if a.network is None or b.network is None:
        if not has_same_weights(a, b):
            yield whole
        return
    one, other = ([each.layers[place] for place in networks.core(each)] for each in (a.network, b.network))
    if networks.wiring(a.network) != networks.wiring(b.network) or networks.sizes(a.network) != networks.sizes(
        b.network
    ):
        yield whole
        return
    changed: dict[tuple, list[int]] = {}
    for rank, (own, theirs) in enumerate(zip(map(networks.settings, one), map(networks.settings, other), strict=True)):
        for name in ["kind"] if own["kind"] != theirs["kind"] else [name for name in own if own[name] != theirs[name]]:
            changed.setdefault((own["kind"], name, str(own[name]), str(theirs[name])), []).append(rank)
    for (kind, name, own_value, their_value), ranks in changed.items():
        what = "activation" if name == "kind" else f"{kind}'s {name}".replace("_", " ")
        edit = f"set {what} to {own_value}"
        if (kind, name, b.framework) == ("batch_norm", "momentum", "torch"):
            edit = f"pass momentum={1 - float(own_value):.5g} to batch norm, as PyTorch's weighs the new value"
        yield Difference("layers", what, own_value, their_value, edit, of_layers(ranks, name))


def _dropout(a: Recipe, b: Recipe) -> Iterator[Difference]:
    def swap_rates(a: Setup, b: Setup) -> Setup:
        if [networks.settings(a.network.layers[i]) for i in networks.core(a.network)] == [
            networks.settings(b.network.layers[i]) for i in networks.core(b.network)
        ] and networks.input_shape(a.network) == networks.input_shape(b.network):
            network = b.network
        else:
            network = networks.with_dropouts(a.network, a.recipe.dropouts, b.recipe.dropouts)
        modes = a.recipe.dropouts[0].model_dump(include={"in_training", "at_inference"}) if a.recipe.dropouts else {}
        return replace(
            a,
            network=network,
            recipe=a.recipe.replace(dropouts=tuple(each.replace(**modes) for each in b.recipe.dropouts)),
        )

    def swap_mode(name: str) -> Swap:
        def swap(a: Setup, b: Setup) -> Setup:
            theirs = [getattr(each, name) for each in b.recipe.dropouts]
            uses = (
                each.replace(**{name: theirs[min(index, len(theirs) - 1)]})
                for index, each in enumerate(a.recipe.dropouts)
            )
            return replace(a, recipe=a.recipe.replace(dropouts=tuple(uses)))

        return swap

    layouts = [[(each.kind, each.depth, each.shared) for each in recipe.dropouts] for recipe in (a, b)]
    rates = [[each.rate for each in recipe.dropouts] for recipe in (a, b)]
    texts = [wording.dropout_text(recipe.dropouts, with_modes=False) for recipe in (a, b)]
    where = next((y.where for x, y in zip(a.dropouts, b.dropouts, strict=False) if x.rate != y.rate), "")
    where = where or next((each.where for each in b.dropouts), b.lines["layers"])
    if layouts[0] == layouts[1] and rates[0] != rates[1]:
        texts = [", ".join(f"{rate:g}" for rate in (own if len(set(own)) > 1 else own[:1])) for own in rates]
        edit = f"set the dropout rate to {texts[0]}"
        if all(close(one, 1 - other) or one == other for one, other in zip(*rates, strict=True)):
            edit += ": the rate is the share to drop, not the keep probability"
        yield Difference("dropout", "dropout rate", texts[0], texts[1], edit, swap_rates, where)
    elif layouts[0] != layouts[1]:
        yield Difference(
            "dropout",
            "dropout",
            texts[0],
            texts[1],
            f"use dropout of {texts[0]}" if a.dropouts else "remove the dropout",
            swap_rates,
            where,
        )
    elif a.network and b.network and networks.kinds(a.network) == networks.kinds(b.network):
        positions = [networks.dropout_positions(network) for network in (a.network, b.network)]
        if positions[0] != positions[1]:
            texts = [wording.layers_text(recipe, with_dropout=True) for recipe in (a, b)]
            yield Difference(
                "dropout", "dropout's place", texts[0], texts[1], f"order the layers {texts[0]}", swap_rates, where
            )
    for name, setting in (("in_training", "dropout in training"), ("at_inference", "dropout at inference")):
        modes = [
            " and ".join(sorted({wording.MODES[getattr(each, name)] for each in recipe.dropouts})) for recipe in (a, b)
        ]
        if all(modes) and modes[0] != modes[1]:
            yield Difference(
                "dropout", setting, modes[0], modes[1], f"have {setting} {modes[0]}", swap_mode(name), where
            )


def _loss(a: Recipe, b: Recipe) -> Iterator[Difference]:
    def swap(a: Setup, b: Setup) -> Setup:
        return replace(a, loss=b.loss) if a.network.widths[-1] == b.network.widths[-1] else a

    if a.loss and b.loss and wording.loss_text(a) != wording.loss_text(b):
        is_measurable = a.loss.row_weights == b.loss.row_weights
        yield _told("loss", "loss", wording.loss_text, a, b, "train on {}", swap if is_measurable else None)
    is_weighted = any(recipe.loss and (recipe.loss.class_weights or recipe.loss.row_weights) for recipe in (a, b))
    both_sum = all(close(recipe.scale, recipe.batches.size) for recipe in (a, b))
    if a.scale and b.scale and not both_sum and not close(a.scale, b.scale, 0.2 if is_weighted else 0.01):
        yield _told("loss", "reduction", wording.scale_text, a, b, "make the loss {}", of_recipe("scale"))


def _optimizer(a: Recipe, b: Recipe) -> Iterator[Difference]:
    one, other = a.rule, b.rule
    same_rate = close(wording.peak_rate(a), wording.peak_rate(b), 1e-4)
    if one.kind != other.kind:  # a rate means nothing apart from its optimizer

        def text(recipe: Recipe) -> str:
            return f"{wording.optimizer_text(recipe)}, at a rate of {wording.peak_rate(recipe):.4g}"

        yield _told(
            "optimizer", "optimizer", text, a, b, "use {}", lambda a, b: replace(of_recipe("rule")(a, b), rate=b.rate)
        )
    else:
        if not same_rate:
            yield _told(
                "optimizer",
                "learning rate",
                lambda each: f"{wording.peak_rate(each):.4g}",
                a,
                b,
                "set the learning rate to {}",
                of_setup("rate"),
            )
        for name in (name for name in Rule.model_fields if name not in {"kind", *FORMS}):
            if not close(getattr(one, name), getattr(other, name), 1e-6):
                texts = [
                    f"{getattr(rule, name):g}"
                    if type(getattr(rule, name)) is float
                    else wording.MODES[getattr(rule, name)]
                    for rule in (one, other)
                ]
                setting = f"{wording.optimizer_name(a)}'s {name.replace('_', ' ')}"
                yield Difference(
                    "optimizer", setting, texts[0], texts[1], f"set {setting} to {texts[0]}", of_part("rule", name)
                )
        is_alike = one.epsilon_outside == other.epsilon_outside or (
            one.kind.endswith(("adam", "adamax")) and one.epsilon <= NEGLIGIBLE_EPSILON
        )
        if one.epsilon and not (close(one.epsilon, other.epsilon) and is_alike):
            swap = of_part("rule", "epsilon", "epsilon_outside")
            yield _told(
                "optimizer",
                f"{wording.optimizer_name(a)}'s ε",
                wording.epsilon_text,
                a,
                b,
                _epsilon_edit(one, other),
                swap,
            )
        if one.momentum and other.momentum and one.rate_outside != other.rate_outside and len(a.rates) > 1:
            edit = "the two forms agree only at a constant rate; rescale the velocity whenever the rate changes"
            yield _told(
                "optimizer", "momentum's form", wording.momentum_form_text, a, b, edit, of_part("rule", "rate_outside")
            )
    if a.clip != b.clip:
        yield _told(
            "optimizer", "clipping", wording.clip_text, a, b, "clip {}" if a.clip else "do not clip", of_recipe("clip")
        )
    if a.gradients != b.gradients:
        edit = "clear the gradients once in each step, before the backward pass"
        yield _told(
            "optimizer", "gradients", lambda each: each.gradients.replace("_", " "), a, b, edit, of_recipe("gradients")
        )
    yield from _by_weight(
        "optimizer",
        "trained weights",
        ("trained", "rate_share"),
        wording.group_text,
        "all at the full rate",
        a,
        b,
        "train {}",
    )


def _epsilon_edit(one: Rule, other: Rule) -> str:
    if one.epsilon_outside == other.epsilon_outside or one.kind not in ("rmsprop", "adagrad"):
        return f"set ε to {one.epsilon:g}"
    return f"set ε to {one.epsilon**2 if one.epsilon_outside else one.epsilon**0.5:.2g}, which comes closest"


def _by_weight(
    topic: str,
    setting: str,
    fields: tuple[str, ...],
    text: Callable[[WeightUse], str],
    nothing: str,
    a: Recipe,
    b: Recipe,
    edit: str,
) -> Iterator[Difference]:
    def differs(own: Any, other: Any) -> bool:
        return not close(own, other, 0.02) if isinstance(own, float) else own != other

    pairs = [*zip(a.weights, counterparts(a, b), strict=True), *zip(b.weights, counterparts(b, a), strict=True)]
    if any(differs(getattr(own, name), getattr(other, name)) for own, other in pairs for name in fields):
        yield _told(
            topic, setting, lambda recipe: wording.by_role(recipe, text, nothing), a, b, edit, of_weights(*fields)
        )


def _schedule(a: Recipe, b: Recipe) -> Iterator[Difference]:
    """Two schedules are the same if they agree epoch by epoch, or over the whole of each training."""

    def agree(stretch: float) -> bool:
        at = np.unique(np.linspace(0, min(a.batches.updates, b.batches.updates / stretch) - 1, 500).astype(int))
        slack = np.where(at > 250, at // 100 + 64, 0 if stretch == 1 else 1)  # later rates are noted less often
        own = rate_curve(list(a.rates), at) / (wording.peak_rate(a) or 1)
        near = [
            rate_curve(list(b.rates), (at + shift * slack) * stretch) / (wording.peak_rate(b) or 1)
            for shift in (-1, 0, 1)
        ]
        return bool(np.all((own >= np.min(near, 0) * 0.999 - 1e-6) & (own <= np.max(near, 0) * 1.001 + 1e-6)))

    by_epoch = b.batches.per_epoch / a.batches.per_epoch if a.batches.per_epoch and b.batches.per_epoch else 1
    if not agree(by_epoch) and not agree(b.batches.updates / a.batches.updates):
        edit = "follow the rates {}" if len(a.rates) > 1 else "keep the learning rate constant"
        yield _told("schedule", "schedule", wording.schedule_text, a, b, edit, of_setup("schedule"))


def _regularization(a: Recipe, b: Recipe) -> Iterator[Difference]:
    l2 = max(weight.l2 for weight in a.weights)
    how = {"torch": f"weight_decay={l2:g} in Adam or SGD", "keras": f"L2({l2 / 2:g})", "mxnet": f"wd={l2:g}"}[
        b.framework
    ]
    edit = (
        "use {}" + (f", which is {how}" if l2 else "")
        if any(map(wording.decay_text, a.weights))
        else "remove the decay"
    )
    yield from _by_weight(
        "regularization", "weight decay", ("l2", "l1", "weight_decay"), wording.decay_text, "none", a, b, edit
    )
    limits = ("max_norm", "max_norm_reversed", "constraint")
    for found in _by_weight(
        "regularization", "limit on the weights", limits, wording.limit_text, "none", a, b, "set the limits to {}"
    ):
        yield found._replace(swap=None) if any(weight.constraint for weight in (*a.weights, *b.weights)) else found
    if a.changed_elsewhere != b.changed_elsewhere:
        edit = "make the same changes to the weights between updates"
        yield _told(
            "regularization",
            "change to the weights outside the optimizer",
            lambda each: "some" if each.changed_elsewhere else "none",
            a,
            b,
            edit,
            None,
        )


def is_same_distribution(one: Array, other: Array) -> bool:
    from scipy.stats import ks_2samp

    one, other = one.astype(float), other.astype(float)
    is_constant = [not np.ptp(each) and (each.size > 1 or each[0] in (0, 1)) for each in (one, other)]
    if any(is_constant):
        return all(is_constant) and close(one[0], other[0])
    if one.size < 8:
        return True  # too few to tell, and the layer's matrix will
    spread = abs(np.log(np.mean(one**2) / np.mean(other**2))) * np.sqrt(one.size / 4)
    return spread < 4.5 + 20 / one.size and ks_2samp(one, other, method="asymp").pvalue > 1e-5


def _init(a: Recipe, b: Recipe) -> Iterator[Difference]:
    def swap(a: Setup, b: Setup) -> Setup:
        first = [theirs.reshape(own.shape) for own, theirs in zip(a.first, b.first, strict=True)]
        return replace(of_weights("loaded")(a, b), first=first)

    if has_same_weights(a, b) and not all(
        is_same_distribution(x.first, y.first) for x, y in zip(a.weights, b.weights, strict=True)
    ):
        yield _told(
            "init", "first weights", lambda each: wording.by_role(each, wording.first_text), a, b, "start from {}", swap
        )


def _batches(a: Recipe, b: Recipe) -> Iterator[Difference]:
    one, other = a.batches, b.batches
    if one.size != other.size and not one.per_epoch == other.per_epoch == 1:
        yield _told(
            "batches",
            "batch size",
            lambda each: f"{each.batches.size:,}",
            a,
            b,
            "use batches of {} rows",
            of_part("batches", "size", "per_epoch"),
        )
    if None not in (one.shuffled, other.shuffled) and one.shuffled != other.shuffled:
        edit = f"pass shuffle={one.shuffled} to {SHUFFLE[b.framework]}"
        yield _told("batches", "order of the rows", wording.order_text, a, b, edit, in_their_order)
    if one.last and other.last and one.last != other.last:
        yield _told(
            "batches",
            "short last batch",
            lambda each: wording.LAST_BATCH[each.batches.last or ""],
            a,
            b,
            LAST_BATCH[one.last],
            of_part("batches", "last"),
        )
    by_epochs = one.epochs and other.epochs
    if one.updates != other.updates and not (by_epochs and close(one.epochs, other.epochs)):
        yield _told("batches", "length of training", wording.length_text, a, b, "train for {}", of_setup("epochs"))
