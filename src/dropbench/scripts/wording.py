"""A recipe in words, setting by setting. Two recipes are put in the same words, whatever their frameworks."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dropbench.network import Array, Operation
from dropbench.network.optimizers import Rule
from dropbench.scripts.epochs import rate_curve
from dropbench.scripts.recipe import DropoutUse, Recipe, Spread, WeightUse
from dropbench.scripts.stints import Curve

MOST_LAYERS, MOST_MODELS = 24, 4  # that are spelled out
LOSSES = {
    "cross_entropy": "softmax cross-entropy",
    "binary": "binary cross-entropy",
    "squared": "squared error",
    "absolute": "absolute error",
    "huber": "Huber's loss",
    "negative_score": "minus the true class's output",
    "cross_entropy_of_probabilities": "cross-entropy of outputs that are taken for probabilities",
    "cross_entropy_of_clipped": "cross-entropy of outputs that are taken for probabilities",
    "binary_of_probabilities": "binary cross-entropy of outputs that are taken for probabilities",
}
OPTIMIZERS = {"sgd": "SGD", "rmsprop": "RMSprop"}
ROLES = {
    "weight": "matrices",
    "bias": "biases",
    "scale": "norm scales",
    "shift": "norm shifts",
    "other": "other weights",
}
MODES = {True: "on", False: "off", "on": "on", "off": "off", "first": "off after the first evaluation"}
WHEN = {"on": "", "off": ", off in training", "first": ", off after the first evaluation"}


class Line(NamedTuple):
    topic: str
    setting: str
    value: str


def _layer_text(layer: Operation) -> str:
    size = getattr(layer, "units", None) or getattr(layer, "filters", None)
    return layer.kind.replace("_", " ") + (f" {size}" if size else "")


def layers_text(recipe: Recipe, with_dropout: bool = False) -> str:
    if recipe.network is None:
        words = ["×".join(map(str, weight.shape)) for weight in recipe.weights if weight.role == "weight"]
        return "not read; matrices of " + _shortened(words, ", ")
    network = recipe.network
    words = [_layer_text(layer) for i, layer in enumerate(network.layers) if with_dropout or i not in network.noise]
    inputs = " and ".join("×".join(map(str, each.shape)) for each in network.named_inputs.values())
    return _shortened([inputs, *words], " → ")


def _shortened(words: list[str], between: str) -> str:
    if len(words) > MOST_LAYERS:
        words = [*words[: MOST_LAYERS - 4], f"({len(words) - MOST_LAYERS + 1} more)", *words[-3:]]
    return between.join(words)


def dropout_text(recipe: Recipe, with_modes: bool = True) -> str:
    def kind_and_rate(each: DropoutUse) -> tuple[str, str]:
        kind = "" if each.kind == "dropout" else each.kind.replace("_", " ") + " "
        modes = WHEN[each.in_training] + (", on at inference" if each.at_inference else "") if with_modes else ""
        return f"{kind}{each.rate:g}" + (" with a shared mask" if each.shared else ""), modes

    parts = []
    for (what, modes), group in groupby(recipe.dropouts, kind_and_rate):
        depths = [each.depth for each in group]
        places = ["on the input"] if 0 in depths else []
        if later := [str(depth) for depth in depths if depth]:
            places.append(f"after layer{'s' if len(later) > 1 else ''} {_shortened(later, ', ')}")
        parts.append(f"{what} {' and '.join(places)}{modes}")
    return _shortened(parts, "; ") or "none"


def _one_or_each(texts: list[str], between: str) -> str:
    return texts[0] if len(set(texts)) == 1 else between.join(texts)


def dropout_rate_text(recipe: Recipe) -> str:
    return _one_or_each([f"{each.rate:g}" for each in recipe.dropouts], ", ")


def dropout_mode_text(recipe: Recipe, name: str) -> str:
    return _one_or_each([MODES[getattr(each, name)] for each in recipe.dropouts], ", ")


def loss_text(recipe: Recipe) -> str:
    if (loss := recipe.loss) is None:
        return "not known"
    words = [LOSSES[loss.kind] + (f" with δ {loss.knee:g}" if loss.kind == "huber" else "")]
    if loss.squash:
        words[0] += f" after a {loss.squash}"
    if loss.broadcast:
        words.append("every output against every target")
    if loss.smoothing:
        words.append(f"label smoothing {loss.smoothing:g}")
    if loss.class_weights:
        words.append("class weights " + _shortened([f"{weight:g}" for weight in loss.class_weights.values()], " : "))
    return ", ".join([*words, "row weights"] if loss.row_weights else words)


def scale_text(recipe: Recipe) -> str:
    scale, size = recipe.scale, recipe.batches.size
    if scale is None:
        return "not known"
    named = {1: "the mean over the batch", 0.5: "half the mean", size: "the sum over the batch"}
    fitting = (text for factor, text in named.items() if abs(scale / (factor or 1) - 1) < 0.01)
    return next(fitting, f"{scale:g} × the mean")


def optimizer_name(rule: Rule) -> str:
    kind = rule.kind
    return OPTIMIZERS.get(kind, kind.capitalize() if kind.islower() else kind.removeprefix("the optimizer "))


def optimizer_text(rule: Rule) -> str:
    words = [optimizer_name(rule)]
    if rule.momentum:
        words.append(f"{'Nesterov ' if rule.nesterov else ''}momentum {rule.momentum:g}")
    if rule.beta2:
        words.append(f"β {rule.beta1:g} and {rule.beta2:g}")
    others = {"ρ": rule.rho, "dampening": rule.dampening, "momentum decay": rule.momentum_decay}
    words += [f"{name} {value:g}" for name, value in (others | {"sums from": rule.first_sum}).items() if value]
    return ", ".join(words + [name for name, on in (("AMSGrad", rule.amsgrad), ("centered", rule.centered)) if on])


def rate_text(recipe: Recipe) -> str:
    return f"{recipe.peak_rate:.4g}"


def optimizers_and_rates_text(recipe: Recipe) -> str:
    def text(weight: WeightUse) -> str:
        return f"{optimizer_text(weight.rule)}, at a rate of {recipe.peak_rate * weight.rate_share:.4g}"

    return of_trained(recipe, text)


def handovers_text(weight: WeightUse) -> str:
    def text(rule: Rule) -> str:
        decay = rule.l2 or rule.weight_decay
        more = [f"ε {epsilon_text(rule)}"] * bool(rule.epsilon) + [f"decay {decay:.3g}"] * bool(decay)
        return ", ".join([optimizer_text(rule), *more])

    parts = []
    for rule, group in groupby(weight.handovers, lambda each: each.rule):
        times = _shortened([f"{each.after:.0%}" for each in group], ", ")
        parts.append(f"{text(rule)}, new after {times} of the updates")
    return _shortened(parts, "; ") or "none"


def rule_setting_text(rule: Rule, name: str) -> str:
    value = getattr(rule, name)
    return MODES[value] if isinstance(value, bool) else f"{value:g}"


def epsilon_text(rule: Rule) -> str:
    sides = {"adam": ("before the bias correction", "after the bias correction")}
    sides |= dict.fromkeys(("rmsprop", "adagrad"), ("inside the root", "outside the root"))
    return f"{rule.epsilon:g} {sides.get(rule.kind, ('', ''))[rule.epsilon_outside]}".strip()


def momentum_form_text(rule: Rule) -> str:
    return f"the rate {'outside' if rule.rate_outside else 'inside'} the velocity"


def norm_mode_text(recipe: Recipe) -> str:
    used = {True: "the batch's statistics", False: "the running statistics"}
    return f"{used[recipe.norms_in_training]} in training and {used[recipe.norms_at_inference]} at inference"


def schedule_text(recipe: Recipe, name: str = "rate") -> str:
    def text(weight: WeightUse) -> str:
        factor = recipe.peak_rate * weight.rate_share if name == "rate" else 1
        curve = tuple((start, factor * value) for start, value in recipe.schedule(name, weight).curve)
        return _curve_text(curve, recipe.batches.updates)

    return of_trained(recipe, text)


def _curve_text(rates: Curve, updates: int) -> str:
    if len(rates) < 2:
        return "constant"
    if len(rates) <= 4:
        return ", ".join([f"{rates[0][1]:.3g}", *(f"{rate:.3g} after {start:,} updates" for start, rate in rates[1:])])
    curve = rate_curve(rates, np.linspace(0, updates - 1, 5))
    return " → ".join(f"{rate:.3g}" for rate in curve) + " at each quarter"


def by_role(recipe: Recipe, text: Callable[[WeightUse], str], nothing: str = "none") -> str:
    """What holds for each kind of weight, with equal ones put together."""
    roles: dict[str, list[str]] = {}
    for role, name in ROLES.items():
        texts = [text(weight) for weight in recipe.weights if weight.role == role]
        if any(texts):
            whole = texts[0] if len(set(texts)) == 1 else _shortened([each or "none" for each in texts], " / ")
            roles.setdefault(whole, []).append(name)
    return "; ".join(f"{' and '.join(names)}: {whole}" for whole, names in roles.items()) or nothing


def of_trained(recipe: Recipe, text: Callable[[WeightUse], str]) -> str:
    """Said once if it holds for all weights that are trained."""
    texts = {text(weight) for weight in recipe.weights if weight.trained} or {text(recipe.weights[0])}
    return texts.pop() if len(texts) == 1 else by_role(recipe, lambda weight: text(weight) if weight.trained else "")


def decay_text(weight: WeightUse) -> str:
    factors = ("L2", weight.l2), ("L1", weight.l1), ("decoupled decay", weight.weight_decay)
    return " and ".join(f"{name} {factor:.3g}" for name, factor in factors if factor)


def limit_text(weight: WeightUse) -> str:
    if weight.max_norm:
        return f"max-norm {weight.max_norm:.3g}" + (" on outgoing weights" if weight.max_norm_reversed else "")
    return weight.constraint


def group_text(weight: WeightUse) -> str:
    if not weight.trained:
        return "not trained"
    return "" if weight.rate_share == 1 else f"{weight.rate_share:g} × the rate"


def is_constant(first: Array) -> bool:
    """A single value may have been drawn at random, unless it is 0 or 1."""
    return not np.ptp(first) and (first.size > 1 or first[0] in (0, 1))


def first_text(weight: WeightUse) -> str:
    first = weight.first.astype(float)
    if weight.loaded:
        return "loaded"
    if is_constant(first):
        return f"{first[0]:.2g}"
    return f"±{np.sqrt(np.mean(first**2)):.2g}"


def clip_text(weight: WeightUse) -> str:
    if (clip := weight.clip) is None:
        return "none"
    together = "all gradients" if clip.group is None else f"the gradients of a group from weight {clip.group + 1} on"
    kinds = {
        "norm": f"{together} to a length of",
        "each_norm": "each gradient to a length of",
        "value": "each value to",
    }
    return f"{kinds[clip.kind]} {clip.limit:g}" + ("" if clip.order == "2" else f" in the {clip.order}-norm")


def length_text(recipe: Recipe) -> str:
    epochs, updates = recipe.batches.epochs, f"{recipe.batches.updates:,} updates"
    return updates if epochs is None else f"{round(epochs, 1):g} epoch{'' if epochs == 1 else 's'}, {updates}"


def order_text(recipe: Recipe) -> str:
    return {True: "shuffled", False: "not shuffled", None: ""}[recipe.batches.shuffled]


def last_batch_text(recipe: Recipe) -> str:
    return (recipe.batches.last or "").replace("weighted_as_full", "weighted as a full one")


def spread_text(spread: Spread) -> str:
    """Of all columns together, so that it tells nothing of any row."""
    mean, deviation = spread.means.mean(), np.sqrt(np.mean(spread.deviations**2))
    return f"mean {mean if abs(mean) > deviation / 20 else 0:.2g}, standard deviation {deviation:.2g}"


def lines(recipe: Recipe) -> list[Line]:
    batches, inputs = recipe.batches, recipe.inputs
    is_handed_over = any(weight.handovers for weight in recipe.weights)
    moving = sorted({name for weight in recipe.weights for name in weight.schedules} - {"rate"})
    found = [
        Line("layers", "layers", layers_text(recipe)),
        Line("dropout", "dropout", dropout_text(recipe)),
        Line("loss", "loss", loss_text(recipe)),
        Line("loss", "reduction", scale_text(recipe)),
        Line("optimizer", "optimizer", of_trained(recipe, lambda weight: optimizer_text(weight.rule))),
        Line("optimizer", "learning rate", rate_text(recipe)),
        Line("optimizer", "ε", of_trained(recipe, lambda each: epsilon_text(each.rule) if each.rule.epsilon else "")),
        Line("optimizer", "groups", by_role(recipe, group_text, "")),
        Line(
            "optimizer", "clipping", of_trained(recipe, clip_text) if any(each.clip for each in recipe.weights) else ""
        ),
        Line("optimizer", "change of optimizer", of_trained(recipe, handovers_text) if is_handed_over else ""),
        Line("schedule", "schedule", schedule_text(recipe)),
        *(Line("schedule", f"{name}'s schedule", schedule_text(recipe, name)) for name in moving),
        Line("regularization", "decay", by_role(recipe, decay_text)),
        Line("regularization", "limits", by_role(recipe, limit_text, "")),
        Line("init", "first weights", by_role(recipe, first_text)),
        Line("batches", "batch size", f"{batches.size:,}"),
        Line("batches", "order", order_text(recipe)),
        Line("batches", "short last batch", last_batch_text(recipe)),
        Line("batches", "length", length_text(recipe)),
        Line("data", "training rows", f"{batches.rows:,}" if batches.rows else ""),
        Line("data", "inputs", spread_text(inputs) if inputs and inputs.rows > 1 else ""),
    ]
    return [line for line in found if line.value]


def recipe_table(script: str, recipes: list[Recipe]) -> dict[str, list]:
    """Models that differ in their first weights and rows alone, as those of several folds do, stand once."""
    distinct: dict[tuple, list[Line]] = {}
    for own in map(lines, recipes):
        distinct.setdefault(tuple(line for line in own if line.topic not in ("init", "data", "batches")), own)
    shown = list(distinct.values())[:MOST_MODELS]
    rows = [[script, number, *line] for number, own in enumerate(shown, 1) for line in own]
    return {"columns": ["script", "model", *Line._fields], "rows": rows}
