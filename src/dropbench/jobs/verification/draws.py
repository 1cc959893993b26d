"""More draws for the tests of the masks, and the test of the seed."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dropbench.adapter import Adapter
from dropbench.execution.job import Host
from dropbench.jobs.verification.steps import layer_outputs
from dropbench.judge.findings import Cause, Check, judged, skipped
from dropbench.judge.masks import ENOUGH, MaskAudit, Overlap, read_events, surprise, surprise_limit
from dropbench.judge.shadow import Step
from dropbench.network import Batch, Dense, Input, Model, Weights
from dropbench.network.operations.arrangement import Flatten
from dropbench.network.operations.noise import Event
from dropbench.study.feed import Feed, Stream, generator

Events = dict[int, list[Event]]  # of one step, by layer

NOT_FIXED = Cause(
    "this adapter's seed does not fix its masks", "seed the generator that dropout uses", "seed_not_fixed"
)
IGNORED = Cause(
    "this adapter draws the same masks whatever the seed",
    "seed dropout's generator with the seed given",
    "seed_ignored",
)
FEWEST_ROWS = 16
MOST_STEPS, STEP_VALUES = 8, 4_000_000
MOST_SMALL_STEPS, SMALL_STEP_VALUES, STEPS_AT_A_TIME = 40_000, 2_000_000_000, 100
STILL_RATE = 1e-12
ALONE_STEPS, ALONE_DRAWS = 8, ENOUGH // 7


def draw_more(host: Host, network: Adapter, feed: Feed, masks: MaskAudit) -> None:
    """Take steps on large batches until each layer's rate is known to 0.01."""
    _draw(host, network, feed, masks, _large_batches(feed, masks))


def draw_in_place(host: Host, weights: Weights, feed: Feed, masks: MaskAudit) -> None:
    """Take many small steps where large batches do not help, as for a mask that the rows share."""
    # At its own rate, a network may die or diverge in so many steps, and then hides its masks.
    still = feed.model.with_optimizer(learning_rate=STILL_RATE, schedule=None, groups=())
    positive = {name: np.abs(array) for name, array in weights.items()}  # for a narrow ReLU that starts dead
    for own, salt in ((weights, 6), (positive, 7)):
        if masks.lacking_in_place():
            _draw(host, host.adapter(still, own, feed.mask_seed ^ salt), feed, masks, _small_batches(still, masks))


def _draw(host: Host, network: Adapter, feed: Feed, masks: MaskAudit, batch_sizes: Iterator[int]) -> None:
    random = generator(feed.seed, Stream.CHECKS)
    for rows in batch_sizes:
        host.tick(None)
        batch = feed.batch(np.stack([random.choice(member.train, rows) for member in feed.members]))
        outputs = layer_outputs(feed.model, network.step(Batch(*map(np.copy, batch))).outputs)
        if not all(np.isfinite(output).all() for output in outputs):
            return
        masks.add(batch.x, outputs, in_window=False)


def _large_batches(feed: Feed, masks: MaskAudit) -> Iterator[int]:
    """The rows of each step. They are the same for all, so that each mask can be held against the one before."""
    model, rows = feed.model, 0
    for _ in range(MOST_STEPS):
        by_row = [
            index for index in masks.lacking() if 0 not in model.noise[index].shared_axes(model.row_shapes[index])
        ]
        if not by_row:
            return
        wanted = max(2 * (ENOUGH - masks.layers[index].drawn) // model.widths[index + 1] for index in by_row)
        rows = rows or max(FEWEST_ROWS, min(max(256, wanted), STEP_VALUES // sum(model.widths)) // len(feed.members))
        yield rows


def _small_batches(model: Model, masks: MaskAudit) -> Iterator[int]:
    """The rows of each step. The steps end when no more draws show."""
    steps = min(MOST_SMALL_STEPS, SMALL_STEP_VALUES // (model.parameters + FEWEST_ROWS * sum(model.widths)))
    drawn = 0
    for _ in range(0, steps, STEPS_AT_A_TIME):
        before, drawn = drawn, sum(masks.layers[index].drawn for index in masks.lacking_in_place())
        if drawn in (0, before):
            return
        yield from [FEWEST_ROWS] * STEPS_AT_A_TIME


def draws_alone(host: Host, model: Model, index: int, seed: int) -> Iterator[list[Event]]:
    """The steps of a network that is this layer on a wide input, for one that shows few draws in its place."""
    layer, shape = model.noise[index].replace(name="", inputs=()), model.row_shapes[index]
    shared = layer.shared_axes(shape)
    free = [axis for axis in range(len(shape) + 1) if axis not in shared]
    sizes = [2 if axis in shared else 1 for axis in range(len(shape) + 1)]
    for axis in free[:2]:
        sizes[axis] = round(ALONE_DRAWS ** (1 / len(free[:2])))
    inputs, outputs = int(np.prod(sizes[1:])), model.widths[-1]
    alone = Model(
        inputs=inputs,
        parts=(Input(shape=tuple(sizes[1:])),) if shape[1:] else (),
        layers=(layer, *([Flatten()] if shape[1:] else []), Dense(units=outputs)),
        task=model.task,
        optimizer=model.optimizer.replace(groups=()),
        batch_size=sizes[0],
    )
    try:
        network = host.adapter(alone, {name: np.zeros(size, np.float32) for name, size in alone.shapes.items()}, seed)
    except NotImplementedError:
        return
    x = generator(0, Stream.CHECKS).uniform(0.5, 1.5, (sizes[0], inputs)).astype(np.float32)
    y = np.zeros(len(x), np.int64) if model.task == "multiclass" else np.zeros((len(x), outputs), np.float32)
    for _ in range(ALONE_STEPS):
        trace = network.step(Batch(x.copy(), y.copy(), np.full(len(x), 1 / len(x), np.float32)))
        if events := read_events(alone, x, layer_outputs(alone, trace.outputs)):
            yield events[0]


def events_of(model: Model, step: Step) -> Events:
    return read_events(model, step.batch.x, step.trace.outputs)


def same_draws(first: Events, second: Events) -> bool:
    pairs = ((first[index][0], second[index][0]) for index in first.keys() & second.keys())
    return not any(((one.happened ^ other.happened) & one.known & other.known).any() for one, other in pairs)


def check_other_seed(host: Host, feed: Feed, first: list[Events], other: list[Events]) -> Check:
    """Where the first seed dropped a value, the other must do so no more often than elsewhere."""
    pairs: dict[int, list[tuple[Event, Event]]] = defaultdict(list)
    for one, two in zip(first, other, strict=False):
        for index in one.keys() & two.keys():
            pairs[index].append((one[index][0], two[index][0]))
    scores = []
    for index in (index for index, layer in feed.model.noise.items() if layer.is_random):
        if (score := _likeness(pairs[index])) is None:
            # One after the other, as the two networks may share a generator.
            runs = [[events[0] for events in draws_alone(host, feed.model, index, feed.mask_seed ^ n)] for n in (4, 5)]
            score = _likeness(list(zip(*runs, strict=False)))
        if score is None:
            return skipped("seed", f"{feed.model.describe(index)} showed too few draws to test", "too_weak")
        scores.append(score)
    return judged("seed", max(scores), surprise_limit(len(scores)), *IGNORED)


def _likeness(pairs: list[tuple[Event, Event]]) -> float | None:
    """None if even the same masks would not show."""
    overlap = Overlap()
    for one, other in pairs:
        overlap = overlap.plus(one.happened, other)
    if not pairs or not overlap.could_show_a_copy(pairs[0][0].chance):
        return None
    happened, known = (
        sum(np.count_nonzero(getattr(other, part)) for _, other in pairs) for part in ("happened", "known")
    )
    return float(surprise(*overlap, happened / known))
