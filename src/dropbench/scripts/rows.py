"""The rows that a model trains on and is scored on. Only their fingerprints are kept, but for `compare`."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from dropbench.network import Array
from dropbench.scripts import places
from dropbench.scripts.loss_fits import Fit
from dropbench.scripts.losses import GOALS, Loss, classes_of, row_scores
from dropbench.scripts.records import Learner, Pass, Scoring, Site

SOME_ROWS, SOME_CELLS = 512, 2_000_000  # kept to measure the data's scale
NOTED_STEPS, MOST_NOTED_STEPS, NOTED_CELLS = 2000, 30_000, 1_000_000_000
GATHERED_ROWS, GATHERED_CELLS = 30_000, 16_000_000


@lru_cache(maxsize=8)
def _multipliers(width: int) -> Array:
    return np.random.default_rng(0).integers(0, 2**63, width, dtype=np.uint64) * 2 + 1


def fingerprints(x: Array) -> Array:
    """Whole numbers, as a sum of floats would depend on a row's place in its batch."""
    return np.einsum("rc,c->r", x.view(np.uint32), _multipliers(x.shape[1]))


def note(made: Pass, x: Array, keep: bool) -> None:
    if x.dtype.kind not in "fiub":
        return
    learner, flat = made.learner, np.ascontiguousarray(x.reshape(len(x), -1), np.float32)
    made.prints = fingerprints(flat)
    learner.cells += flat.size
    is_early = made.site.unreached * len(flat) <= SOME_ROWS + len(flat) and made.site.unreached * flat.size < SOME_CELLS
    if made.close or is_early or (keep and made.site.unreached * flat.size < GATHERED_CELLS):
        made.x = flat
    if made.batch and learner.label_index is not None and learner.label_index < len(made.batch.items):
        made.labels = learner.framework.array(made.batch.items[learner.label_index])
    if not made.close and made.batch:
        made.batch = made.batch._replace(items=[])


def as_labels(array: Array, rows: int, task: str) -> Array | None:
    """Class numbers for several classes, and else a table."""
    if not rows or array.dtype.kind not in "fiub" or array.size % rows or (array.ndim and len(array) != rows):
        return None
    table = array.reshape(rows, -1).astype(np.float32)
    if task == "multiclass":
        return table.argmax(1) if table.shape[1] > 1 else table[:, 0].astype(np.int64)
    return table.round() if task == "binary" else table


def labelled(made: Pass, fit: Fit) -> None:
    """Take the labels from the loss, and find them in the batch, so that later steps need no close look."""
    learner, task = made.learner, fit.loss.task
    if not learner.gathering or len(fit.targets) != made.rows:
        return
    own = made.labels = classes_of(fit.targets) if task == "multiclass" else as_labels(fit.targets, made.rows, task)
    assert own is not None
    if not learner.gathered:
        learner.label_pool = list(_held_arrays(learner))
    for index, item in enumerate(made.batch.items if made.batch else ()):
        labels = as_labels(learner.framework.array(item), made.rows, task)
        if learner.label_index is None and labels is not None and np.array_equal(labels, own):
            learner.label_index = index


def _held_arrays(learner: Learner) -> Iterator[Array]:
    """The labels of the rows that the script scores later are among these."""
    held: dict[int, Any] = {}
    for frame in places.users_frames():
        for value in (*frame.f_locals.values(), *frame.f_globals.values()):
            inside = list(value.values()) if isinstance(value, dict) else value
            for each in inside[:8] if isinstance(inside, list | tuple) else [value]:
                shape = () if isinstance(each, type) else getattr(type(each), "shape", ()) and each.shape
                if 1 <= len(shape or ()) <= 2 and None not in tuple(shape) and np.prod(shape) <= 2_000_000:
                    held[id(each)] = each
    for each in held.values():
        is_frameworks = type(each).__module__.partition(".")[0] in ("torch", "tensorflow", "mxnet")
        if is_frameworks or hasattr(each, "__array__"):
            yield learner.framework.array(each) if is_frameworks else np.array(each)


def trained_on(learner: Learner) -> None:
    """An update has followed the passes that were waiting for one."""
    waiting, learner.waiting = learner.waiting, []
    noted = [made for made in waiting if made.prints is not None]
    if not noted or not learner.noting:
        return
    learner.steps.append(np.concatenate([made.prints for made in noted]))
    for made in noted:
        if made.batch and made.batch.source:
            learner.source = learner.source or made.batch.source
            learner.furthest = max(learner.furthest, made.batch.position)
    inputs = [made.x for made in noted if made.x is not None]
    _add_some(learner.some_rows, inputs, at_most=8 * SOME_ROWS)
    if learner.gathering:
        _gather(learner, noted)
    if len(learner.steps) % NOTED_STEPS == 0:
        prints = np.concatenate(learner.steps)
        learner.noting = len(np.unique(prints)) > 0.6 * len(prints) and len(learner.steps) < MOST_NOTED_STEPS
    learner.noting &= learner.cells < NOTED_CELLS


def _add_some(kept: list[Array], more: list[Array], at_most: int = SOME_ROWS) -> None:
    for x in more:
        if len(kept) < at_most // 4 and (not kept or kept[0].shape[1] == x.shape[1]):
            room = min(at_most, SOME_CELLS // x.shape[1] + 1) - sum(map(len, kept))
            if room > 0:
                kept.append(x[:: -(-len(x) // room)].copy())


def _gather(learner: Learner, passes: list[Pass]) -> None:
    task = next((loss.task for loss in learner.loss.values()), "")
    inputs = [made.x for made in passes if made.x is not None]
    found = [as_labels(made.labels, made.rows, task) for made in passes if made.labels is not None]
    labels = [each for each in found if each is not None]
    if len(labels) < len(passes) or len(inputs) < len(passes) or len({x.shape[1] for x in inputs}) > 1:
        learner.gathering = learner.updates < 5  # the first steps may not tell the loss
        return
    learner.gathered.append((np.concatenate(inputs), np.concatenate(labels)))
    count = len(learner.gathered)
    rows = count * len(learner.gathered[0][0])
    if rows >= GATHERED_ROWS or rows * inputs[0].shape[1] >= GATHERED_CELLS:
        learner.gathering = False
    elif count % 8 == 0:
        prints = np.concatenate(learner.steps)
        learner.gathering = len(np.unique(prints)) > 0.75 * len(prints) or len(prints) < 256


def scored(made: Pass, neighbours: list[Pass], final: bool) -> None:
    """No backward pass has reached this one."""
    site = made.site
    if site.serves_training is None and made.step:
        site.serves_training = made.feeds or (not final and _shares_rows_with_a_step(made, neighbours))
    if made.step not in site.scorings:
        if len(site.scorings) > 2:
            site.scorings.popitem()  # the first two and the latest stay
        site.scorings[made.step] = Scoring(made.own_step)
    if made.prints is not None:
        scoring = site.scorings[made.step]
        scoring.prints.append(made.prints)
        if made.x is not None:
            _add_some(scoring.some_rows, [made.x])
        if made.x is not None and (made.output is not None or site.rescore):
            scoring.kept.append((made.x, made.output, made.labels))


def _shares_rows_with_a_step(made: Pass, neighbours: list[Pass]) -> bool:
    steps = [each.prints for each in neighbours if each.reached and each.prints is not None] + made.learner.steps[-2:]
    return made.prints is not None and any(np.array_equal(made.prints, prints) for prints in steps)


def labelled_scoring(learner: Learner, site: Site, scoring: Scoring, loss: Loss, y: Array) -> tuple[Array, ...] | None:
    """The inputs, labels and raw scores of an evaluation. `y` has the training rows' labels."""
    inputs, outputs, labels = zip(*scoring.kept, strict=True)
    x = np.concatenate(inputs)
    if site.rescore and any(each is None for each in outputs):
        outputs = tuple(map(site.rescore, np.array_split(x, -(-len(x) // SOME_ROWS))))
    output = np.concatenate([each.reshape(len(each), -1) for each in outputs if each is not None])
    candidates = learner.label_pool
    if all(each is not None for each in labels):
        candidates = [np.concatenate(labels)]
    if site.squash == "sigmoid" or (site.squash == "softmax" and loss.task == "regression"):
        kept = np.clip(output.astype(float), 1e-12, 1 - 1e-12)
        output = np.log(kept / (1 - kept)) if site.squash == "sigmoid" else np.log(kept)
    found = (as_labels(each, len(x), loss.task) for each in candidates)
    fitting = [each for each in found if each is not None and each.shape[1:] == y.shape[1:]]
    if loss.task != "regression":
        fitting = [each for each in fitting if np.isin(each, y).mean() > 0.9 and len(np.unique(each)) > 1]
    if not fitting or (loss.task != "multiclass" and output.shape[1:] != y.shape[1:]):
        return None
    # Of several arrays of this length, the wrong ones score as chance does.
    scores = [row_scores(GOALS[loss.task], loss, output, each).mean() for each in fitting]
    return x, fitting[np.nan_to_num(scores, nan=-np.inf).argmax()], output
