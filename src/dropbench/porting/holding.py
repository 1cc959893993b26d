"""Hold one model, run in its own framework, to the graph that was read from it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from dropbench.judge.findings import Cause, Check, count_different, judged, skipped
from dropbench.judge.judge import Judge
from dropbench.judge.masks import FEWEST, MaskAudit
from dropbench.judge.shadow import Step
from dropbench.network import Array, Batch, BatchNorm, Model, Trace, output_of
from dropbench.porting.agreement import agreement, reference_scores
from dropbench.porting.generating import generated, rows_within
from dropbench.porting.memory import release_after
from dropbench.porting.portable import Original, Portable, Traced
from dropbench.porting.segments import Segment, segments

VALUES_IN_A_STEP = 1_000_000
FURTHER_VALUES, FURTHER_STEPS = 200_000_000, 12  # for more evidence, when a comparison was too weak to fail
MASK_VALUES, MASK_STEPS = 20_000_000, 600
SWITCHED_OFF = "dropout_switched_off"
WORST_FIRST = ("fail", "skipped", "convention", "pass")


def flat(results: list[Array], rows: int) -> Array:
    return np.concatenate([np.reshape(each, (rows, -1)) for each in results], 1)


def _trains_on_one_row(model: Model) -> bool:
    """Batch norm needs more than one value for each channel."""
    norms = ((i, layer) for i, layer in enumerate(model.layers) if isinstance(layer, BatchNorm) and not layer.held)
    return all(math.prod(model.row_shapes[index]) > layer.channels(model.row_shapes[index]) for index, layer in norms)


class Holding:
    def __init__(self, original: Original, network: Portable, label: str, tick: Callable[[], None]) -> None:
        self.original, self.network, self.label, self.tick = original, network, label, tick
        self.model = network.as_it_trains
        self.segments: dict[bool, list[Segment]] = {}  # in training, and at inference
        self.masks = MaskAudit(self.model, label)
        self.random = np.random.default_rng(0)
        self.found: list[Check] = []
        self.steps = 0
        self.untrainable = [each for each in network.obstacles if each.in_training]  # the graph does not say how
        self.trains = original.trains and not self.untrainable
        self.repeats = True
        self.acted: dict[int, bool] = {}  # for each random layer that had any input, whether it ever changed it

    def checks(self, own_rows: Array) -> list[Check]:
        rows = rows_within(VALUES_IN_A_STEP, self.network, 2, 32)
        is_large = rows == 2
        self._repeat(self._rows(rows))
        self._infer(self._rows(rows), layers=not is_large)
        self._infer(self._rows(1))
        if len(own_rows):
            self._infer(own_rows[: 1 if is_large else rows])
        fewest = 1 if _trains_on_one_row(self.model) else 3
        sizes = [fewest] if is_large else [rows, fewest]
        for size in sizes if self.trains else ():
            self._train(self._rows(size))
        self._gather_more(max(sizes))
        if self.trains:
            self._gather_masks()
        release_after(self.network)
        # After a failure no more evidence is gathered, and the want of it is no news.
        return [each for each in self._verdicts() if not (self._has_failed and each.cause_id == "too_weak")]

    @property
    def _has_failed(self) -> bool:
        return any(check.status == "fail" for check in (*self.found, *self._judged))

    @property
    def _judged(self) -> list[Check]:
        return [check for own in self.segments.values() for segment in own for check in segment.checks]

    def _judge(self, step: Step, where_wanting: bool) -> None:
        def new_judge(model: Model) -> Judge:
            return Judge(model, self.original.conventions, self.label, optimizer=False, tick=self.tick)

        if step.training not in self.segments:
            self.segments[step.training] = segments(self.model, step)
        for segment in self.segments[step.training]:
            has_failed = any(check.status == "fail" for check in segment.checks)
            if not has_failed and (segment.wanting or not where_wanting):
                segment.add(step, new_judge)

    def _rows(self, count: int) -> Array:
        self.steps += 1
        return generated(self.network, count, self.random, first_kind=self.steps)

    def _trace(self, x: Array, deltas: list[Array] | None) -> Traced:
        release_after(self.network)
        traced = self.original.trace(self.network.as_given(x), deltas)
        release_after(self.network)
        return traced

    def _outputs(self, x: Array) -> Array:
        return flat(self.original.outputs(self.network.as_given(x)), len(x))

    def _repeat(self, x: Array) -> None:
        first, second = (np.nan_to_num(self._outputs(x)) for _ in range(2))
        cause = Cause(f"{self.label}'s outputs are random", "", "random_outputs")
        changed = count_different(first, second)
        self.repeats = not changed and not self.network.stuck_on
        self.found.append(judged("inference_repeat", changed, 0, *(self._stays_on if self.model.noise else cause)))

    @property
    def _stays_on(self) -> Cause:
        fix = "make it follow the mode: training=self.training, no training=True, no mode='always'"
        return Cause(f"{self.label}'s dropout stays on at inference", fix, "dropout_on_at_inference")

    def _infer(self, x: Array, layers: bool = True, where_wanting: bool = False) -> None:
        """The recorded call layer by layer, and the usual call against the recorded one."""
        traced = self._trace(x, None)
        if not self._is_seen(traced, x, "same_outputs", "at inference") or not _is_finite(traced):
            return
        if layers:
            self._judge(Step.at_inference(x, self.network.weights, traced.outputs, self.steps), where_wanting)
        if self.repeats:
            heads = self._heads(traced, x)
            expected = reference_scores(self.network, x) if heads is None else heads
            cause = f"{self.label} returns something other than what its layers computed, for a batch of {len(x)}"
            check = agreement("same_outputs", self.network, x, expected, self._outputs(x), Cause(cause, "", "misread"))
            if check.status == "fail":
                self.found.append(check)

    def _train(self, x: Array, layers: bool = True, where_wanting: bool = False) -> None:
        model, shapes = self.model, self.model.row_shapes
        deltas = [self.random.standard_normal((len(x), *shapes[head]), np.float32) for head in model.heads]
        traced = self._trace(x, deltas)
        if not self._is_seen(traced, x, "layer_outputs", "in training") or not _is_finite(traced):
            return
        self._note_noise(x, traced)
        self.masks.add(x, traced.outputs, in_window=layers)
        if not layers:
            return
        if (heads := self._heads(traced, x)) is not None and not np.allclose(heads, flat(traced.results, len(x))):
            cause = f"{self.label} returns something other than what its layers computed in training"
            self.found.append(judged("layer_outputs", 1, 0, cause, "", "misread"))
        gradients, used = dict(traced.gradients), {source for sources in model.sources for source in sources}
        for head in set(model.heads) - used:
            given = [delta for place, delta in zip(model.heads, deltas, strict=True) if place == head]
            gradients[output_of(head)] = np.sum(given, axis=0)
        batch, weights = Batch(x, np.empty(0), np.empty(0)), self.network.weights
        trace = Trace(traced.outputs, None, gradients)
        self._judge(Step(self.steps, batch, weights, trace, weights | traced.statistics), where_wanting)

    def _is_seen(self, traced: Traced, x: Array, check: str, mode: str) -> bool:
        if any(output is not None for output in traced.outputs):
            return True
        if self.model.has("unknown"):  # past such a layer, which axis is the batch's can only be guessed
            self.found.append(skipped(check, f"{self.label} has a layer that is not known", "unknown_layer"))
            return False
        cause = f"{self.label} runs other layers {mode}, for a batch of {len(x)}, than those that were read from it"
        self.found.append(judged(check, 1, 0, cause, "make it run the same layers for every batch", "other_graph"))
        return False

    def _heads(self, traced: Traced, x: Array) -> Array | None:
        values = self.model.values(x, traced.outputs)
        return None if any(values[head] is None for head in self.model.heads) else self.model.joined(values)

    def _note_noise(self, x: Array, traced: Traced) -> None:
        values = self.model.values(x, traced.outputs)
        for index, layer in self.model.noise.items():
            given, output = values[self.model.sources[index][0]], values[index]
            if layer.is_random and given is not None and output is not None and (given.any() or output.any()):
                self.acted[index] = self.acted.get(index, False) or not np.array_equal(given, output)

    def _gather_more(self, rows: int) -> None:
        for _ in range(rows_within(FURTHER_VALUES / rows, self.network, 1, FURTHER_STEPS)):
            for training, own in self.segments.items():
                if not self._has_failed and any(segment.wanting for segment in own):
                    (self._train if training else self._infer)(self._rows(rows), where_wanting=True)

    def _gather_masks(self) -> None:
        rows = rows_within(MASK_VALUES, self.network, 3, 128)
        for _ in range(rows_within(30 * MASK_VALUES / rows, self.network, 1, MASK_STEPS)):
            if self._has_failed or not self.masks.lacking(FEWEST):
                return
            self.tick()
            self._train(self._rows(rows), layers=False)

    def _verdicts(self) -> Iterator[Check]:
        """One for each check."""
        network, found = self.network, list(self.found)
        if stuck := network.stuck_on:
            found.append(judged("inference_dropout", len(stuck), 0, *self._stays_on, where=stuck[0]))
        if self.trains and (network.stuck_off or any(each.is_random for each in self.model.noise.values())):
            found.append(self._comes_on())
        found += [each.replace(check="same_gradients") if each.check == "gradients" else each for each in self._judged]
        found += self.masks.checks() if True in self.segments else []
        planned = ["same_outputs", *(["layer_outputs", "same_gradients"] if self.original.trains else [])]
        for name in dict.fromkeys([*planned, *(check.check for check in found)]):
            own = [check for check in found if check.check == name]
            missing = skipped(name, f"no call of {self.label} gave finite values that could be judged")
            if self.untrainable:
                missing = skipped(name, f"{self.label} cannot be followed in training: {self.untrainable[0]}")
            yield min(own, key=_gravity, default=missing)

    def _comes_on(self) -> Check:
        idle = [self.model.layers[index].name for index, acted in self.acted.items() if not acted]
        off = [*self.network.stuck_off, *idle]
        if not off and len(self.acted) < sum(layer.is_random for layer in self.model.noise.values()):
            why = "a dropout layer had only zeros as input, or could not be seen"
            return skipped("training_dropout", why, "too_weak")
        cause = f"{self.label}'s dropout never comes on in training", "pass the training mode on to it"
        cause_id = "dropout_off" if idle else SWITCHED_OFF
        return judged("training_dropout", len(off), 0, *cause, cause_id, where=", ".join(off))


def _gravity(check: Check) -> tuple[int, float]:
    """The worst status comes first; and of passes, the one that is nearest to its limit."""
    nearness = check.measured / check.limit if check.status != "fail" and check.measured and check.limit else 0
    return WORST_FIRST.index(check.status), -nearness


def _is_finite(traced: Traced) -> bool:
    """Generated rows may overflow a network that is sound on its own data."""
    return all(np.isfinite(each).all() for each in (*traced.results, *traced.gradients.values()))
