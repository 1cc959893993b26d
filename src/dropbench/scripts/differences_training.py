"""How two recipes differ in their loss, regularization and batches."""

from collections.abc import Iterator
from functools import partial

from dropbench.scripts import swaps, wording
from dropbench.scripts.differences import Difference, close, either, weights_differ
from dropbench.scripts.recipe import Recipe

SHUFFLE = {"torch": "the DataLoader", "keras": "fit", "mxnet": "the DataLoader or NDArrayIter"}
LAST_BATCH = {
    "kept": "keep the short last batch, and divide by its own size",
    "dropped": "drop the short last batch",
    "padded": "fill the short last batch up with the first rows",
    "weighted_as_full": "divide the short last batch's loss by the full batch size",
}


def in_loss(a: Recipe, b: Recipe) -> Iterator[Difference]:
    if a.loss and b.loss and wording.loss_text(a) != wording.loss_text(b):
        is_measurable = a.loss.row_weights == b.loss.row_weights
        yield Difference("loss", wording.loss_text, "train on {}", swaps.of_loss if is_measurable else None)
    is_weighted = any(recipe.loss and (recipe.loss.class_weights or recipe.loss.row_weights) for recipe in (a, b))
    both_sum = all(close(recipe.scale, recipe.batches.size) for recipe in (a, b))
    if a.scale and b.scale and not both_sum and not close(a.scale, b.scale, 0.2 if is_weighted else 0.01):
        yield Difference("reduction", wording.scale_text, "make the loss {}", swaps.of_recipe("scale"))


def in_regularization(a: Recipe, b: Recipe) -> Iterator[Difference]:
    if weights_differ(a, b, decays := ("l2", "l1", "weight_decay")):
        edit = "use {}" if any(map(wording.decay_text, a.weights)) else "remove the decay"
        if l2 := max(weight.l2 for weight in a.weights):
            how = {"torch": f"weight_decay={l2:g} in Adam or SGD", "keras": f"L2({l2 / 2:g})", "mxnet": f"wd={l2:g}"}
            edit += f", which is {how[b.framework]}"
        text = partial(wording.by_role, text=wording.decay_text)
        yield Difference("weight decay", text, edit, swaps.of_weights(*decays))
    if weights_differ(a, b, limits := ("max_norm", "max_norm_reversed", "constraint")):
        swap = None if any(weight.constraint for weight in (*a.weights, *b.weights)) else swaps.of_weights(*limits)
        text = partial(wording.by_role, text=wording.limit_text)
        yield Difference("limit on the weights", text, "set the limits to {}", swap)
    if a.changed_elsewhere != b.changed_elsewhere:
        setting = "change to the weights outside the optimizer"
        edit = "make the same changes to the weights between updates"
        yield Difference(setting, lambda each: "some" if each.changed_elsewhere else "none", edit, None)


def in_batches(a: Recipe, b: Recipe) -> Iterator[Difference]:
    one, other = a.batches, b.batches
    if one.size != other.size and not one.per_epoch == other.per_epoch == 1:
        swap = swaps.of_part("batches", "size", "per_epoch")
        yield Difference("batch size", lambda each: f"{each.batches.size:,}", "use batches of {} rows", swap)
    if None not in (one.shuffled, other.shuffled) and one.shuffled != other.shuffled:
        edit = f"pass shuffle={one.shuffled} to {SHUFFLE[b.framework]}"
        yield Difference("order of the rows", wording.order_text, edit, swaps.of_order)
    if one.last and other.last and one.last != other.last:
        swap = swaps.of_part("batches", "last")
        yield Difference("short last batch", wording.last_batch_text, LAST_BATCH[one.last], swap)
    yield from _in_coverage(a, b)
    if one.updates != other.updates and not (one.epochs and close(one.epochs, other.epochs)):
        yield Difference("length of training", wording.length_text, "train for {}", swaps.of_setup("epochs"))


def _in_coverage(a: Recipe, b: Recipe) -> Iterator[Difference]:
    """Augmented rows are ever new, and rows that are drawn with replacement come again within an epoch."""
    one, other = a.batches, b.batches
    if (one.rows and other.rows and one.rows != other.rows) or (one.last and other.last and one.last != other.last):
        return  # that is a difference already
    ours, theirs = dict(one.coverage), dict(other.coverage)
    shared = sorted(ours.keys() & theirs.keys())
    for count in [each for each in shared if each in (one.rows, shared[-1])]:
        fewer, more = sorted((ours[count], theirs[count]))
        if more - fewer > 0.05 * more + 3 * more**0.5:
            text = either(a, *(f"{each[count]:,} different rows in the first {count:,}" for each in (ours, theirs)))
            yield Difference("variety of the rows", text, "sample and augment the rows as the first script does", None)
            return
