"""A recorded run: which operator made each value, and from what."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dropbench.network import Array, Operation, Shape


@dataclass(eq=False)
class Value:
    array: Array
    call: "Call | None" = None  # None for an input, a weight or a constant
    varies: bool = False  # with the inputs
    trained: bool = False  # it is a weight that training changes, or is computed from one
    ends_layer: bool = False  # a layer of the model's own making returned it

    @property
    def shape(self) -> Shape:
        """Of a row, as the graph holds it."""
        return self.array.shape[1:] or (1,)

    @property
    def rank(self) -> int:
        return self.array.ndim

    @property
    def made_by(self) -> "Call":
        assert self.call is not None
        return self.call


@dataclass(eq=False)
class Call:
    operator: str
    name: str
    settings: dict[str, Any]
    inputs: Sequence[Value | None]  # None for one that is left out
    outputs: list[Value] = field(default_factory=list)
    in_training: bool = False
    held: bool = False  # the model trains, and runs this call as at inference

    @property
    def given(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def gives(self, arrays: Iterable[Array], by_shape_alone: bool = False) -> list[Value]:
        used = [] if by_shape_alone else self.given
        varies, trained = any(value.varies for value in used), any(value.trained for value in used)
        self.outputs = [Value(array, self, varies, trained) for array in arrays]
        return self.outputs


class Program(NamedTuple):
    inputs: dict[str, Value]
    calls: list[Call]
    outputs: list[Value]

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values())).array)


class Weight(NamedTuple):
    value: Value
    to_spec: Callable[[Array], Array] = lambda array: array


class Read(NamedTuple):
    """How a value follows from others: through these layers, one after another, or through none."""

    sources: tuple[Value, ...]
    layers: tuple[Operation, ...]
    weights: dict[str, Weight]  # of the one layer that has any, by role
    name: str | None = None  # if it is not that of the last call


def read(sources: Value | Sequence[Value], *layers: Operation, **weights: Weight | Value | None) -> Read:
    own = {role: Weight(each) if isinstance(each, Value) else each for role, each in weights.items() if each}
    return Read((sources,) if isinstance(sources, Value) else tuple(sources), layers, own)


def matched(value: Value | None, pattern: tuple | str, found: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """The named parts of `value`, if it was computed as in `pattern`.

    A pattern is a name for a value, which is the same value wherever it stands, or an operator and the patterns of its
    inputs. An operator written as "operator=name" gives that name to its call's settings.
    """
    found = {} if found is None else found
    if isinstance(pattern, str):
        return found if found.setdefault(pattern, value) is value else None
    operator, _, name = pattern[0].partition("=")
    call = value.call if value else None
    if call is None or call.operator != operator or len(call.inputs) != len(pattern) - 1:
        return None
    found[name] = call.settings
    fits = all(matched(each, inner, found) is not None for each, inner in zip(call.inputs, pattern[1:], strict=True))
    return found if fits else None
