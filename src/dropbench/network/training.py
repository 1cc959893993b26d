"""How a network trains: its loss, optimizer and schedule. `losses` and `optimizers` give each field its meaning."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from dropbench.frozen import Frozen

Task = Literal["binary", "multiclass", "regression"]
Decay = Annotated[float, Field(ge=0, lt=1)]
ADAMW_DECAY = 0.01  # "adamw" is Adam with a decoupled weight_decay, and this is its default


class Loss(Frozen):
    """Classes take cross-entropy on raw scores. `kind` is for a regression."""

    kind: Literal["squared", "absolute", "huber"] = "squared"
    delta: PositiveFloat = 1.0  # the error at which Huber's loss turns linear
    label_smoothing: Decay = 0.0  # the share of each target that is spread over all classes
    class_weights: tuple[NonNegativeFloat, ...] | None = None  # each row's loss is multiplied by its class's


class Schedule(Frozen):
    """The learning rate falls to `factor` times its start in `epochs`: at once, smoothly or along half a cosine."""

    kind: Literal["step", "exponential", "cosine"]
    factor: float = Field(default=0.1, gt=0, le=1)
    epochs: PositiveFloat


class Group(Frozen):
    """Layers, by name, that train with settings of their own. What is not given is the optimizer's."""

    layers: tuple[str, ...] = Field(min_length=1)
    learning_rate: PositiveFloat | None = None
    l2: float | None = Field(default=None, ge=0)
    weight_decay: float | None = Field(default=None, ge=0)


class Optimizer(Frozen):
    kind: Literal["sgd", "adam", "rmsprop"] = "adam"
    learning_rate: PositiveFloat = 0.001
    momentum: Decay = 0.0
    nesterov: bool = False
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    rho: Decay = 0.9
    epsilon: PositiveFloat = 1e-7
    # The next three act on dense matrices and convolution kernels alone.
    l2: float = Field(default=0.0, ge=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_norm: PositiveFloat | None = None
    schedule: Schedule | None = None
    # Both act on the loss's gradients, before L2 is added.
    clip_value: PositiveFloat | None = None
    clip_norm: PositiveFloat | None = None  # of all gradients together
    groups: tuple[Group, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _adamw(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("kind") == "adamw":
            return {"weight_decay": ADAMW_DECAY} | fields | {"kind": "adam"}
        return fields

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Its fields with these changes. Another kind starts from its own defaults."""
        fields, kind = self.model_dump(), changes.get("kind", self.kind)
        if kind == "adamw" and not self.weight_decay:
            del fields["weight_decay"]
        if kind != self.kind and (kind, self.kind) != ("adamw", "adam"):
            fields = {name: value for name, value in fields.items() if name not in self.own_settings}
        return fields | changes

    def of_group(self, group: Group) -> Self:
        return self.replace(groups=(), **group.model_dump(exclude={"layers"}, exclude_none=True))

    @property
    def own_settings(self) -> tuple[str, ...]:
        return _OWN_SETTINGS[self.kind]

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        for name in sorted({name for names in _OWN_SETTINGS.values() for name in names} - set(self.own_settings)):
            if getattr(self, name) != Optimizer.model_fields[name].default:
                raise ValueError(f"{self.kind} has no {name}; its own settings are {', '.join(self.own_settings)}")
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        if self.l2 and self.weight_decay:
            raise ValueError("set l2 (added to the gradient) or weight_decay (decoupled), not both")
        if self.clip_value and self.clip_norm:
            raise ValueError("set clip_value or clip_norm, not both")
        for group in self.groups:
            self.of_group(group)
        return self


_OWN_SETTINGS = {"sgd": ("momentum", "nesterov"), "adam": ("beta1", "beta2", "epsilon"), "rmsprop": ("rho", "epsilon")}
