"""What a script does, in terms that hold for every framework."""

from typing import Literal, Self

import numpy as np
from pydantic import Field

from dropbench.frozen import Frozen
from dropbench.judge.findings import Check
from dropbench.network import Array, Model, Weights
from dropbench.network.optimizers import Rule
from dropbench.scripts.epochs import Batches, rate_curve
from dropbench.scripts.losses import Loss
from dropbench.scripts.stints import Curve, as_shares, peak


class Schedule(Frozen):
    """How a setting moves in a training of so many updates."""

    curve: Curve
    updates: int

    def at(self, updates: Array) -> Array:
        return rate_curve(self.curve, updates)

    def spread_over(self, updates: int) -> Array:
        """Its value at each update of a training of another length."""
        return self.at(np.arange(updates) * self.updates // updates)


class Handover(Frozen):
    """A new optimizer takes over, with an empty state."""

    after: float  # this share of the training
    rule: Rule


class Clipping(Frozen):
    kind: str
    limit: float
    order: str = "2"  # of the norm; it may be "inf"
    group: int | None = None  # the first of the weights that share the norm, unless all do


class WeightUse(Frozen):
    name: str  # in the network, where that is known
    role: str
    shape: tuple[int, ...]
    first: Array  # a sample
    loaded: bool = False
    trained: bool = True
    rule: Rule  # without its decay. A weight that is not trained has that of the first that is
    rate_share: float = 1.0  # its peak rate, against the recipe's
    schedules: dict[str, Schedule] = Field(default_factory=dict)  # with the rate's only if it is not the recipe's
    handovers: tuple[Handover, ...] = ()
    clip: Clipping | None = None
    steps: float = 1.0  # of an optimizer, in each update of the model
    l2: float = 0.0  # from the optimizer and from the loss
    l1: float = 0.0
    weight_decay: float = 0.0
    max_norm: float | None = None
    max_norm_reversed: bool = False
    constraint: str = ""


class DropoutUse(Frozen):
    kind: str
    rate: float
    depth: int  # the matrices and kernels before it
    shared: int  # axes along which its mask is shared
    in_training: Literal["on", "off", "first"]  # first: until the first evaluation
    at_inference: bool
    where: str


class Spread(Frozen):
    """Of some rows, column by column."""

    rows: int
    means: Array
    deviations: Array

    @classmethod
    def of(cls, x: Array) -> Self:
        table = np.nan_to_num(x.reshape(len(x), -1).astype(float))
        return cls(rows=len(x), means=table.mean(0), deviations=table.std(0))


class Recipe(Frozen):
    framework: str
    network: Model | None = None
    weights: tuple[WeightUse, ...]
    dropouts: tuple[DropoutUse, ...]
    norms_in_training: bool = True  # batch norm uses the batch's statistics,
    norms_at_inference: bool = False
    loss: Loss | None
    scale: float | None  # of the gradient, against that of the mean loss
    gradients: Literal["fresh", "never_cleared", "lost"] = "fresh"
    rates: Curve  # of the first weight that is trained
    batches: Batches
    inputs: Spread | None
    gradients_changed: bool = False  # by hand
    changed_elsewhere: bool = False
    lines: dict[str, str] = Field(default_factory=dict)  # by topic

    @property
    def rule(self) -> Rule:
        """Of the first weight."""
        return self.weights[0].rule

    @property
    def peak_rate(self) -> float:
        return peak(self.rates)

    def schedule(self, name: str = "rate", weight: WeightUse | None = None) -> Schedule:
        """The recipe's, or a weight's. That of the rate gives shares of its peak."""
        if weight and name in weight.schedules:
            return weight.schedules[name]
        if weight and name != "rate":
            value = weight.l2 + weight.weight_decay if name == "decay" else getattr(weight.rule, name)
            return Schedule(curve=((0, value),), updates=self.batches.updates)
        return Schedule(curve=as_shares(self.rates), updates=self.batches.updates)

    def weights_in_order(self) -> list[WeightUse | None]:
        """For each weight of the network. A running statistic has none."""
        assert self.network is not None
        uses = {weight.name: weight for weight in self.weights}
        return [uses.get(name) for name in self.network.shapes]


class Rows(Frozen):
    """What `compare` measures on. It never reaches the result folder."""

    x: Array
    y: Array
    first_weights: Weights
    scored_x: Array | None = None  # the held-out rows that the script scored last
    scored_y: Array | None = None
    scored_outputs: Array | None = None  # as raw scores


class Watched(Frozen):
    """All that the watcher found."""

    checks: list[Check]
    notes: list[str] = Field(default_factory=list)
    recipes: list[Recipe] = Field(default_factory=list)  # of each model, that with the most updates first
    versions: dict[str, dict[str, str]] = Field(default_factory=dict)
    rows: Rows | None = None
