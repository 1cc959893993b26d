"""The known mistakes and the wrong settings that could explain a failed comparison."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from dropbench.judge.conventions import IN_LOSS, IN_UPDATE, Convention, applicable, in_layers
from dropbench.judge.findings import Comparison
from dropbench.network import Model

BELOW_ONE = ("rate", "momentum", "beta1", "beta2", "rho", "label_smoothing")
OF_ANY_OPTIMIZER = ("l2", "weight_decay", "max_norm", "clip_value", "clip_norm")
# What sentences call these, where the spec's own word will not do.
OWNERS = {"sgd": "SGD", "adam": "Adam", "rmsprop": "RMSprop", "loss": "the loss", "affine": "an affine layer"}
OWNERS |= {"leaky_relu": "leaky ReLU", "elu": "ELU"}
SETTINGS = {"l2": "an L2 penalty", "epsilon": "an epsilon", "alpha": "an alpha", "times": "a factor"}
SETTINGS |= {"plus": "an offset", "label_smoothing": "label smoothing"}


class Suspect(NamedTuple):
    id: str
    mistake: Convention


class Setting(NamedTuple):
    owner: str
    name: str
    value: float | None
    change: Callable[..., Model]  # takes a model, and the new value under `name`

    @property
    def largest(self) -> float:
        return 0.99999 if self.name in BELOW_ONE else 1e6

    def mistaken_for(self, value: float) -> Suspect:
        right = "none" if self.value is None else f"{self.value:g}"
        owner = OWNERS.get(self.owner, self.owner.replace("_", " "))
        setting = SETTINGS.get(self.name, f"a {self.name.replace('_', ' ')}")
        does = f"gives {owner} {setting} of {value:g} where the spec has {right}"
        fix = "leave it out" if self.value is None else f"set it to {right}"
        return Suspect(f"wrong_{self.name}", Convention(does, fix, edit=partial(self.change, **{self.name: value})))


def _scopes(model: Model, index: int) -> list[list[int]]:
    """A mistake may be in all layers of this kind, or in this one alone."""
    alike = [other for other, layer in enumerate(model.layers) if layer.kind == model.layers[index].kind]
    return [alike] if alike == [index] else [alike, [index]]


def named_mistakes(model: Model, found: Comparison) -> Iterator[Suspect]:
    scopes: list[list[int]] = []
    if found.check == "gradients":  # any later layer's backward pass can be at fault
        consumers = ([index] for index, sources in enumerate(model.sources) if found.layer in sources)
        scopes = [list(range(len(model.layers))), *consumers]
    elif found.check != "updates" and found.layer is not None:
        scopes = _scopes(model, found.layer)
    for scope in scopes:
        yield from (Suspect(*pair) for pair in in_layers(model, scope).items())
    if found.check in ("loss", "gradients", "updates"):
        conventions = IN_UPDATE if found.check == "updates" else IN_LOSS
        yield from (Suspect(*pair) for pair in applicable(conventions, model).items())


def settings_behind(model: Model, found: Comparison) -> Iterator[Setting]:
    """The numbers of the spec that bear on the failure."""
    if found.check == "updates":
        optimizer = model.optimizer
        for name in ("learning_rate", *optimizer.own_settings, *OF_ANY_OPTIMIZER):
            value = getattr(optimizer, name)
            if isinstance(value, float) or (value is None and name.startswith("clip")):
                yield Setting(optimizer.kind, name, value, Model.with_optimizer)
    elif found.check == "loss":
        name = "delta" if model.task == "regression" else "label_smoothing"
        yield Setting("loss", name, getattr(model.loss, name), Model.with_loss)
    elif found.check != "gradients" and found.layer is not None:
        layer = model.layers[found.layer]
        for name, value in layer.numbers().items():
            for scope in _scopes(model, found.layer):
                same = [index for index in scope if model.layers[index].numbers().get(name) == value]
                yield Setting(layer.kind, name, value, partial(Model.with_layers, indexes=same))
