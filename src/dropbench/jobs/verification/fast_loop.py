"""The tie between tracing and training. Without it, a fault that lives only in the fast loop would pass."""

from collections.abc import Iterator

import numpy as np

from dropbench.adapter import Adapter, Batch
from dropbench.execution.job import Host
from dropbench.jobs.verification.inference import sample_inputs
from dropbench.judge.findings import NOT_FINITE, Cause, Check, count_different, judged, skipped, where
from dropbench.network import Weights, copied
from dropbench.network.rounding import TINY
from dropbench.study.feed import Feed

Snapshots = dict[int, tuple[Weights, dict[str, float]]]  # after each run of steps: weights, and their squared limits


def training_runs(host: Host, network: Adapter, feed: Feed) -> Iterator[Batch]:
    """The runs of steps that training takes, with an evaluation after each epoch as in training."""
    x = sample_inputs(feed, 16)
    for chunks in feed.epochs():
        yield from chunks
        host.tick(None)
        network.predict(x.copy())


def check_fast_loop(host: Host, feed: Feed, snapshots: Snapshots) -> Check:
    """With one seed, `train` must land where the traced steps did, give or take the rounding of their updates."""
    network = feed.network(host.adapter)
    worst, steps, before = (0.0, 0.0, TINY), 0, feed.first_weights
    could_fail = False  # whether a loop that left the weights alone would have shown
    for batches in training_runs(host, network, feed):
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
                return judged("fast_loop", apart, limit, *cause, step=steps, where=where(feed.model, name))
            could_fail |= bool(np.linalg.norm(array - feed.first_weights[name]) > 2 * limit)
            worst = max(worst, (apart / limit, apart, limit))
        could_fail |= not any(count_different(traced[name], feed.first_weights[name]) for name in traced)
        before = held
        if steps >= max(snapshots):
            break
    if not could_fail:
        return skipped(
            "fast_loop", "the weights moved by less than their rounding, so there was nothing to compare", "too_weak"
        )
    return judged("fast_loop", *worst[1:])


def _parting(feed: Feed, batches: Batch, steps: int, moved: bool) -> Cause:
    fix = "make train() take the steps of step()"
    short = batches.x.shape[-2] < feed.model.batch_size
    if short and not moved:
        return Cause("this adapter's fast loop drops a short last batch", fix, "fast_loop_drops_short_batch")
    earlier = steps - len(batches.x)
    when = f"in steps {earlier + 1} to {steps}"
    if short:
        when = "on a short last batch"
    elif earlier == feed.model.steps_per_epoch:
        when = "just after the first evaluation"
    return Cause(f"this adapter's fast loop parts from its traced steps {when}", fix, "fast_loop_differs")
