"""Whether dropout and batch norm are on when they should be, and whether the masks are what chance gives."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from dropbench.judge.masks import surprise, surprise_limit
from dropbench.network import Array
from dropbench.network.rounding import TINY
from dropbench.scripts import places
from dropbench.scripts.events import DropoutCall, Known, Live, Weight
from dropbench.scripts.findings import Findings
from dropbench.scripts.places import Place
from dropbench.scripts.records import Learner, Pass, Site

KEEP = re.compile("keep|retain|retention", re.IGNORECASE)
MASK_VALUES, MASKS = 8192, 48  # that are kept of each dropout, for the test of freshness
ENOUGH = 60  # values, below which no rate could be told from its opposite


@dataclass
class Made:
    """A dropout layer."""

    place: Place
    scope: Any  # the function that made it
    seeded: bool | None  # whether a seed fixes its masks, if that is settled when it is made
    name: str = ""
    called: bool = False


@dataclass
class Masks:
    dropped: int = 0
    drawn: int = 0
    kept: list[tuple[Learner, int, Array, Array]] = field(default_factory=list)


class Modes:
    def __init__(self, findings: Findings, monte_carlo: bool) -> None:
        self.findings, self.monte_carlo = findings, monte_carlo
        self.layers: Known[Made] = Known()
        self.made: dict[tuple, Made] = {}
        self.scopes: dict[Any, set[Place]] = defaultdict(set)  # where each function makes layers with weights
        self.masks: dict[tuple[Place, float], Masks] = defaultdict(Masks)
        self.seeded: set[str] = set()  # the frameworks whose masks a seed fixes by now
        self.unseeded: set[str] = set()  # those that drew masks before that

    def weights_made(self) -> None:
        if frame := next(places.users_frames(), None):
            self.scopes[frame.f_code].add(places.place_of(frame))

    def dropout_made(self, framework: str, layer: Any, rate: float, seeded: bool | None = None) -> None:
        self.rate_given(framework, rate)
        if rate > 0 and (frame := next(places.users_frames(), None)):
            place = places.place_of(frame)
            made = self.layers.set(layer, self.made.setdefault(place, Made(place, frame.f_code, seeded)))
            made.seeded = seeded

    def dropout_found(self, layer: Any, name: str, site: Site) -> None:
        """In a model that was built before the watch began."""
        if self.layers.get(layer) is None:
            self.made[site.learner, name] = self.layers.set(layer, Made(site.place, site.learner, True, name))

    def rate_given(self, framework: str, rate: float) -> None:
        if rate != 0.5 and (name := next(filter(KEEP.search, places.names_with_value(rate)), None)):
            self.findings.fault("keep_probability", framework, places.here(), name=name, rate=rate)

    def layer_called(self, layer: Any) -> None:
        if known := self.layers.get(layer):
            known.called = True

    def dropout_called(self, framework: str, made: Pass | None, call: DropoutCall, layer: Any) -> None:
        """A call of a function has no layer."""
        self.layer_called(layer)
        if made is None or not call.rate:
            return
        if layer is None:
            self.rate_given(framework, call.rate)
        if call.given is not None and call.output is not None and np.any(call.given):
            call.on = not np.array_equal(call.given, call.output, equal_nan=True)
        call.depth = sum(weight.role == "weight" for weight in made.weights)
        made.dropouts.append(call)
        if call.on and call.kind == "dropout" and call.given is not None and call.output is not None:
            self._count(made, call, call.given, call.output)
        known = self.layers.get(layer)
        if call.on and not (known.seeded if known and known.seeded is not None else framework in self.seeded):
            self.unseeded.add(framework)
        call.given = call.output = None

    def _count(self, made: Pass, call: DropoutCall, given: Array, output: Array) -> None:
        known = np.isfinite(given) & (np.abs(given) > TINY)
        kept = known & (output != 0)
        if call.shared:
            kept, known = kept.any(call.shared), known.any(call.shared)
        dropped, masks = known & ~kept, self.masks[call.place, call.rate]
        masks.dropped += int(dropped.sum())
        masks.drawn += int(known.sum())
        if len(masks.kept) < MASKS and made.site.differentiable:
            dropped, known = (np.ravel(each)[:MASK_VALUES].copy() for each in (dropped, known))
            masks.kept.append((made.learner, made.step, dropped, known))

    def pass_ended(self, made: Pass, outputs: list[Live]) -> None:
        for call in made.dropouts:
            if call.on and call.unused is not None and not any(call.unused is each for each in outputs):
                self.findings.fault("dropout_result_unused", made.learner.framework.name, call.place)
            call.unused = None
        made.site.dropouts, made.site.norms = made.dropouts, made.norms

    def learned_from(self, made: Pass, updated: set[Weight], step: int) -> None:
        """A pass whose gradients went into an update."""
        site, learner, framework = made.site, made.learner, made.learner.framework.name
        learner.dropouts = made.dropouts
        for call in made.dropouts:
            if call.rate >= 1 and call.kind == "dropout":
                self.findings.fault("drops_everything", framework, call.place, step)
            elif call.rate > 0.5 and not self.findings.has("keep_probability"):
                self.findings.note(f"{call.place}: the rate {call.rate:g} is the share dropped, not the share kept.")
            is_frozen = call.neighbours and updated.isdisjoint(call.neighbours)
            if call.on:
                self.findings.hold("training_dropout")
                self.findings.hold("dropout_rate")
            elif call.on is None or is_frozen:
                continue
            elif site.training:
                self.findings.fault("dropout_held_off", framework, call.place, step)
            else:
                was_on = any(each.learns and each.training for each in learner.sites)
                mistake = "dropout_off_after_evaluation" if was_on else "dropout_off"
                self.findings.fault(mistake, framework, site.place, step)
        for norm in made.norms:
            if norm.on and norm.momentum is not None and 0 < norm.momentum <= 0.2 + 1e-6:
                self.findings.fault("batch_norm_momentum_reversed", framework, norm.place, step, momentum=norm.momentum)
            self.findings.hold("batch_norm")
        learns_norms = any(weight.role == "scale" and not weight.loaded for weight in updated)
        if made.norms and learns_norms and not site.training and not any(norm.on for norm in made.norms):
            self.findings.fault("batch_norm_off", framework, site.place, step)

    def scored_at(self, site: Site) -> None:
        framework = site.learner.framework.name
        for call in site.dropouts:
            if not call.on:
                self.findings.hold("inference_dropout")
            elif self.monte_carlo:
                self.findings.note(f"{site.place}: dropout is on at inference, as declared (Monte Carlo dropout).")
            elif site.training:
                self.findings.fault("dropout_on_at_inference", framework, site.place)
            else:
                self.findings.fault("dropout_always_on", framework, call.place, scored=site.place)
        if any(norm.on for norm in site.norms) and not (self.monte_carlo and site.dropouts):
            self.findings.fault("batch_norm_at_inference", framework, site.place)

    def conclude(self, trained: list[Learner]) -> None:
        framework = trained[0].framework.name
        self._check_masks(framework)
        if any(learner.opaque for learner in trained):
            self.findings.gap("training_dropout", "a compiled or imported graph hides whether its dropout is on")
            return
        used = {weight.place for learner in trained for weight in learner.weights}
        for made in self.made.values():
            in_use = made.scope in trained or (self.scopes[made.scope] and self.scopes[made.scope] <= used)
            if in_use and not made.called and not _is_optional(made):
                self.findings.fault("dropout_never_called", framework, made.place)

    def _check_masks(self, framework: str) -> None:
        limit = surprise_limit(len(self.masks) * MASKS**2)
        for (place, rate), masks in self.masks.items():
            if not 0 < rate < 1:
                continue
            if masks.drawn < ENOUGH:
                self.findings.gap("mask_rate", f"only {masks.drawn} values showed whether they were dropped", place)
                continue
            off = float(surprise(np.array(masks.dropped), np.array(masks.drawn), rate))
            repeats = max(_repeats(masks.kept, rate), default=0.0)
            if repeats > limit:
                self.findings.fault("masks_repeat", framework, place)
            elif off > limit:
                self.findings.fault("mask_rate_differs", framework, place, share=masks.dropped / masks.drawn, rate=rate)
            self.findings.hold("mask_rate", off, limit, where=str(place))
            self.findings.hold("mask_freshness", repeats, limit, where=str(place))


def _repeats(kept: list[tuple[Learner, int, Array, Array]], rate: float) -> Iterable[float]:
    """How surprising it is that dropped values are dropped again: for each pair of steps, and for all in a row."""
    in_a_row, last = np.zeros(2), None
    for (one, step, earlier, _), (other, later_step, dropped, known) in combinations(kept, 2):
        if one is other and step != later_step and earlier.shape == known.shape:
            counts = np.array([np.count_nonzero(earlier & dropped), np.count_nonzero(earlier & known)])
            yield float(surprise(counts[0], counts[1], rate))
            if last is not earlier:
                in_a_row, last = in_a_row + counts, earlier
    yield float(surprise(in_a_row[0], in_a_row[1], rate))


def _is_optional(made: Made) -> bool:
    """Whether the code calls it under a condition, or reads its rate."""
    assigned = re.match(r"\s*(?:\w+\.)*(\w+)\s*=", made.place.source)
    name = made.name.rpartition(".")[2] or (assigned[1] if assigned else "")
    tree = made.place.tree
    conditions = [node for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp)]
    inside = [part for node in conditions if "__name__" not in ast.dump(node.test) for part in ast.walk(node)]
    inside += [node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr in ("p", "rate")]
    read = (each for each in inside if isinstance(getattr(each, "ctx", None), ast.Load))
    return any(name in (getattr(each, "attr", None), getattr(each, "id", None)) for each in read)
