"""Known departures in loss and update, beside those that each layer knows. A framework may declare some."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dropbench.errors import UsageError
from dropbench.judge import departures
from dropbench.network import BatchNorm, Loss, Model, optimizers
from dropbench.network.operations.base import Mistake
from dropbench.network.reference import Formula, Reference


@dataclass(frozen=True)
class Convention:
    does: str  # completes "this adapter ..."
    fix: str
    applies: Callable[[Model], Any] = lambda model: True
    formulas: dict[str, Formula] = field(default_factory=dict)
    edit: Callable[[Model], Model] = lambda model: model

    def applied_to(self, reference: Reference) -> Reference:
        return replace(reference, model=self.edit(reference.model), **self.formulas)


def in_layers(model: Model, indexes: Iterable[int]) -> dict[str, Convention]:
    """The mistakes that these layers know, each made in all of them that can make it."""
    found: dict[str, dict[int, Mistake]] = {}
    for index in indexes:
        for mistake in model.layers[index].mistakes(model.input_shape(index)):
            found.setdefault(mistake.id, {})[index] = mistake
    conventions = {}
    for name, mistakes in found.items():
        first, others = next(iter(mistakes.values())), {index: each.instead for index, each in mistakes.items()}
        conventions[name] = Convention(first.does, first.fix, edit=partial(Model.swapped, others=others))
    return conventions


def declared(names: Iterable[str], model: Model) -> dict[str, Convention]:
    """Those of a framework's conventions that matter for this model."""
    if unknown := [name for name in names if name not in DECLARABLE]:
        raise UsageError(f"no convention {unknown[0]!r} can be declared; choose from {', '.join(DECLARABLE)}")
    norms = (index for index, layer in enumerate(model.layers) if isinstance(layer, BatchNorm) and not layer.held)
    known = applicable(IN_UPDATE, model) | in_layers(model, norms)
    return {name: known[name] for name in names if name in known}


def applicable(conventions: dict[str, Convention], model: Model) -> dict[str, Convention]:
    return {name: convention for name, convention in conventions.items() if convention.applies(model)}


def _in_optimizer(changes: Callable[[Any], dict]) -> Callable[[Model], Model]:
    return lambda model: model.with_optimizer(**changes(model.optimizer))


def _has(kind: str) -> Callable[[Model], bool]:
    return lambda model: kind in (model.task, model.optimizer.kind)


IN_LOSS = {
    "squashed_twice": Convention(
        "applies softmax or sigmoid before a loss that applies it again",
        "give the loss raw scores",
        lambda model: model.task != "regression",
        {"loss": departures.squashed_twice},
    ),
    "broadcast_targets": Convention(
        "broadcasts targets of shape (n,) against outputs of shape (n, 1)",
        "give both one shape",
        lambda model: model.task != "multiclass" and model.widths[-1] == 1 and model.loss == Loss(),
        {"loss": departures.broadcast_targets},
    ),
    "gradient_at_zero": Convention(
        "gives binary cross-entropy the gradient -y at a score of 0, as Gluon's loss does",
        "compute softrelu(score) - score * y",
        _has("binary"),
        {"loss": departures.wrong_gradient_at_zero},
    ),
    "summed_loss": Convention(
        "does not divide by the batch size",
        "take the mean over the batch",
        formulas=departures.with_shares(lambda _, batch: 1.0 * (batch.share > 0)),
    ),
    "divided_twice": Convention(
        "divides by the batch size twice",
        "divide in the loss or in the optimizer's step, not both",
        formulas=departures.with_shares(lambda _, batch: batch.share.astype(float) ** 2),
    ),
    "halved_loss": Convention(
        "halves the loss, as Gluon's L2Loss does",
        "use the whole squared error",
        formulas=departures.with_shares(lambda _, batch: batch.share / 2),
    ),
    "short_batch_weighted_as_full": Convention(
        "weights a short last batch as a full one",
        "divide by the rows that the batch really has",
        formulas=departures.with_shares(lambda model, batch: (batch.share > 0) / model.batch_size),
    ),
    "short_batch_padded": Convention(
        "pads a short last batch with repeated rows",
        "train on the rows given",
        formulas=departures.with_shares(departures.padded),
    ),
    **{
        f"{kind}_loss": Convention(
            f"uses the {kind} loss",
            "follow loss.kind",
            lambda model: model.task == "regression",
            edit=partial(Model.with_loss, kind=kind),
        )
        for kind in ("squared", "absolute", "huber")
    },
    "class_weights_ignored": Convention(
        "does not weight the classes",
        "multiply each row's loss by its class's weight",
        lambda model: model.loss.class_weights,
        edit=partial(Model.with_loss, class_weights=None),
    ),
    "class_weights_normalized": Convention(
        "divides a weighted loss by the sum of the weights, as PyTorch's CrossEntropyLoss does",
        "divide by the number of rows",
        lambda model: model.loss.class_weights,
        departures.with_shares(departures.class_weights_normalized),
    ),
    "gradients_not_cleared": Convention(
        "never clears its gradients, so each step's are added to those before",
        "clear them before each backward pass, as with zero_grad()",
        formulas={"accumulate": departures.never_cleared},
    ),
}
IN_UPDATE = {
    "optimizer_divides": Convention(
        "divides the gradient by the batch size again in the optimizer, as Gluon's step(n) does",
        "divide in the loss or in the optimizer's step, not both",
        formulas={"rescale": lambda gradient, rows: gradient / rows},
    ),
    "optimizer_sums": Convention(
        "updates with the sum of the rows' gradients, not their mean",
        "divide by the batch size",
        formulas={"rescale": lambda gradient, rows: gradient * rows},
    ),
    "clipping_ignored": Convention(
        "does not clip the gradients",
        "clip them between the backward pass and the update",
        lambda model: model.optimizer.clip_value or model.optimizer.clip_norm,
        edit=_in_optimizer(lambda _: {"clip_value": None, "clip_norm": None}),
    ),
    "clipped_one_by_one": Convention(
        "clips each gradient's norm by itself, as Keras' clipnorm does",
        "clip the norm of all together, as with global_clipnorm",
        lambda model: model.optimizer.clip_norm,
        {"clipped": departures.clipped_one_by_one},
    ),
    "clip_norm_epsilon": Convention(
        "adds 1e-6 to the gradients' norm when it clips, as PyTorch does",
        "declare the convention clip_norm_epsilon",
        lambda model: model.optimizer.clip_norm,
        {"clipped": departures.clip_norm_epsilon},
    ),
    "groups_ignored": Convention(
        "trains all layers with the same settings",
        "follow model.groups",
        lambda model: model.optimizer.groups,
        edit=_in_optimizer(lambda _: {"groups": ()}),
    ),
    "momentum_rate_outside": Convention(
        "keeps the learning rate outside the velocity, as PyTorch does, which differs under a schedule",
        "rescale the velocity by old rate / new rate, or declare the convention momentum_rate_outside",
        lambda model: model.optimizer.momentum and model.optimizer.schedule,
        {"sgd": departures.rate_outside},
    ),
    "other_nesterov": Convention(
        "has Nesterov momentum switched the other way",
        "follow optimizer.nesterov",
        lambda model: model.optimizer.momentum,
        edit=_in_optimizer(lambda optimizer: {"nesterov": not optimizer.nesterov}),
    ),
    "adam_epsilon_after": Convention(
        "adds Adam's epsilon after bias correction, as PyTorch does",
        "divide epsilon by sqrt(1 - beta2^t) at each step, or declare the convention adam_epsilon_after",
        _has("adam"),
        {"adam": departures.epsilon_outside},
    ),
    "adam_uncorrected": Convention(
        "leaves out Adam's bias correction",
        "multiply the rate by sqrt(1 - beta2^t) / (1 - beta1^t)",
        _has("adam"),
        {"adam": departures.adam_uncorrected},
    ),
    "rmsprop_epsilon_outside": Convention(
        "adds RMSprop's epsilon outside the root, as PyTorch does",
        "declare the convention rmsprop_epsilon_outside",
        _has("rmsprop"),
        {"rmsprop": departures.epsilon_outside},
    ),
    "other_decay": Convention(
        "swaps coupled decay (L2 in the gradient) and decoupled decay",
        "l2 goes into the gradient; weight_decay shrinks the weights directly",
        lambda model: model.optimizer.l2 or model.optimizer.weight_decay,
        edit=_in_optimizer(lambda optimizer: {"l2": optimizer.weight_decay, "weight_decay": optimizer.l2}),
    ),
    "decay_on_biases": Convention(
        "decays biases and batch norm's weights too",
        "decay matrices and kernels alone",
        lambda model: model.optimizer.l2 or model.optimizer.weight_decay,
        {"decays": lambda _: True},
    ),
    "doubled_l2": Convention(
        "doubles the L2 factor, as Keras' L2(l) does",
        "pass l2 / 2",
        lambda model: model.optimizer.l2,
        edit=_in_optimizer(lambda optimizer: {"l2": 2 * optimizer.l2}),
    ),
    "max_norm_other_axis": Convention(
        "takes max-norm over the wrong axis",
        "limit each unit's incoming weights",
        lambda model: model.optimizer.max_norm,
        {"max_norm": lambda weight, limit: optimizers.max_norm(weight.swapaxes(-1, -2), limit).swapaxes(-1, -2)},
    ),
    "max_norm_epsilon": Convention(
        "divides by the norm plus 1e-7 in max-norm, as Keras' MaxNorm does",
        "declare the convention max_norm_epsilon",
        lambda model: model.optimizer.max_norm,
        {"max_norm": departures.max_norm_epsilon},
    ),
    "schedule_early": Convention(
        "runs the schedule one step early, as when counting from 1 like MXNet",
        "give the first update the full rate",
        lambda model: model.optimizer.schedule,
        departures.scheduled(1),
    ),
    "schedule_late": Convention(
        "runs the schedule one step late",
        "advance it after every update",
        lambda model: model.optimizer.schedule,
        departures.scheduled(-1),
    ),
    "schedule_ignored": Convention(
        "keeps the learning rate constant",
        "advance the schedule after every update",
        lambda model: model.optimizer.schedule,
        edit=_in_optimizer(lambda _: {"schedule": None}),
    ),
}


# What frameworks do by design, and the check that each one changes. The others are mistakes.
DECLARABLE = {
    "unbiased_running_variance": "running_statistics",
    "momentum_rate_outside": "updates",
    "adam_epsilon_after": "updates",
    "rmsprop_epsilon_outside": "updates",
    "max_norm_epsilon": "updates",
    "decay_on_biases": "updates",
    "schedule_early": "updates",
    "clip_norm_epsilon": "updates",
}
