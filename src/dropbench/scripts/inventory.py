"""The models, weights and optimizers of a script, each with the line that made it."""

from collections.abc import Callable
from typing import Any

from dropbench.scripts import places
from dropbench.scripts.events import Framework, Known, Live, Source, Weight
from dropbench.scripts.places import Place
from dropbench.scripts.records import Learner, Optimizer, Scheduler, Site


class Inventory:
    def __init__(self, keep_rows: bool) -> None:
        self.keep_rows = keep_rows
        self.from_the_start = False  # whether every layer's making is seen
        self.learners: list[Learner] = []
        self.schedulers: list[Scheduler] = []
        self.sites: dict[tuple, Site] = {}
        self.models: Known[Learner] = Known()
        self.weights: Known[Weight] = Known()
        self.optimizers: Known[Optimizer] = Known()
        self.built: Known[tuple[Place, ...]] = Known()
        self.loaded: Known[bool] = Known()
        self.spent_sources: dict[Source, Place] = {}  # asked for batches again, with no reset
        self.optimizers_made: Place | None = None  # where the latest was

    def place_of(self, layer: Any) -> Place:
        """Where it was made, or else the line that is running."""
        return (self.built.get(layer) or places.stack() or (Place(),))[0]

    def weight(self, live: Live, layer: Any, describe: Callable[[Place], Weight]) -> Weight:
        if (weight := self.weights.get(live)) is None:
            weight = self.weights.set(live, describe(self.place_of(layer)))
            weight.identity = id(live)
            weight.loaded = self.from_the_start and self.built.get(layer) is None  # it was unpickled or copied
        weight.loaded |= bool(self.loaded.get(live))
        return weight

    def optimizer(self, live: Any) -> Optimizer:
        if (known := self.optimizers.get(live)) is None:
            known = self.optimizers.set(live, Optimizer(places.here()))
            self.optimizers_made = known.place
        return known

    def site(self, framework: Framework, model: Any, training: bool, differentiable: bool) -> Site:
        if (learner := self.models.get(model)) is None:
            learner = self.models.set(model, Learner(framework, self.built.get(model) or (), gathering=self.keep_rows))
            self.learners.append(learner)
        key = (learner, training, differentiable, places.route())
        if (site := self.sites.get(key)) is None:
            site = self.sites[key] = Site(learner, training, differentiable, places.stack())
            learner.sites.append(site)
        return site
