"""Every check, put together: the job that verifies one variant, and what is checked on each trained network."""

import math

import numpy as np

from dropbench.adapter import Adapter, each_step
from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen
from dropbench.jobs.verification import draws
from dropbench.jobs.verification.fast_loop import Snapshots, check_fast_loop, training_runs
from dropbench.jobs.verification.inference import Inference, ScoredRows, sample_inputs
from dropbench.jobs.verification.steps import first_step, judge_for, next_step
from dropbench.judge import plan
from dropbench.judge.findings import Cause, Check, count_different, judged, skipped, where
from dropbench.judge.judge import QUANTITIES, WINDOW, Judge, with_root_causes
from dropbench.judge.shadow import Step
from dropbench.network import Array, Batch, Model, Weights, index_and_role, is_decayed, is_matrix
from dropbench.study.experiment import Recipe
from dropbench.study.feed import Feed, Member, Stream, generator

EPOCHS = 3
STACK = 3
SEED_STEPS = 3
FEW_ROWS = 4  # sums over a batch round least when it is small
MANY_ROWS = 1031  # more than a usual chunk, and no multiple of one
RUNAWAY = 1e12


def short_steps(model: Model) -> int:
    """The least that the short form shadows."""
    return EPOCHS * (12 if model.parameters <= 500_000 and model.batch_size * sum(model.widths) <= 1_000_000 else 4)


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
    may_differ = (rows - 1) % size and not model.has("batch_norm")  # a row less must leave as many steps
    members = []
    for repeat in range(models):
        chosen = generator(feed.seed, Stream.CHECKS, repeat).choice(member.train, rows, replace=False)
        train = np.sort(chosen)
        members.append(member.replace(repeat=repeat, train=train[1:] if repeat == 1 and may_differ else train))
    return Feed(recipe, feed.data, members, feed.seed)


class Verified(Frozen):
    model: Model  # for the report's diagram
    checks: list[Check]
    ratios: Array  # for each step and quantity, the worst error over its limit


class Verify(Job[Verified]):
    recipe: Recipe
    member: Member
    seed: int
    stack: bool = False
    full: bool = False

    def run(self, host: Host) -> Verified:
        feed = Feed(self.recipe, host.data, [self.member], self.seed)
        if self.stack or not self.full:
            feed = shortened(feed, STACK if self.stack else 1)
        judge = judge_for(host, feed.model)
        try:
            network = feed.network(host.adapter)
        except NotImplementedError as error:
            checks = [skipped("job", f"the adapter does not support it: {error}", "unsupported")]
        else:
            held = network.weights()
            checks = [_check_first_weights(held, feed)]
            if all(np.shape(held.get(name, ())) == array.shape for name, array in feed.first_weights.items()):
                with np.errstate(all="ignore"):
                    checks += _all_checks(host, network, feed, judge)
            checks = plan.completed(checks, [*plan.in_training(feed.model, self.stack), *plan.at_inference(feed.model)])
        subject = "stack" if self.stack else "single"
        ratios = np.array(judge.ratios, np.float32).reshape(-1, len(QUANTITIES))
        checks = [check.replace(subject=subject) for check in checks]
        return Verified(model=feed.model, checks=checks, ratios=ratios)


def check_scored(host: Host, network: Adapter, model: Model, scored: ScoredRows) -> list[Check]:
    """The predictions that a network's scores came from."""
    inference = Inference(host, model)
    if scored.kept:
        inference.show(network, *scored.kept)
    own = [check for check in inference.checks() if check.status != "skipped" or check.check == "predictions"]
    return [check.replace(subject="trained") for check in plan.completed(own, ["predictions"])]


def check_trained(host: Host, network: Adapter, feed: Feed) -> list[Check]:
    """Inference identity, then one more traced step, which shows a fault that began late. It changes the weights.

    `Verify` has proven each formula, so what cannot be judged on these weights is left out.
    """
    inference, judge = Inference(host, feed.model), judge_for(host, feed.model, optimizer=False)
    batch = next(each_step(next(iter(next(feed.epochs())))))
    # The same seed would rewind a global generator, to masks that the weights have learned from.
    inference.show_in_full(network, sample_inputs(feed), feed.mask_seed ^ 2)
    # On other rows' targets, even a network that fits its own has gradients well above rounding.
    mismatched = batch._replace(y=np.roll(batch.y, 1, axis=batch.share.ndim - 1))
    judge.add(first_step(network, feed.model, mismatched, feed.steps))
    checks = with_root_causes(judge.checks() + inference.checks())
    return [check.replace(subject="trained") for check in checks if check.status != "skipped"]


def _all_checks(host: Host, network: Adapter, feed: Feed, judge: Judge) -> list[Check]:
    model, inference = feed.model, Inference(host, feed.model)
    first, snapshots = _shadow(host, network, feed, judge)
    inference.show_in_full(network, sample_inputs(feed), feed.mask_seed ^ 2)
    large_batches = not judge.has_failed("loss")  # a loss that broadcasts takes the square of the rows
    if large_batches:
        draws.draw_more(host, network, feed, judge.masks)

    # Another network, on another seed and on weights under which every layer has work to do.
    other = host.adapter(model, _lively_weights(feed), feed.mask_seed ^ 1)
    inference.show(other, sample_inputs(feed, 1))
    inference.show(
        other, many := sample_inputs(feed, MANY_ROWS), rows=np.linspace(0, many.shape[-2] - 1, 48, dtype=int)
    )
    again = _shadow_again(other, judge, [step.batch for step in first])
    if large_batches:
        draws.draw_more(host, other, feed, judge.masks)
        if judge.masks.lacking_in_place():
            draws.draw_in_place(host, _lively_weights(feed), feed, judge.masks)
        for index in judge.masks.lacking():
            for events in draws.draws_alone(host, model, index, feed.mask_seed ^ (8 + index)):
                judge.masks.add_alone(index, events)

    drawn = [[draws.events_of(model, step) for step in steps] for steps in (first, again)]
    tests_seed = judge.masks.layers and large_batches and len(feed.members) == 1
    seed = [draws.check_other_seed(host, feed, *drawn)] if tests_seed else []
    fast_loop = check_fast_loop(host, feed, snapshots)
    if fast_loop.status == "fail":
        repeated = first_step(feed.network(host.adapter), model, first[0].batch)
        if not draws.same_draws(drawn[0][0], draws.events_of(model, repeated)):
            seed, fast_loop = [judged("seed", 1, 0, *draws.NOT_FIXED)], fast_loop.because(draws.NOT_FIXED)
    shadowed = judge.checks()
    for stale in (check for check in shadowed if (check.check, check.status) == ("mask_freshness", "fail")):
        seed = [check.because(stale.whole_cause) if check.status == "fail" else check for check in seed]
    return with_root_causes([*shadowed, *seed, *inference.checks(), fast_loop])


def _shadow(host: Host, network: Adapter, feed: Feed, judge: Judge) -> tuple[list[Step], Snapshots]:
    """Take traced steps before the judge. Gives the first few, and where the fast loop must land."""
    first: list[Step] = []
    snapshots: Snapshots = {}
    step = None
    for batches in training_runs(host, network, feed):
        for batch in each_step(batches):
            judge.add(step := next_step(network, feed.model, batch, step))
            if step.number < SEED_STEPS:
                first.append(step)
            host.tick((step.number + 1) / feed.steps)
        if step and (step.number < WINDOW or step.number + 1 == feed.steps or judge.seen_enough):
            snapshots[step.number + 1] = step.after, dict(judge.squared_update_limits)
        if judge.seen_enough:
            break
    return first, snapshots


def _shadow_again(network: Adapter, judge: Judge, batches: list[Batch]) -> list[Step]:
    """The same first batches in another network, then smaller ones for what could not yet have failed."""
    judging = not judge.failed
    if judging:
        judge.begin_again()
    steps: list[Step] = []
    for number, batch in enumerate([*batches, *map(_fewer_rows, batches)]):
        if number >= len(batches) and not judge.wanting:
            break
        step = next_step(network, judge.model, batch, steps[-1] if steps else None)
        # The spec's learning rate was not chosen for these weights.
        if not all(np.abs(array).max() < RUNAWAY for array in (*step.trace.outputs, *step.trace.gradients.values())):
            break
        steps.append(step)
        if judging:
            judge.add(step, masks=False)
    return steps[: len(batches)]


def _fewer_rows(batch: Batch) -> Batch:
    rows = (*[slice(None)] * (batch.share.ndim - 1), slice(FEW_ROWS))
    share = batch.share[rows]
    return Batch(batch.x[rows].copy(), batch.y[rows].copy(), np.full_like(share, 1 / share.shape[-1]))


def _lively_weights(feed: Feed) -> Weights:
    """Weights that every framework gets. None is at its default, signals keep their size, and any max-norm binds."""
    random, model, weights = generator(feed.seed, Stream.CHECKS), feed.model, {}
    for name, first in feed.first_weights.items():
        if is_decayed(name):
            weights[name] = random.normal(0, math.prod(model.shapes[name][:-1]) ** -0.5, first.shape)
        elif index_and_role(name)[1] in ("bias", "shift"):
            weights[name] = random.uniform(0.1, 0.5, first.shape)  # so that a narrow ReLU is not dead
        else:
            weights[name] = first + random.uniform(-0.5, 0.5, first.shape)
    limited = next(filter(is_decayed, model.trained), None)
    if limited and (limit := model.optimizer.max_norm):
        unit = weights[limited][..., 0]
        unit *= 1.5 * limit * len(feed.members) ** 0.5 / np.linalg.norm(unit)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def _check_first_weights(held: Weights, feed: Feed) -> Check:
    for name, given in feed.first_weights.items():
        if different := count_different(held.get(name), given):
            cause = Cause(
                "this adapter does not start from the weights that it is given",
                "copy them into the layers",
                "own_first_weights",
            )
            if is_matrix(name) and not count_different(held.get(name), given.swapaxes(-1, -2)):
                cause = Cause(
                    "this adapter reports a matrix transposed",
                    "give matrices as (inputs, units)",
                    "matrix_reported_transposed",
                )
            elif np.shape(held.get(name, ())) != given.shape:
                cause = Cause(
                    f"this adapter's weights() has no {name} of shape {given.shape}",
                    "follow model.shapes",
                    "wrong_shape",
                )
            return judged("first_weights", different, 0, *cause, where=where(feed.model, name))
    return judged("first_weights", 0, 0)
