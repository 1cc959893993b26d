"""How two recipes differ in their layers, their dropout and their first weights."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import numpy as np

from dropbench.network import Array
from dropbench.network.operations.activations import ActivationKind
from dropbench.scripts import networks, swaps, wording
from dropbench.scripts.differences import Difference, close, either
from dropbench.scripts.forms import Form
from dropbench.scripts.recipe import Recipe


def _has_same_weights(a: Recipe, b: Recipe) -> bool:
    return [(w.role, math.prod(w.shape)) for w in a.weights] == [(w.role, math.prod(w.shape)) for w in b.weights]


def in_layers(a: Recipe, b: Recipe, forms: tuple[Form, Form] | None, columns: Array | None) -> Iterator[Difference]:
    if a.norms_in_training != b.norms_in_training or a.norms_at_inference != b.norms_at_inference:
        swap = swaps.of_recipe("norms_in_training", "norms_at_inference")
        yield Difference("batch norm's mode", wording.norm_mode_text, "have batch norm use {}", swap)
    one, other = a.network, b.network
    whole = Difference("layers", wording.layers_text, "build the layers {}", swaps.of_network)
    if not (one and other and forms):
        if not _has_same_weights(a, b):
            yield whole
        return
    ours, theirs = forms
    if ours.layers != theirs.layers or ours.sizes != theirs.sizes:
        named = []
        if networks.wiring(one) == networks.wiring(other) and networks.sizes(one) == networks.sizes(other):
            named = list(_in_settings(networks.settings(one), networks.settings(other), b.framework))
        yield from named or [whole]
        if not named or ours.sizes != theirs.sizes:
            return
    if ours.taken != theirs.taken:
        yield _in_values_taken(a, ours, theirs, columns)


def _in_values_taken(a: Recipe, ours: Form, theirs: Form, columns: Array | None) -> Difference:
    rank = next(rank for rank, own in enumerate(ours.taken) if own != theirs.taken[rank])
    name = ours.names[rank]
    layer = f"{name} number {ours.names[: rank + 1].count(name)}" if ours.names.count(name) > 1 else f"the {name}"
    text = either(a, f"as given to {layer}", "others, or in another order")
    edit = f"check each slice and axis before {layer}, and move channels by a transpose, not by a reshape"
    return Difference("values that a layer takes", text, edit, swaps.of_values_taken(columns))


def _in_settings(one: list[dict], other: list[dict], framework: str) -> Iterator[Difference]:
    """Layers that differ in the same way make one difference."""
    changed: dict[tuple, list[int]] = {}
    for rank, (own, theirs) in enumerate(zip(one, other, strict=True)):
        for name in ["kind"] if own["kind"] != theirs["kind"] else [name for name in own if own[name] != theirs[name]]:
            changed.setdefault((own["kind"], name, str(own[name]), str(theirs[name])), []).append(rank)
    for (kind, name, own_value, their_value), ranks in changed.items():
        setting = f"{kind}'s {name}".replace("_", " ")
        if name == "kind":
            setting = "kind of layer" if {own_value, their_value}.isdisjoint(get_args(ActivationKind)) else "activation"
        edit = f"set {setting} to {own_value}"
        if (kind, name, framework) == ("batch_norm", "momentum", "torch"):
            edit = f"pass momentum={1 - float(own_value):.5g} to batch norm, as PyTorch's weighs the new value"
        yield Difference(setting, partial(_setting_text, ranks[0], name), edit, swaps.of_layers(ranks, name))


def _setting_text(rank: int, name: str, recipe: Recipe) -> str:
    assert recipe.network
    return str(networks.settings(recipe.network)[rank][name])


def in_dropout(a: Recipe, b: Recipe, forms: tuple[Form, Form] | None) -> Iterator[Difference]:
    unequal = [(own, other) for own, other in zip(a.dropouts, b.dropouts, strict=False) if own.rate != other.rate]
    where = (unequal[0][1].where if unequal else "") or next((each.where for each in b.dropouts), b.lines["layers"])
    order: Callable[[Recipe], str] = partial(wording.layers_text, with_dropout=True)
    if networks.layout(a.dropouts) != networks.layout(b.dropouts):
        edit = "use dropout of {}" if a.dropouts else "remove the dropout"
        yield Difference("dropout", partial(wording.dropout_text, with_modes=False), edit, swaps.of_dropouts, where)
    elif unequal:
        edit = "set the dropout rate to {}"
        if all(close(own.rate, 1 - other.rate) for own, other in unequal):
            edit += ": the rate is the share to drop, not the keep probability"
        yield Difference("dropout rate", wording.dropout_rate_text, edit, swaps.of_dropouts, where)
    elif forms and forms[0].layers == forms[1].layers and forms[0].taken == forms[1].taken:
        if forms[0].draws != forms[1].draws:
            text, edit = order, "order the layers {}"
            if order(a) == order(b):
                text, edit = (
                    either(a, "as given", "on other values"),
                    "drop on the same branches and along the same axes",
                )
            yield Difference("dropout's place", text, edit, swaps.of_dropouts_places, where)
    elif a.network and b.network and networks.moves_dropout(a.network, b.network):
        yield Difference("dropout's place", order, "order the layers {}", swaps.of_dropouts, where)
    for name, setting in (("in_training", "dropout in training"), ("at_inference", "dropout at inference")):
        text = partial(wording.dropout_mode_text, name=name)
        if a.dropouts and b.dropouts and text(a) != text(b):
            yield Difference(setting, text, f"have {setting} {{}}", swaps.of_dropout_mode(name), where)


def in_init(a: Recipe, b: Recipe) -> Iterator[Difference]:
    pairs = zip(a.weights, b.weights, strict=True)
    if _has_same_weights(a, b) and not all(_is_same_distribution(own.first, other.first) for own, other in pairs):
        text = partial(wording.by_role, text=wording.first_text)
        yield Difference("first weights", text, "start from {}", swaps.of_first_weights)


def _is_same_distribution(one: Array, other: Array) -> bool:
    from scipy.stats import ks_2samp

    one, other = one.astype(float), other.astype(float)
    if wording.is_constant(one) or wording.is_constant(other):
        return wording.is_constant(one) and wording.is_constant(other) and close(one[0], other[0])
    if one.size < 8:
        return True  # too few to tell, and the layer's matrix will
    spread = abs(np.log(np.mean(one**2) / np.mean(other**2))) * np.sqrt(one.size / 4)
    return spread < 4.5 + 20 / one.size and ks_2samp(one, other, method="asymp").pvalue > 1e-5
