"""What the taps of a framework tell the watcher. A `Live` is one of the framework's own tensors."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from dropbench.network import Array
from dropbench.network.optimizers import Rule
from dropbench.scripts.places import Place

Live = Any
Fact = TypeVar("Fact")
SAMPLE = 2048  # values of each weight on which gradients and updates are followed


def sample(array: Array) -> Array:
    """Always the same values of an array of this size, spread over all of it."""
    flat = np.ravel(array)
    return flat[np.arange(SAMPLE) * 2_147_483_647 % flat.size] if flat.size > SAMPLE else flat.copy()


def is_same(one: Array, other: Array) -> bool:
    return one.size == other.size and np.array_equal(one.ravel(), other.ravel(), equal_nan=True)


class Known(Generic[Fact]):
    """Facts about live objects, kept by identity and for no longer than they live."""

    def __init__(self) -> None:
        self._facts: dict[int, Fact] = {}

    def get(self, thing: Any) -> Fact | None:
        return self._facts.get(id(thing))

    def set(self, thing: Any, fact: Fact) -> Fact:
        if id(thing) not in self._facts:
            weakref.finalize(thing, self._facts.pop, id(thing), None).atexit = False
        self._facts[id(thing)] = fact
        return fact


@dataclass(eq=False)
class Weight:
    name: str
    role: str  # weight (a matrix or a kernel), bias, scale, shift or other
    shape: tuple[int, ...]
    place: Place
    units_axis: int = 0
    trainable: bool = True
    loaded: bool = False  # its values came from a file or from another model
    l2: float = 0.0  # what the loss adds to its gradient: this times the weight,
    l1: float = 0.0  # and this times its sign
    max_norm: float | None = None
    max_norm_reversed: bool = False  # the limit is on each input's outgoing weights
    constraint: str = ""  # any other
    # The rest is the watcher's.
    identity: int = 0  # the id of its live tensor
    first: Array | None = None  # a sample
    used: int = 0  # the shadowed updates that followed a pass through it
    had_gradient: bool = False
    rule: Rule | None = None
    clip: "Clip | None" = None
    applied: Array | None = None  # a sample of the gradient in its last update


@dataclass
class DropoutCall:
    place: Place
    rate: float
    given: Array | None = None  # neither is known inside a recurrent layer
    output: Array | None = None
    kind: str = "dropout"  # or alpha_dropout, gaussian_dropout, gaussian_noise
    shared: tuple[int, ...] = ()  # the axes along which the mask is shared
    on: bool | None = None
    neighbours: list[Weight] = field(default_factory=list)  # of the smallest block with weights that holds it
    depth: int = 0  # the matrices and kernels before it
    unused: Live = None  # its output, until something takes that


class NormCall(NamedTuple):
    place: Place
    on: bool  # it used the batch's statistics
    momentum: float | None  # the weight of the old running value


@dataclass
class Head:
    """One output of a model. If a softmax or a sigmoid ended it, `scores` is what that was given."""

    output: Array
    scores: Array
    squash: str = ""
    squash_before: str = ""  # that gave the scores
    delta: Array | None = None  # the loss's gradient with respect to the scores


class LossCall(NamedTuple):
    place: Place
    kind: str
    wants: Literal["scores", "probabilities", "log_probabilities", "values"]
    prediction: Array
    target: Array
    smoothing: float = 0.0
    knee: float = 1.0  # of Huber's loss
    row_weights: Array | None = None
    class_weights: Array | None = None  # if they weigh the smoothed targets, as in PyTorch, and not the rows
    broadcasts: bool = False  # whether it lets shapes (n,) and (n, 1) meet


class Change(NamedTuple):
    """What an optimizer did to one weight. The arrays are samples."""

    weight: Weight
    live: Live
    rule: Rule
    rate: float
    earlier: int
    before: Array
    gradient: Array | None  # as the rule got it
    state: dict[str, Array]
    after: Array
    divisor: float = 1.0  # by which the optimizer divided the gradient first
    given: Array | None = None  # the gradient before that, where the optimizer changes it

    @property
    def applied(self) -> Array | None:
        return self.gradient if self.given is None else self.given


class Group(NamedTuple):
    """Weights that an optimizer updates alike."""

    settings: dict[str, float]  # the rate, and what else a script may move: `decay`, or a field of `Rule`
    weights: list[int]  # the ids of their live tensors


class Clip(NamedTuple):
    kind: Literal["norm", "each_norm", "value"]
    limit: float
    weights: tuple[int, ...] = ()  # the ids of their live tensors, where the call shows them
    order: float = 2.0  # of the norm


class Source(NamedTuple):
    """What a loader says of itself."""

    rows: int | None
    batches: int | None
    shuffled: bool | None
    place: Place = Place()


class Batch(NamedTuple):
    items: list[Live]
    source: Source | None = None
    position: int = 0


class Framework(NamedTuple):
    name: str
    array: Callable[[Live], Array]  # a copy
