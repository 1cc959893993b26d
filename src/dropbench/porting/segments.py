"""A network is judged a segment at a time, so that memory does not grow with its depth.

The judge starts again from the framework's values at every layer, so nothing is lost at a cut.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from dropbench.judge.findings import Check
from dropbench.judge.judge import Judge
from dropbench.judge.shadow import Step
from dropbench.network import Input, Model, Trace, index_and_role, output_of
from dropbench.porting.portable import last_uses

NUMBERS_IN_A_SEGMENT = 2_000_000  # values of a row, and weights


def cuts(model: Model, step: Step) -> Iterator[int]:
    """The layers after which a segment ends. Only that layer's output, which the step shows, passes a cut."""
    last_use = last_uses(model)
    owners = {index: model.owner(index) for index, layer in enumerate(model.layers) if layer.shares}
    for index, owner in owners.items():
        last_use[owner] = max(last_use.get(owner, 0), index + 1)
    reach, numbers = max(last_use.get(place, 0) for place in model.named_inputs), 0
    after_trained = set(model.after_trained)
    for index in range(len(model.layers) - 1):
        numbers += model.widths[index + 1] + sum(map(math.prod, model.weight_shapes(index).values()))
        has_gradient = not step.training or index not in after_trained or output_of(index) in step.trace.gradients
        is_shown = step.trace.outputs[index] is not None and has_gradient
        if reach <= index and index not in owners.values() and is_shown and numbers > NUMBERS_IN_A_SEGMENT:
            yield index
            numbers = 0
        reach = max(reach, last_use.get(index, 0))
    yield len(model.layers) - 1


class Segment:
    """The layers from `start` up to `end`, in one mode."""

    def __init__(self, whole: Model, start: int, end: int) -> None:
        self.start, self.end = start, end
        changes: dict[str, Any] = {"layers": whole.layers[start:end]}
        if start:
            shape = whole.row_shapes[start - 1]
            changes |= {"inputs": math.prod(shape), "parts": [Input(name=whole.layers[start - 1].name, shape=shape)]}
        self.model = whole.replace(**changes, outputs=whole.outputs if end == len(whole.layers) else ())
        self.could_fail: dict[tuple[str, str], bool] = {}
        self.checks: list[Check] = []

    @property
    def wanting(self) -> bool:
        """Whether another step might settle what is too weak so far."""
        return any(check.cause_id == "too_weak" for check in self.checks)

    def add(self, step: Step, new_judge: Callable[[Model], Judge]) -> None:
        """Each step has a judge of its own, as a judge keeps the arrays that it has seen."""
        judge = new_judge(self.model)
        judge.could_fail = self.could_fail
        judge.add(self._part_of(step), masks=False)
        earlier = [check for check in self.checks if check.cause_id != "too_weak"]
        self.checks = earlier + [check for check in judge.checks() if not check.check.startswith("mask_")]

    def _part_of(self, step: Step) -> Step:
        def own(arrays: dict[str, Any]) -> dict[str, Any]:
            found = {}
            for name, array in arrays.items():
                index, role = index_and_role(name)
                is_input = role == "output" and (index == self.start - 1 or not self.start)
                if index < self.end and (index >= self.start or is_input):
                    found[f"{index - self.start}.{role}"] = array
            return found

        x = step.trace.outputs[self.start - 1].reshape(len(step.batch.x), -1) if self.start else step.batch.x
        trace = Trace(step.trace.outputs[self.start : self.end], None, own(step.trace.gradients))
        batch = step.batch._replace(x=x)
        return step._replace(batch=batch, before=own(step.before), trace=trace, after=own(step.after))


def segments(model: Model, step: Step) -> list[Segment]:
    ends = [cut + 1 for cut in cuts(model, step)]
    return [Segment(model, start, end) for start, end in zip([0, *ends], ends, strict=False)]
