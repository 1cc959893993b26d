"""Every check, put together: the job that verifies one variant, and what is checked on each trained network."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dropbench.adapter import Adapter, Batch, each_step
from dropbench.checks.diagnosis import NOT_FINITE, with_root_causes
from dropbench.checks.inference import check_inference, check_same_outputs, sample_inputs
from dropbench.checks.masks import ENOUGH, MaskAudit, read_masks, surprise, surprise_limit
from dropbench.checks.shadow import Observed, copied, declared, judge_for, layer_outputs, observe
from dropbench.checks.verdicts import Check, count_different, judged, layer_name
from dropbench.checks.watch import WINDOW, Watch
from dropbench.dataset import Dataset
from dropbench.experiment import Recipe
from dropbench.feed import Feed, Member, Stream, generator
from dropbench.host import Host
from dropbench.reference.conventions import CONVENTIONS, DECLARABLE
from dropbench.reference.rounding import TINY
from dropbench.spec import Weights, is_matrix

EPOCHS = 3
EPOCH_STEPS, LARGE_EPOCH_STEPS = 12, 4  # at most, in a probe; the second past LARGE weights
LARGE = 500_000
STACK = 3
Snapshots = dict[int, tuple[Weights, dict[str, float]]]  # after each run of steps: weights, and their squared limits


def shortened(feed: Feed, models: int) -> Feed:
    """A few short epochs that still have an odd last batch, unequal folds and the whole schedule."""
    recipe, model, member = feed.recipe, feed.model, feed.members[0]
    most = EPOCH_STEPS if model.parameters <= LARGE else LARGE_EPOCH_STEPS
    size = recipe.training.batch_size
    rows = min(len(member.train), (most - 1) * size + size // 2 + 1)
    epochs = -(-EPOCHS * most // min(most, model.steps_per_epoch))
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


def verify(
    host: Host, data: Dataset, recipe: Recipe, member: Member, seed: int, stack: bool = False, full: bool = False
) -> dict[str, Any]:
    subject = "stack" if stack else "single"
    feed = Feed(recipe, data, [member], seed)
    feed = feed if full and not stack else shortened(feed, STACK if stack else 1)
    try:
        network = host.adapter(feed.model, feed.first_weights(), feed.mask_seed)
    except NotImplementedError as error:
        skipped = Check(
            check="job", status="skipped", subject=subject, cause=f"the adapter does not support it: {error}"
        )
        return {"checks": [skipped.model_dump()]}
    watch = Watch(judge_for(host.adapter, feed.model))
    checks = [_check_first_weights(network, feed)]
    if all(np.shape(network.weights().get(name, ())) == array.shape for name, array in feed.first_weights().items()):
        with np.errstate(all="ignore"):
            checks += _all_checks(host, network, feed, watch)
    return {"checks": _labelled(host, feed, checks, subject), "ratios": np.array(watch.ratios, np.float32)}


def check_trained(host: Host, network: Adapter, feed: Feed) -> list[dict[str, Any]]:
    """Inference identity, then one more traced step, which shows a fault that began late. It changes the weights."""
    inference = check_inference(host, network, feed)
    watch, model = Watch(judge_for(host.adapter, feed.model), from_start=False), feed.model
    batch = next(each_step(next(iter(next(feed.epochs())))))
    with np.errstate(all="ignore"):
        steps = feed.recipe.training.epochs * model.steps_per_epoch
        watch.add(observe(network, model, steps, batch, copied(network.weights())))
        return _labelled(host, feed, with_root_causes(watch.checks() + inference), "trained")


def _labelled(host: Host, feed: Feed, checks: list[Check], subject: str) -> list[dict[str, Any]]:
    """What holds only under a declared convention is not a plain pass."""
    for name in declared(host.adapter, feed.model):
        as_declared = {"status": "convention", "cause": f"this adapter {CONVENTIONS[name].does}"}
        checks = [c.replace(**as_declared) if (c.check, c.status) == (DECLARABLE[name], "pass") else c for c in checks]
    return [check.replace(subject=subject).model_dump() for check in checks]


def _all_checks(host: Host, network: Adapter, feed: Feed, watch: Watch) -> list[Check]:
    snapshots: Snapshots = {}
    weights, steps = copied(network.weights()), 0
    first: list[Observed] = []
    for batches, ends_epoch in _runs(host, network, feed):
        for batch in each_step(batches):
            step = observe(network, feed.model, steps, batch, weights)
            watch.add(step)
            first += [step][: max(0, 3 - len(first))]
            weights, steps = step.after, steps + 1
            host.tick(steps / (feed.recipe.training.epochs * feed.model.steps_per_epoch))
        if steps <= WINDOW or (ends_epoch and steps // feed.model.steps_per_epoch == feed.recipe.training.epochs):
            snapshots[steps] = weights, dict(watch.squared_update_limits)
        if watch.seen_enough:
            break
    _draw_more_masks(network, feed, watch.masks)
    inference = check_inference(host, network, feed)
    shared, other_seed = _check_shared_weights(host, feed, first)
    if inference[0].status == "pass":
        inference[0] = shared
    fast_loop = _check_fast_loop(host, feed, snapshots)
    seed = [other_seed] if other_seed else []
    if fast_loop.status == "fail" and watch.masks.rates and not _masks_repeat(host, feed, first):
        cause = {"cause": "this adapter's seed does not fix its masks", "fix": "seed the generator that dropout uses"}
        seed, fast_loop = [judged("seed", 1, 0, **cause)], fast_loop.replace(**cause)
    return with_root_causes([*watch.checks(), *seed, *inference, fast_loop])


def _runs(host: Host, network: Adapter, feed: Feed) -> Iterator[tuple[Batch, bool]]:
    """The runs of steps that training takes, with an evaluation after each epoch as in training."""
    x = sample_inputs(feed)[..., :16, :]
    for chunks in feed.epochs():
        steps = 0
        for batches in chunks:
            steps += len(batches.x)
            yield batches, steps == feed.model.steps_per_epoch
        host.tick(None)
        network.predict(x.copy())


def _check_first_weights(network: Adapter, feed: Feed) -> Check:
    held = network.weights()
    for name, given in feed.first_weights().items():
        if different := count_different(held.get(name), given):
            cause = "this adapter does not start from the weights that it is given", "copy them into the layers"
            if is_matrix(name) and not count_different(held.get(name), given.swapaxes(-1, -2)):
                cause = "this adapter reports a matrix transposed", "give matrices as (inputs, units)"
            elif np.shape(held.get(name, ())) != given.shape:
                cause = f"this adapter's weights() has no {name} of shape {given.shape}", "follow model.shapes"
            index, role = name.split(".")
            return judged("first_weights", different, 0, *cause, where=f"{layer_name(feed.model, int(index))} {role}")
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


def _check_shared_weights(host: Host, feed: Feed, first: list[Observed]) -> tuple[Check, Check | None]:
    """Build a network from weights that every framework gets, none of them at its default, and from another seed."""
    model, random = feed.model, generator(feed.seed, Stream.CHECKS)
    weights = {
        name: array if is_matrix(name) else array + random.uniform(-0.5, 0.5, array.shape).astype(np.float32)
        for name, array in feed.first_weights().items()
    }
    network, x = host.adapter(model, copied(weights), feed.mask_seed ^ 1), sample_inputs(feed)
    outputs = layer_outputs(model, network.forward(x.copy()))
    same_outputs = check_same_outputs(judge_for(host.adapter, model), weights, x, outputs)
    if not MaskAudit(model).rates or len(feed.members) > 1:
        return same_outputs, None
    counts: dict[int, Any] = {}
    for step in first:
        masks = read_masks(model, step.batch.x, observe(network, model, 0, step.batch, weights).trace.outputs)
        for index, (earlier, _) in read_masks(model, step.batch.x, step.trace.outputs).items():
            dropped, known = masks[index]
            found = [np.count_nonzero(each) for each in (earlier & dropped, earlier & known, dropped, known)]
            counts[index] = counts.get(index, 0) + np.array(found)
    scores = [float(surprise(both, seen, dropped / max(1, known))) for both, seen, dropped, known in counts.values()]
    if not any(seen for _, seen, _, _ in counts.values()):
        return same_outputs, Check(
            check="seed", status="skipped", cause="no dropped value could be seen in the first steps"
        )
    cause = "this adapter draws the same masks whatever the seed", "seed dropout's generator with the seed given"
    return same_outputs, judged("seed", max(scores), surprise_limit(len(scores)), *cause)


def _masks_repeat(host: Host, feed: Feed, first: list[Observed]) -> bool:
    network = host.adapter(feed.model, feed.first_weights(), feed.mask_seed)
    step = first[0]
    again = observe(network, feed.model, 0, step.batch, step.before)
    one, other = (read_masks(feed.model, step.batch.x, each.trace.outputs) for each in (step, again))
    return not any(((one[index][0] ^ other[index][0]) & one[index][1] & other[index][1]).any() for index in one)


def _check_fast_loop(host: Host, feed: Feed, snapshots: Snapshots) -> Check:
    """With one seed, `train` must land where the traced steps did, give or take the rounding of their updates."""
    network = host.adapter(feed.model, feed.first_weights(), feed.mask_seed)
    worst, steps, before = (0.0, 0.0, TINY), 0, feed.first_weights()
    for batches, _ in _runs(host, network, feed):
        network.train(batches)
        steps += len(batches.x)
        if steps not in snapshots:
            continue
        traced, squared_limits = snapshots[steps]
        held = copied(network.weights())
        for name, array in traced.items():
            apart, limit = float(np.linalg.norm(held[name] - array)), squared_limits.get(name, 0.0) ** 0.5 + TINY
            if not np.isfinite(array).all():
                return judged("fast_loop", np.nan, limit, *NOT_FINITE, step=steps)
            if not apart <= limit:
                cause = _parting(feed, batches, steps, moved=any(count_different(held[n], before[n]) for n in held))
                index, role = name.split(".")
                where = f"{layer_name(feed.model, int(index))} {role}"
                return judged(
                    "fast_loop", apart, limit, cause, "make train() take the steps of step()", step=steps, where=where
                )
            worst = max(worst, (apart / limit, apart, limit))
        before = held
        if steps == max(snapshots):
            break
    return judged("fast_loop", *worst[1:])


def _parting(feed: Feed, batches: Batch, steps: int, moved: bool) -> str:
    short = batches.x.shape[-2] < feed.model.batch_size
    if short and not moved:
        return "this adapter's fast loop drops a short last batch"
    earlier = steps - len(batches.x)
    when = f"in steps {earlier + 1} to {steps}"
    if short:
        when = "on a short last batch"
    elif earlier == feed.model.steps_per_epoch:
        when = "just after the first evaluation"
    return f"this adapter's fast loop parts from its traced steps {when}"
