"""Known departures from the spec. An adapter may declare one by name, and the diagnosis tries them all."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from dropbench.judge import departures
from dropbench.network import Model, layers, optimizers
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


def _in_layers(kind: str, changes: Callable[[Any], dict]) -> Callable[[Model], Model]:
    return lambda model: model.replace(
        layers=tuple(layer.replace(**changes(layer)) if layer.kind == kind else layer for layer in model.layers)
    )


def _in_optimizer(changes: Callable[[Any], dict]) -> Callable[[Model], Model]:
    return lambda model: model.with_optimizer(**changes(model.optimizer))


def _has(kind: str) -> Callable[[Model], bool]:
    return lambda model: model.has(kind) or kind in (model.task, model.optimizer.kind)


CONVENTIONS = {
    "dropout_off": Convention(
        "trains with dropout off",
        "switch to training mode before every step, also after an evaluation",
        _has("dropout"),
        edit=_in_layers("dropout", lambda _: {"rate": 0.0}),
    ),
    "keep_probability": Convention(
        "takes the keep probability for the drop rate",
        "pass the share to drop",
        _has("dropout"),
        edit=_in_layers("dropout", lambda layer: {"rate": 1 - layer.rate}),
    ),
    "dropout_unscaled": Convention(
        "does not scale the values that dropout keeps",
        "multiply them by 1 / (1 - rate)",
        _has("dropout"),
        departures.dropout(lambda kept, _: kept, lambda kept, _: kept),
    ),
    "backward_without_mask": Convention(
        "does not apply dropout's mask in the backward pass",
        "multiply the gradient by the forward pass's mask and scale",
        _has("dropout"),
        departures.dropout(departures.inverted, lambda *_: 1.0),
    ),
    "backward_without_scale": Convention(
        "does not scale dropout's gradient",
        "multiply the gradient by 1 / (1 - rate) too",
        _has("dropout"),
        departures.dropout(departures.inverted, lambda kept, _: kept),
    ),
    "mask_not_shared": Convention(
        "does not share the mask along the axis that the spec names",
        "set noise_shape, axes or Dropout1d",
        _has("dropout"),
        edit=_in_layers("dropout", lambda _: {"shared_along": None}),
    ),
    "transposed_matrix": Convention(
        "uses a square matrix transposed",
        "weights come as (inputs, units); PyTorch and MXNet store (units, inputs)",
        formulas={"dense": departures.transposed},
    ),
    "tanh_gelu": Convention(
        "approximates GELU with tanh", "use the exact form", _has("gelu"), {"activation": departures.tanh_gelu}
    ),
    "batch_norm_momentum_reversed": Convention(
        "gives batch norm's momentum to the new value",
        "pass 1 - momentum",
        _has("batch_norm"),
        edit=_in_layers("batch_norm", lambda layer: {"momentum": 1 - layer.momentum}),
    ),
    "unbiased_running_variance": Convention(
        "keeps an unbiased running variance, as PyTorch does",
        "declare the convention unbiased_running_variance",
        _has("batch_norm"),
        {"running_statistics": departures.unbiased_variance},
    ),
    "batch_norm_scale_ignored": Convention(
        "ignores batch norm's stored scale (gamma)",
        "turn fix_gamma off",
        _has("batch_norm"),
        {"batch_norm": departures.scale_ignored},
    ),
    "batch_norm_mode_reversed": Convention(
        "runs batch norm in the wrong mode",
        "use the batch's statistics in training and the running ones at inference",
        _has("batch_norm"),
        {"batch_norm": lambda layer, x, own, training: layers.batch_norm(layer, x, own, not training)},
    ),
    "squashed_twice": Convention(
        "applies softmax or sigmoid before a loss that applies it again",
        "give the loss raw scores",
        lambda model: model.task != "regression",
        {"loss": departures.squashed_twice},
    ),
    "broadcast_targets": Convention(
        "broadcasts targets of shape (n,) against outputs of shape (n, 1)",
        "give both one shape",
        lambda model: model.task != "multiclass",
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
        {"adam": departures.adam_epsilon_after},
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
        {"rmsprop": departures.rmsprop_epsilon_outside},
    ),
    "other_decay": Convention(
        "swaps coupled decay (L2 in the gradient) and decoupled decay",
        "l2 goes into the gradient; weight_decay shrinks the weights directly",
        lambda model: model.optimizer.l2 or model.optimizer.weight_decay,
        edit=_in_optimizer(lambda optimizer: {"l2": optimizer.weight_decay, "weight_decay": optimizer.l2}),
    ),
    "decay_on_biases": Convention(
        "decays biases and batch norm's weights too",
        "decay the dense matrices alone",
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
}
