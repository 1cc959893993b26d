"""The optimizers of a retraining: one for each run of weights that are updated alike, and their clipping."""

import math
from itertools import groupby

import numpy as np

from dropbench.network import Array
from dropbench.network.optimizers import FORMULAS, Update
from dropbench.scripts.recipe import Clipping, Recipe, WeightUse


def for_each_value(weights: list[WeightUse], key: str) -> Array | float:
    factors, sizes = [getattr(each, key) for each in weights], [math.prod(each.shape) for each in weights]
    return factors[0] if len(set(factors)) == 1 else np.repeat(np.array(factors, np.float32), sizes)


class Updater:
    def __init__(self, recipe: Recipe, weights: list[WeightUse], rate: float, updates: int) -> None:
        first = weights[0]
        self.rule = first.rule
        self.l2, self.decay, self.share = (for_each_value(weights, key) for key in ("l2", "weight_decay", "rate_share"))
        self.rates = rate * recipe.schedule("rate", first).spread_over(updates)
        self.moving = {name: each.spread_over(updates) for name, each in first.schedules.items() if name != "rate"}
        self.handovers = {round(each.after * updates): each.rule for each in first.handovers}
        self.began = 0
        self.state: dict = {}

    def change(self, values: Array, gradient: Array, number: int) -> Array:
        """What update `number` subtracts from these weights."""
        if new := self.handovers.get(number):
            self.rule, self.l2, self.decay, self.began, self.state = new, new.l2, new.weight_decay, number, {}
        rule, rate = self.rule, float(self.rates[number])
        if self.moving:
            settings = {name: float(each[number]) for name, each in self.moving.items()}
            if "decay" in settings:
                decay = settings.pop("decay")
                self.l2, self.decay = (0.0, decay) if np.any(self.decay) else (decay, 0.0)
            rule = rule.replace(**settings)
        if np.any(self.l2):
            gradient = gradient + self.l2 * values
        change, self.state = FORMULAS[rule.kind](Update(rule, number - self.began, rate), gradient, self.state)
        if np.any(self.decay):
            change = change + rate * self.decay * values
        return change if np.all(self.share == 1) else change * self.share


def updaters_of(recipe: Recipe, weights: list[WeightUse], rate: float, updates: int) -> list[tuple[slice, Updater]]:
    """Each with its columns of an array that holds these weights one after another."""
    found, start = [], 0
    for _, run in groupby(weights, lambda each: (each.rule, each.schedules, each.handovers)):
        own = list(run)
        end = start + sum(math.prod(each.shape) for each in own)
        found.append((slice(start, end), Updater(recipe, own, rate, updates)))
        start = end
    return found


def clips_of(weights: list[WeightUse]) -> list[tuple[Clipping, Array]]:
    """Each with the columns that it clips together, of the same array."""
    parts: dict[tuple[Clipping, int | None], list[Array]] = {}
    start = 0
    for rank, weight in enumerate(weights):
        end = start + math.prod(weight.shape)
        if clip := weight.clip:
            parts.setdefault((clip, rank if clip.kind == "each_norm" else None), []).append(np.arange(start, end))
        start = end
    return [(clip, np.concatenate(columns)) for (clip, _), columns in parts.items()]


def clipped(gradient: Array, clip: Clipping) -> Array:
    if clip.kind == "value":
        return np.clip(gradient, -clip.limit, clip.limit)
    length = np.linalg.norm(gradient, float(clip.order), axis=1, keepdims=True)
    return gradient * (clip.limit / np.maximum(length, clip.limit))
