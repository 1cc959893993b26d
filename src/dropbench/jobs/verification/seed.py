"""One seed must give the same masks, and another seed others."""

from collections import defaultdict

import numpy as np

from dropbench.adapter import Adapter
from dropbench.judge.findings import Check, judged, skipped
from dropbench.judge.masks import Mask, read_masks, surprise, surprise_limit
from dropbench.judge.shadow import Observed, observe
from dropbench.network import Model

NOT_FIXED = "this adapter's seed does not fix its masks", "seed the generator that dropout uses"
IGNORED = "this adapter draws the same masks whatever the seed", "seed dropout's generator with the seed given"


def _masks_again(network: Adapter, model: Model, step: Observed) -> dict[int, tuple[Mask, Mask]]:
    """Each layer's mask in `step`, and the one that `network` draws for the same batch."""
    again = observe(network, model, step.number, step.batch, step.before)
    earlier, later = (read_masks(model, step.batch.x, each.trace.outputs) for each in (step, again))
    return {index: (earlier[index], later[index]) for index in earlier}


def masks_repeat(same_seed: Adapter, model: Model, first: Observed) -> bool:
    pairs = _masks_again(same_seed, model, first).values()
    return not any(((one ^ other) & seen & known).any() for (one, seen), (other, known) in pairs)


def check_other_seed(other_seed: Adapter, model: Model, steps: list[Observed]) -> Check:
    """Where the first seed dropped a value, the other must do so no more often than elsewhere."""
    counts: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(4, int))
    for step in steps:
        for index, ((earlier, _), (dropped, known)) in _masks_again(other_seed, model, step).items():
            counts[index] += [np.count_nonzero(each) for each in (earlier & dropped, earlier & known, dropped, known)]
    if not any(seen for _, seen, _, _ in counts.values()):
        return skipped("seed", "no dropped value could be seen in the first steps")
    scores = [float(surprise(both, seen, dropped / max(1, known))) for both, seen, dropped, known in counts.values()]
    return judged("seed", max(scores), surprise_limit(len(scores)), *IGNORED)
