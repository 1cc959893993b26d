"""The defaults that change if a ported model goes on training, as far as its file cannot pin them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from dropbench.network import BatchNorm, Model

NAMES = {"torch": "PyTorch", "keras": "Keras", "mxnet": "MXNet"}
ON_PROBABILITIES = {
    "torch": "nn.CrossEntropyLoss would apply a second softmax; train on the scores before it, or give the outputs' "
    "logarithm to nn.NLLLoss",
    "mxnet": "SoftmaxCrossEntropyLoss would apply a second softmax; train on the scores before it, or give it the "
    "outputs' logarithm",
}


def _endings(model: Model) -> set[str]:
    return {model.layers[head].kind for head in model.heads if head >= 0}


def _may_regress(model: Model) -> bool:
    return not _endings(model) <= {"softmax", "log_softmax"}


def _keeps_statistics(model: Model) -> bool:
    return any(isinstance(layer, BatchNorm) and not layer.held for layer in model.layers)


class Default(NamedTuple):
    measured_as: str
    sentence: str  # with the places {old} and {new}, each a finding and its framework
    bears_on: Callable[[Model], bool] = lambda model: True


# The weightiest first.
DEFAULTS = (
    Default("Shuffling", "Shuffling is by default {new}, and was {old}. Sorted rows train badly without it."),
    Default(
        "Loss reduction", "A loss's default reduction is {new}, and was {old}. Divide by the batch's size just once."
    ),
    Default(
        "Squared error",
        "The squared error is {new}, and was {old}, which changes every gradient by a factor of 2.",
        _may_regress,
    ),
    Default("Adam's weight decay", "Adam's weight decay is {new}, and was {old}. The same number acts differently."),
    Default("RMSprop's decay", "RMSprop's decay is {new}, and was {old}. Set it if you use RMSprop."),
    Default("RMSprop's ε", "RMSprop's ε is {new}, and was {old}. It matters where gradients are tiny."),
    Default("Adam's ε", "Adam's ε is {new}, and was {old}. It matters where gradients are tiny."),
    Default("Momentum", "SGD's momentum has the {new}, and had the {old}. It matters only when the rate changes."),
    Default(
        "Running variance",
        "Batch norm's running variance is {new}, and was {old}. It matters only for small batches.",
        _keeps_statistics,
    ),
)


def advice(model: Model, source: str, target: str, old: dict[str, str], new: dict[str, str]) -> list[str]:
    lines = [*_for_the_model(model, target), *_for_the_move(model, source, target, old, new)] if model.trained else []
    heading = "If you go on training, mind these, the weightiest first:"
    return [heading, *(f"- {line}" for line in lines)] if lines else []


def _for_the_model(model: Model, target: str) -> Iterator[str]:
    if "softmax" in _endings(model) and target in ON_PROBABILITIES:
        yield f"The model ends in softmax. {ON_PROBABILITIES[target]}."
    if target == "keras" and _endings(model) <= {"dense", "log_softmax"}:
        yield "The model gives no probabilities. For classes, give Keras's cross-entropy from_logits=True."
    modal = ["dropout"] if any(layer.is_random for layer in model.noise.values()) else []
    modal += ["batch norm"] if _keeps_statistics(model) else []
    if target == "torch" and modal:
        yield f"load() leaves {' and '.join(modal)} in inference mode. Call model.train() first."


def _for_the_move(model: Model, source: str, target: str, old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for name, sentence, bears_on in DEFAULTS:
        if name in old and name in new and old[name] != new[name] and bears_on(model):
            yield sentence.format(old=f"{old[name]} in {NAMES[source]}", new=f"{new[name]} in {NAMES[target]}")
