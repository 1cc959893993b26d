"""Every check, put together: the job that verifies one variant, and what is checked on each trained network."""

import math
from typing import Any

import numpy as np

from dropbench.adapter import Adapter, Batch, each_step
from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen
from dropbench.jobs.verification.fast_loop import Snapshots, check_fast_loop, training_runs
from dropbench.jobs.verification.inference import check_inference, check_same_outputs, sample_inputs
from dropbench.jobs.verification.seed import NOT_FIXED, check_other_seed, masks_repeat
from dropbench.judge.conventions import CONVENTIONS, DECLARABLE
from dropbench.judge.diagnosis import with_root_causes
from dropbench.judge.findings import Check, count_different, judged, skipped, weight_name
from dropbench.judge.masks import ENOUGH, MaskAudit
from dropbench.judge.shadow import Observed, declared, layer_outputs, observe
from dropbench.judge.watch import WINDOW, Watch
from dropbench.network import Array, Model, Weights, copied, is_matrix
from dropbench.study.data import Dataset
from dropbench.study.experiment import Recipe
from dropbench.study.feed import Feed, Member, Stream, generator

EPOCHS = 3
STACK = 3
SEED_STEPS = 3


def short_steps(model: Model) -> int:
    """The least that the short form shadows."""
    return EPOCHS * (12 if model.parameters <= 500_000 else 4)


def shortened(feed: Feed, models: int) -> Feed:
    """A few short epochs that still have an odd last batch, unequal folds and the whole schedule."""
    recipe, model, member = feed.recipe, feed.model, feed.members[0]
    most = short_steps(model) // EPOCHS
    size = recipe.training.batch_size
    rows = min(len(member.train), (most - 1) * size + size // 2 + 1)
    epochs = math.ceil(short_steps(model) / min(most, model.steps_per_epoch))
    optimizer = recipe.optimizer
    if schedule := optimizer.schedule:
        optimizer = optimizer.replace(schedule=schedule.replace(epochs=min(schedule.epochs, epochs / 2)))
    recipe = recipe.replace(optimizer=optimizer, training=recipe.training.replace(epochs=epochs))
    uneven = (rows - 1) % size and not model.has("batch_norm")
    members = []
    for repeat in range(models):
        chosen = generator(feed.seed, Stream.CHECKS, repeat).choice(member.train, rows, replace=False)
        members.append(member.replace(repeat=repeat, train=np.sort(chosen)[int(repeat == 1 and bool(uneven)) :]))
    return Feed(recipe, feed.data, members, feed.seed)


class Verified(Frozen):
    checks: list[Check]
    ratios: Array  # for each step and quantity, the worst error over its limit


class Verify(Job[Verified]):
    recipe: Recipe
    member: Member
    seed: int
    stack: bool = False
    full: bool = False

    def run(self, host: Host) -> Verified:
        found = verify(host, host.data, self.recipe, self.member, self.seed, self.stack, self.full)
        return Verified(checks=found["checks"], ratios=found.get("ratios", np.empty((0, 5))))


def verify(
    host: Host, data: Dataset, recipe: Recipe, member: Member, seed: int, stack: bool = False, full: bool = False
) -> dict[str, Any]:
    subject = "stack" if stack else "single"
    feed = Feed(recipe, data, [member], seed)
    feed = feed if full and not stack else shortened(feed, STACK if stack else 1)
    try:
        network = feed.network(host.adapter)
    except NotImplementedError as error:
        unsupported = skipped("job", f"the adapter does not support it: {error}")
        return {"checks": _labelled(host, feed, [unsupported], subject)}
    watch, held = Watch(host, feed.model), network.weights()
    checks = [_check_first_weights(held, feed)]
    if all(np.shape(held.get(name, ())) == array.shape for name, array in feed.first_weights.items()):
        with np.errstate(all="ignore"):
            checks += _all_checks(host, network, feed, watch)
    return {"checks": _labelled(host, feed, checks, subject), "ratios": np.array(watch.ratios, np.float32)}


def check_trained(host: Host, network: Adapter, feed: Feed) -> list[dict[str, Any]]:
    """Inference identity, then one more traced step, which shows a fault that began late. It changes the weights."""
    inference = check_inference(host, network, feed)
    watch = Watch(host, feed.model, from_start=False)
    batch = next(each_step(next(iter(next(feed.epochs())))))
    with np.errstate(all="ignore"):
        watch.add(observe(network, feed.model, feed.steps, batch, copied(network.weights())))
        return _labelled(host, feed, with_root_causes(watch.checks() + inference), "trained")


def _labelled(host: Host, feed: Feed, checks: list[Check], subject: str) -> list[dict[str, Any]]:
    """What holds only under a declared convention is not a plain pass."""
    for name in declared(host.adapter, feed.model):
        as_declared = {"status": "convention", "cause": f"this adapter {CONVENTIONS[name].does}"}
        checks = [c.replace(**as_declared) if (c.check, c.status) == (DECLARABLE[name], "pass") else c for c in checks]
    return [check.replace(subject=subject).model_dump() for check in checks]


def _all_checks(host: Host, network: Adapter, feed: Feed, watch: Watch) -> list[Check]:
    first, snapshots = _shadow(host, network, feed, watch)
    _draw_more_masks(network, feed, watch.masks)
    inference = check_inference(host, network, feed)
    # Another network, on another seed and on weights that every framework gets.
    weights, x = _unusual_weights(feed), sample_inputs(feed)
    other = host.adapter(feed.model, copied(weights), feed.mask_seed ^ 1)
    if inference[0].status == "pass":
        outputs = layer_outputs(feed.model, other.forward(x.copy()))
        inference[0] = check_same_outputs(host, feed.model, weights, x, outputs)
    seed = [check_other_seed(other, feed.model, first)] if watch.masks.rates and len(feed.members) == 1 else []
    fast_loop = check_fast_loop(host, feed, snapshots)
    if fast_loop.status == "fail" and not masks_repeat(feed.network(host.adapter), feed.model, first[0]):
        seed, fast_loop = [judged("seed", 1, 0, *NOT_FIXED)], fast_loop.replace(cause=NOT_FIXED[0], fix=NOT_FIXED[1])
    return with_root_causes([*watch.checks(), *seed, *inference, fast_loop])


def _shadow(host: Host, network: Adapter, feed: Feed, watch: Watch) -> tuple[list[Observed], Snapshots]:
    """Take traced steps under `watch`. Gives the first few, and where the fast loop must land."""
    first: list[Observed] = []
    snapshots: Snapshots = {}
    weights, steps = copied(network.weights()), 0
    for batches in training_runs(host, network, feed):
        for batch in each_step(batches):
            watch.add(step := observe(network, feed.model, steps, batch, weights))
            if steps < SEED_STEPS:
                first.append(step)
            weights, steps = step.after, steps + 1
            host.tick(steps / feed.steps)
        if steps <= WINDOW or steps == feed.steps:
            snapshots[steps] = weights, dict(watch.squared_update_limits)
        if watch.seen_enough:
            break
    return first, snapshots


def _unusual_weights(feed: Feed) -> Weights:
    """The first weights, with no bias or statistic at its default."""
    random = generator(feed.seed, Stream.CHECKS)
    return {
        name: array if is_matrix(name) else array + random.uniform(-0.5, 0.5, array.shape).astype(np.float32)
        for name, array in feed.first_weights.items()
    }


def _check_first_weights(held: Weights, feed: Feed) -> Check:
    for name, given in feed.first_weights.items():
        if different := count_different(held.get(name), given):
            cause = "this adapter does not start from the weights that it is given", "copy them into the layers"
            if is_matrix(name) and not count_different(held.get(name), given.swapaxes(-1, -2)):
                cause = "this adapter reports a matrix transposed", "give matrices as (inputs, units)"
            elif np.shape(held.get(name, ())) != given.shape:
                cause = f"this adapter's weights() has no {name} of shape {given.shape}", "follow model.shapes"
            return judged("first_weights", different, 0, *cause, where=weight_name(feed.model, name))
    return judged("first_weights", 0, 0)


def _draw_more_masks(network: Adapter, feed: Feed, masks: MaskAudit) -> None:
    """Take steps on large batches until each layer's rate is known to 0.01."""
    random, widths = generator(feed.seed, Stream.CHECKS), feed.model.widths
    for _ in range(8):
        rows = max((2 * (ENOUGH - masks.drawn(index)) // widths[index] for index in masks.rates), default=0)
        if rows <= 0:
            return
        rows = max(256, min(rows, 4_000_000 // sum(widths)) // len(feed.members))
        batch = feed.batch(np.stack([random.choice(member.train, rows) for member in feed.members]))
        masks.add(batch.x, network.step(Batch(*map(np.copy, batch))).outputs, count_only=True)
