"""What every operation provides: its settings, shapes, first weights, formula and known mistakes."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, get_args

from pydantic import BeforeValidator, Field, SerializeAsAny

from dropbench.frozen import Frozen
from dropbench.network.arrays import Array, Shape
from dropbench.network.rounding import Values

Rate = Annotated[float, Field(ge=0, le=1)]
Roles = dict[str, Values]  # one layer's weights, or their gradients
Number = Callable[[float], Values]  # float, or Rounded.setting
OUT_OF_SCOPE = ("lstm", "gru", "rnn", "attention", "transformer")


class Context(NamedTuple):
    """What a formula needs besides its inputs."""

    shape: Shape  # of a row of the first input
    own: Roles
    training: bool
    number: Number
    draws: Values = None  # what a random layer drew


class Gradients(NamedTuple):
    inputs: Callable[[], list[Values]]  # computed on demand, as the first layer's are rarely wanted
    weights: Roles


Backward = Callable[[Values], Gradients]  # from the output's gradient


class Initializer(Protocol):
    def matrix(self, shape: Shape, fan_in: int, fan_out: int) -> Array: ...

    def bias(self, shape: Shape, fan_in: int) -> Array: ...


class Mistake(NamedTuple):
    """A way to get a layer wrong, as the layer that then runs."""

    id: str
    does: str  # completes "this adapter ..."
    fix: str
    instead: "Operation"


class Operation(Frozen):
    """One layer. A subclass that declares a `kind` can be named by it in an experiment file."""

    by_kind: ClassVar[dict[str, type["Operation"]]] = {}
    joins: ClassVar[bool] = False  # whether it takes two or more inputs
    stacks: ClassVar[bool] = False  # whether its formula allows a leading axis of models

    kind: str
    name: str = ""
    inputs: tuple[str, ...] = ()  # the names of earlier layers or of the model's inputs; by default the layer before
    shares: str | None = None  # the earlier layer whose weights it uses
    frozen: bool | tuple[str, ...] = False  # all its weights, or those with these roles, are not trained

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for kind in get_args(cls.model_fields["kind"].annotation):
            Operation.by_kind.setdefault(kind, cls)

    def output_shape(self, *shapes: Shape) -> Shape:
        """Raises ValueError if the layer cannot take such rows."""
        return shapes[0]

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {}

    def first_weights(self, shape: Shape, initializer: Initializer) -> dict[str, Array]:
        return {}

    def forward(self, at: Context, *x: Values) -> tuple[Values, Backward]:
        raise NotImplementedError(f"{self.kind} has no formula")

    def statistics(self, at: Context, x: Values) -> Roles:
        """The running statistics after a training step on `x`."""
        return {}

    def mistakes(self, shape: Shape) -> Iterator[Mistake]:
        yield from ()

    def numbers(self) -> dict[str, float]:
        """The settings that a diagnosis may fit freely."""
        return {}

    def is_frozen(self, role: str) -> bool:
        return self.frozen if isinstance(self.frozen, bool) else role in self.frozen

    def as_a(self, other: type[Self]) -> Self:
        """The same settings under a subclass's formula."""
        return other(**dict(self))


def operation(fields: Any) -> Operation:
    """The layer that a table with a `kind` describes."""
    if isinstance(fields, Operation):
        return fields
    kind = fields.get("kind") if isinstance(fields, dict) else None
    if isinstance(kind, str) and kind in Operation.by_kind:
        return Operation.by_kind[kind].model_validate(fields)
    if any(word in str(kind).lower() for word in OUT_OF_SCOPE):
        raise ValueError(f"{kind} is not supported: recurrent and attention layers are out of scope")
    kinds = ", ".join(sorted(Operation.by_kind.keys() - {"unknown"}))
    raise ValueError(f"there is no layer of kind {kind!r}; choose from {kinds}")


Layer = Annotated[SerializeAsAny[Operation], BeforeValidator(operation)]


def elementwise(output: Values, slope: Callable[[], Values]) -> tuple[Values, Backward]:
    return output, lambda delta: Gradients(lambda: [delta * slope()], {})


def axis_of(axis: int, shape: Shape) -> int:
    """An axis counted from the batch's, which is 0, as the frameworks count. A negative one counts from the end."""
    if not 1 <= abs(axis) <= len(shape):
        raise ValueError(f"rows of shape {shape} have no axis {axis}; the first is 1, and the last is also -1")
    return axis % (len(shape) + 1)


class Channelled(Operation):
    """A layer whose rows have an axis of channels, and any others are space."""

    channels_last: bool = False

    def channels(self, shape: Shape) -> int:
        return shape[-1] if self.channels_last else shape[0]

    def space(self, shape: Shape) -> Shape:
        if len(shape) not in (2, 3):
            raise ValueError(f"it takes channels and one or two axes of space, not rows of shape {shape}; reshape them")
        return shape[:-1] if self.channels_last else shape[1:]

    def space_axes(self, shape: Shape) -> tuple[int, ...]:
        first = 1 if self.channels_last else 2
        return tuple(range(first, first + len(shape) - 1))

    def joined(self, channels: int, space: Shape) -> Shape:
        return (*space, channels) if self.channels_last else (channels, *space)

    def to_last(self, x: Values) -> Values:
        """A batch in this layer's layout, with its channels last."""
        return x if self.channels_last else x.transpose((0, *range(2, x.ndim), 1))

    def from_last(self, x: Values) -> Values:
        return x if self.channels_last else x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))
