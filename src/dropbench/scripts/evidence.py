"""What happens around the outputs of a close pass: the squashes that end it, and what its loss is given."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dropbench.network import Array
from dropbench.scripts.events import Framework, Head, Live, LossCall, is_same


class Squash(NamedTuple):
    name: str  # softmax, log_softmax or sigmoid
    given: Array
    result: Array
    live: Live  # what it was given


class Evidence:
    def __init__(self) -> None:
        self.squashes_inside: deque[Squash] = deque(maxlen=8)
        # These come between the models' outputs and the update.
        self.squashes_after: deque[Squash] = deque(maxlen=16)
        self.calls: deque[LossCall] = deque(maxlen=256)
        self.operands: deque[tuple[Framework, Live]] = deque(maxlen=512)

    def forget(self) -> None:
        for seen in (self.squashes_after, self.calls, self.operands):
            seen.clear()

    def head(self, framework: Framework, live: Live) -> tuple[Head, Live, Live]:
        """An output's record, itself, and its scores."""
        output = framework.array(live)
        for squash in self.squashes_inside:
            if is_same(squash.result, output):
                earlier = (each.name for each in self.squashes_inside if is_same(each.result, squash.given))
                before = next((name for name in earlier if name != "log_softmax"), "")
                return Head(output, squash.given.reshape(output.shape), squash.name, before), live, squash.live
        return Head(output, output), live, live

    def targets(self, head: Head) -> Iterator[Array]:
        sizes = (head.scores.size, head.scores.size // head.scores.shape[-1])
        fitting = {id(live): (framework, live) for framework, live in self.operands if np.prod(live.shape) in sizes}
        return (framework.array(live) for framework, live in fitting.values())
