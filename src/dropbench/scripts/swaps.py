"""The ways to give the first recipe one thing of the second."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, repeat

import numpy as np

from dropbench.network import Array
from dropbench.scripts import networks
from dropbench.scripts.recipe import Recipe, WeightUse
from dropbench.scripts.retraining import Setup

Swap = Callable[[Setup, Setup], Setup]  # the first, with this one thing as the second has it
HOW_IT_TRAINS = (
    "trained",
    "rule",
    "rate_share",
    "schedules",
    "handovers",
    "clip",
    "l2",
    "l1",
    "weight_decay",
    "max_norm",
    "max_norm_reversed",
)


def of_recipe(*fields: str) -> Swap:
    return lambda a, b: replace(a, recipe=a.recipe.replace(**{name: getattr(b.recipe, name) for name in fields}))


def of_setup(*fields: str) -> Swap:
    return lambda a, b: replace(a, **{name: getattr(b, name) for name in fields})


def of_part(part: str, *fields: str) -> Swap:
    def swap(a: Setup, b: Setup) -> Setup:
        changes = {name: getattr(getattr(b.recipe, part), name) for name in fields}
        return replace(a, recipe=a.recipe.replace(**{part: getattr(a.recipe, part).replace(**changes)}))

    return swap


def counterparts(a: Recipe, b: Recipe) -> list[WeightUse]:
    """For each of the first's weights, the second's in the same place, or else one with the same role."""
    found = []
    for weight in a.weights:
        own, others = ([each for each in recipe.weights if each.role == weight.role] for recipe in (a, b))
        rank = next(index for index, each in enumerate(own) if each is weight)
        found.append(others[-1 if rank == len(own) - 1 else min(rank, max(0, len(others) - 2))] if others else weight)
    return found


def with_weights_of(a: Recipe, b: Recipe, *fields: str) -> Recipe:
    pairs = zip(a.weights, counterparts(a, b), strict=True)
    return a.replace(
        weights=tuple(own.replace(**{name: getattr(other, name) for name in fields}) for own, other in pairs)
    )


def of_weights(*fields: str) -> Swap:
    return lambda a, b: replace(a, recipe=with_weights_of(a.recipe, b.recipe, *fields))


def of_network(a: Setup, b: Setup) -> Setup:
    """With the loss too if the outputs differ, and with the second's first weights if the first's do not fit."""
    fits = networks.sizes(a.network) == networks.sizes(b.network)
    shapes = b.network.shapes.values()
    first = [each.reshape(shape) for each, shape in zip(a.first, shapes, strict=True)] if fits else b.first
    weights = with_weights_of(b.recipe, a.recipe, *HOW_IT_TRAINS).weights
    recipe = a.recipe.replace(weights=weights, network=b.recipe.network)
    network = networks.with_dropouts(b.network, b.recipe.dropouts, a.recipe.dropouts)
    rows: dict = {name: networks.in_layout(getattr(a, name), a.network, b.network) for name in ("x", "test_x")}
    if a.network.inputs != b.network.inputs:
        rows = {name: getattr(b, name) for name in ("x", "y", "test_x", "test_y")}
    loss = a.loss if a.network.widths[-1] == b.network.widths[-1] else b.loss
    return replace(a, recipe=recipe, network=network, first=first, loss=loss, **rows)


def of_values_taken(columns: Array | None) -> Swap:
    """`columns` leads from the first's rows to the second's, where they are the same rows."""

    def swap(a: Setup, b: Setup) -> Setup:
        swapped = of_network(a, b)
        return swapped if columns is None else replace(swapped, x=a.x[:, columns], test_x=a.test_x[:, columns])

    return swap


def of_dropouts_places(a: Setup, b: Setup) -> Setup:
    """For two networks that differ in nothing else."""
    return replace(of_network(a, b), network=b.network)


def of_layers(ranks: list[int], name: str) -> Swap:
    def swap(a: Setup, b: Setup) -> Setup:
        others = {}
        for rank in ranks:
            place = networks.core(a.network)[rank]
            own, theirs = a.network.layers[place], b.network.layers[networks.core(b.network)[rank]]
            kept = {
                key: getattr(own, key) for key in networks.BESIDE_THE_POINT & dict(own).keys() & dict(theirs).keys()
            }
            others[place] = theirs.replace(**kept) if name == "kind" else own.replace(**{name: getattr(theirs, name)})
        try:
            return replace(a, network=a.network.swapped(others))
        except ValueError:  # it fits only together with the other changes
            return of_network(a, b)

    return swap


def of_dropouts(a: Setup, b: Setup) -> Setup:
    """Their rates and places. When they are on stays as it is in the first."""
    one, other = a.network, b.network
    is_alike = networks.settings(one) == networks.settings(other) and networks.input_shape(one) == networks.input_shape(
        other
    )
    network = other if is_alike else networks.with_dropouts(one, a.recipe.dropouts, b.recipe.dropouts)
    modes = a.recipe.dropouts[0].model_dump(include={"in_training", "at_inference"}) if a.recipe.dropouts else {}
    dropouts = tuple(each.replace(**modes) for each in b.recipe.dropouts)
    return replace(a, network=network, recipe=a.recipe.replace(dropouts=dropouts))


def of_dropout_mode(name: str) -> Swap:
    def swap(a: Setup, b: Setup) -> Setup:
        theirs = chain(b.recipe.dropouts, repeat(b.recipe.dropouts[-1]))
        uses = (own.replace(**{name: getattr(next(theirs), name)}) for own in a.recipe.dropouts)
        return replace(a, recipe=a.recipe.replace(dropouts=tuple(uses)))

    return swap


def of_loss(a: Setup, b: Setup) -> Setup:
    return replace(a, loss=b.loss) if a.network.widths[-1] == b.network.widths[-1] else a


def of_optimizer(a: Setup, b: Setup) -> Setup:
    return replace(of_weights("rule", "rate_share")(a, b), rate=b.rate)


def _of_each_weight(a: Setup, b: Setup, swap: Callable[[WeightUse, WeightUse], WeightUse]) -> Setup:
    weights = tuple(map(swap, a.recipe.weights, counterparts(a.recipe, b.recipe)))
    return replace(a, recipe=a.recipe.replace(weights=weights))


def of_rules(*fields: str) -> Swap:
    def of_one(own: WeightUse, other: WeightUse) -> WeightUse:
        return own.replace(rule=own.rule.replace(**other.rule.model_dump(include={*fields})))

    return lambda a, b: _of_each_weight(a, b, of_one)


def of_schedule(name: str) -> Swap:
    def swap(a: Setup, b: Setup) -> Setup:
        def of_one(own: WeightUse, other: WeightUse) -> WeightUse:
            return own.replace(schedules=own.schedules | {name: b.recipe.schedule(name, other)})

        return _of_each_weight(a, b, of_one)

    return swap


def of_first_weights(a: Setup, b: Setup) -> Setup:
    first = [theirs.reshape(own.shape) for own, theirs in zip(a.first, b.first, strict=True)]
    return replace(of_weights("loaded")(a, b), first=first)


def of_data(a: Setup, b: Setup) -> Setup:
    if a.network.inputs != b.network.inputs:
        return a  # the layers' swap brings these rows
    x, test_x = (networks.in_layout(each, b.network, a.network) for each in (b.x, b.test_x))
    return replace(of_part("batches", "rows")(a, b), x=x, y=b.y, test_x=test_x, test_y=b.test_y, is_whole=b.is_whole)


def of_order(a: Setup, b: Setup) -> Setup:
    """Unshuffled rows matter by how their labels are ordered."""
    swapped = of_part("batches", "shuffled")(a, b)
    if b.recipe.batches.shuffled:
        return swapped
    own, theirs = (each.y.reshape(len(each.y), -1)[:, 0] for each in (a, b))
    ranks = np.argsort(np.argsort(theirs[np.arange(len(own)) * len(theirs) // len(own)], kind="stable"))
    order = np.argsort(own, kind="stable")[ranks]
    return replace(swapped, x=a.x[order], y=a.y[order])
