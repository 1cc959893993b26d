"""What the watcher keeps of each model, each call of it and each optimizer."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from dropbench.network import Array
from dropbench.scripts.events import Batch, DropoutCall, Framework, Head, Live, NormCall, Source, Weight
from dropbench.scripts.loss_fits import Fit
from dropbench.scripts.losses import Loss
from dropbench.scripts.places import Place
from dropbench.scripts.stints import History, Stint


class Look(IntEnum):
    NONE = 0
    NOTE = 1  # the rows' fingerprints
    CLOSE = 2  # all that shadowing needs


@dataclass(eq=False)
class Learner:
    """One model."""

    framework: Framework
    built: tuple[Place, ...]  # the stack that made it, if that was seen
    weights: dict[Weight, None] = field(default_factory=dict)  # in the order of their use
    sites: list["Site"] = field(default_factory=list)
    updates: int = 0
    shadowed: int = 0
    passed: bool = False  # it was called, ready to learn, since its last update
    feeds: bool = False  # its output goes into another model, and to no loss
    has_idle_output: bool = False  # one of several that no loss takes
    scoring_sites: list["Site"] = field(default_factory=list)
    opaque: bool = False  # its layers' calls cannot be seen
    places: dict[str, Place] = field(default_factory=dict)  # by topic
    # Its rows.
    noting: bool = True
    waiting: list["Pass"] = field(default_factory=list)  # reached by a backward pass, and by no update yet
    steps: list[Array] = field(default_factory=list)  # the fingerprints of each update's rows
    cells: int = 0
    some_rows: list[Array] = field(default_factory=list)
    gathering: bool = False
    gathered: list[tuple[Array, Array]] = field(default_factory=list)  # each update's inputs and labels
    label_index: int | None = None  # of the labels in a batch
    label_pool: list[Array] = field(default_factory=list)  # arrays that the script held before it trained
    source: Source | None = None
    furthest: int = 0  # the latest place in the source of a batch that it trained on
    # Its recipe.
    stints: dict["Optimizer", Stint] = field(default_factory=dict)
    losses: Counter[str] = field(default_factory=Counter)
    loss: dict[str, Loss] = field(default_factory=dict)
    factors: list[tuple[int, float]] = field(default_factory=list)  # an update's rows, and each one's share
    gradients_changed: bool = False  # by hand, between a backward pass and its update
    changed_elsewhere: bool = False
    dropouts: list[DropoutCall] = field(default_factory=list)
    network: Any = None
    layers_shadowed: int = 0
    layers_seconds: float = 0.0

    def history(self, weight: Weight) -> History:
        return History(weight, self.stints.values())


@dataclass
class Scoring:
    """Calls of a model between two updates that it does not learn from."""

    step: int  # the model's updates before it
    prints: list[Array] = field(default_factory=list)
    some_rows: list[Array] = field(default_factory=list)
    kept: list[tuple[Array, Array | None, Array | None]] = field(default_factory=list)  # inputs, outputs and labels


@dataclass(eq=False)
class Site:
    """Calls of one model from one stack, in one mode."""

    learner: Learner
    training: bool
    differentiable: bool
    stack: tuple[Place, ...]
    learns: bool = False
    close_looks: int = 0
    unreached: int = 0  # passes since a backward pass last reached one
    sizes: set[int] = field(default_factory=set)
    dropouts: list[DropoutCall] = field(default_factory=list)  # these two are of the latest close look
    norms: list[NormCall] = field(default_factory=list)
    squash: str = ""  # that ends its first output
    rescore: Callable[[Array], Array] | None = None  # for rows whose outputs a compiled step kept to itself
    run_step: int = -1
    runs: int = 0
    run_passes: int = 0  # that may still be noted
    scorings: dict[int, Scoring] = field(default_factory=dict)
    serves_training: bool | None = None  # as a teacher or a generator does
    first_update: tuple[Place, ...] = ()

    @property
    def place(self) -> Place:
        return self.stack[0] if self.stack else Place()

    @property
    def may_learn(self) -> bool:
        return self.learns or (self.differentiable and self.unreached < 16 and not self.scorings)


@dataclass(eq=False)
class Pass:
    site: Site
    close: bool
    step: int  # the updates of any model before it
    own_step: int
    rows: int
    batch: Batch | None
    x: Array | None = None
    prints: Array | None = None
    output: Array | None = None
    labels: Array | None = None
    reached: bool = False
    backwards: int = 0  # that reached it
    feeds: bool = False  # its output is another pass's input
    weights: dict[Weight, Live] = field(default_factory=dict)
    dropouts: list[DropoutCall] = field(default_factory=list)
    norms: list[NormCall] = field(default_factory=list)
    heads: list[Head] = field(default_factory=list)
    fit: Fit | None = None
    is_judged: bool = False  # by the first optimizer that applied its gradients
    recording: Any = None
    inner: dict[int, Head] = field(default_factory=dict)  # by place, for the gradients between the layers
    wants_layers: bool = False
    handles: Any = None  # the taps' own

    @property
    def learner(self) -> Learner:
        return self.site.learner


@dataclass
class Backward:
    serial: int
    stack: tuple[Place, ...]
    passes: list[Pass]
    fresh: dict[Weight, Array]  # samples of the gradients that it added
    whole: dict[Weight, Array]  # all of each, where it is exact and a pass wants it
    unreduced: bool  # it started from a loss for each row

    @property
    def place(self) -> Place:
        return self.stack[0] if self.stack else Place()


@dataclass(eq=False)
class Optimizer:
    place: Place
    learners: list[Learner] = field(default_factory=list)
    updates: int = 0
    mark: int | None = None  # the serial number of the last backward pass before its last update
    was_close: bool = False


@dataclass
class Scheduler:
    place: Place
    optimizer: Optimizer
    length: int | None  # in its own steps, where it has one
    steps: int = 0
