"""Float64 values that carry a bound on the error of computing them in float32 (running error analysis)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

Values = Any  # a float, an array or a Rounded
Axes = int | tuple[int, ...]

EPSILON = float(np.finfo(np.float32).eps)  # twice the error of one rounding, which leaves room for reordering
UNDERFLOW = float(np.finfo(np.float32).tiny)  # any result below this may be flushed to zero
TINY = 100 * UNDERFLOW
LIBRARY_FUNCTION = 4 * EPSILON  # relative: vectorized exp, log and pow are good to a few units in the last place
BOUNDED_FUNCTION = 8 * EPSILON  # absolute: tanh, sigmoid and erf are fitted curves, good to a few units at 1
LOGARITHM = 64 * EPSILON  # absolute: oneDNN's log, behind MXNet's log_softmax, is off by up to 36 ε on exact inputs
BLOCK = 512


def summing(terms: int) -> float:
    """The error of a sum, relative to the sum of its absolute terms.

    Up to BLOCK terms it is the worst case, which equal terms come close to. Kernels split longer sums into blocks,
    whose errors add in quadrature.
    """
    return (4 + min(terms, (BLOCK * terms) ** 0.5) / 2) * EPSILON


class Rounded(NDArrayOperatorsMixin):
    """A correct float32 program gives `value`, give or take `error`. NumPy's operators and ufuncs work on it."""

    def __init__(self, value: Any, error: Any = 0.0) -> None:
        self.value = np.asarray(value, dtype=np.float64)
        self.error = error

    @classmethod
    def setting(cls, number: float) -> "Rounded":
        """A number that a framework may store in float32. It matters in 1 - 0.999."""
        return cls(number, abs(number) * EPSILON / 2)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def errors(self) -> np.ndarray:
        """The error of each value."""
        return np.broadcast_to(self.error, self.shape)

    def __getitem__(self, index: Any) -> "Rounded":
        return moved(lambda array: array[index], self)

    def swapaxes(self, first: int, second: int) -> "Rounded":
        return moved(lambda array: array.swapaxes(first, second), self)

    def reshape(self, shape: tuple[int, ...]) -> "Rounded":
        return moved(lambda array: array.reshape(shape), self)

    def transpose(self, order: tuple[int, ...]) -> "Rounded":
        return moved(lambda array: array.transpose(order), self)

    def sum(self, axis: Axes, keepdims: bool = False) -> "Rounded":
        return added_up(lambda array: array.sum(axis, keepdims=keepdims), self, size_along(self.shape, axis))

    def mean(self, axis: Axes, keepdims: bool = False) -> "Rounded":
        return self.sum(axis, keepdims) / size_along(self.shape, axis)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        given = [operand if isinstance(operand, Rounded) else Rounded(operand) for operand in operands]
        value = ufunc(*(operand.value for operand in given))
        if value.dtype == bool:
            return value
        error = _ERRORS[ufunc.__name__](value, *given)
        return Rounded(value, np.broadcast_to(error, value.shape) if np.ndim(error) else error)


def value_of(values: Values) -> Any:
    return values.value if isinstance(values, Rounded) else values


def size_along(shape: tuple[int, ...], axes: Axes) -> int:
    return shape[axes] if isinstance(axes, int) else math.prod(shape[axis] for axis in axes)


def moved(function: Callable[..., Any], *operands: Values) -> Values:
    """Apply a function that only picks, copies or arranges values. Their errors go with them."""
    value = function(*map(value_of, operands))
    if not any(isinstance(operand, Rounded) for operand in operands):
        return value
    given = [operand if isinstance(operand, Rounded) else Rounded(operand) for operand in operands]
    if all(map(_exact, given)):
        return Rounded(value)
    return Rounded(value, function(*(operand.errors for operand in given)))


def added_up(function: Callable[[Any], Any], operand: Values, terms: int) -> Values:
    """Apply a function whose every result is a sum of at most `terms` of its values."""
    if not isinstance(operand, Rounded):
        return function(operand)
    return Rounded(function(operand.value), function(operand.error + summing(terms) * np.abs(operand.value)))


def where(condition: Any, chosen: Values, otherwise: Values) -> Values:
    return moved(lambda first, second: np.where(condition, first, second), chosen, otherwise)


def doubted(values: Values, like: Values, error: Callable[[], Any]) -> Values:
    """`values` with a further error, if `like` shows that errors are being carried."""
    if not isinstance(like, Rounded):
        return values
    inherited = values.error if isinstance(values, Rounded) else 0.0
    return Rounded(*np.broadcast_arrays(value_of(values), inherited + error()))


def in_full(doubt: Any, shape: tuple[int, ...]) -> Any:
    """The error for a choice that is not known. Those of one row may all lean one way, yet they add in quadrature."""
    return 2 * doubt * math.sqrt(math.prod(shape[1:]))


def sum_onto(start: Values, total: Values, terms: int) -> Values:
    """start + total, for a kernel that may add the total's terms onto `start` one by one."""
    if isinstance(total, Rounded):
        start = Rounded(value_of(start), summing(terms) * np.abs(value_of(start)))
    return total + start


def _exact(operand: Rounded) -> bool:
    return np.ndim(operand.error) == 0 and operand.error == 0


def _passed_on(operand: Rounded, slope: Any) -> Any:
    return 0.0 if _exact(operand) else operand.error * np.abs(slope)


def _both(a: Rounded, b: Rounded) -> Any:
    """The product of two errors. It is all there is when both values cancel to zero."""
    return a.error * b.error if np.ndim(a.error) and np.ndim(b.error) else 0.0


def _rounded(value: Any, *inherited: Any) -> Any:
    error = np.abs(value)
    error *= EPSILON
    error += UNDERFLOW
    for part in inherited:
        if np.ndim(part) or part:
            error += part
    return error


def _matmul(_: Any, left: Rounded, right: Rounded) -> Any:
    # Errors of different units (on the left) add in quadrature: absolute sums would compound from layer to layer
    # until a deep network could not fail. Errors of different rows (on the right) may be alike, and add in full.
    error = np.abs(left.value) @ (summing(left.shape[-1]) * np.abs(right.value) + right.error)
    error += left.shape[-1] * UNDERFLOW
    return error if _exact(left) else error + np.sqrt(np.square(left.error) @ np.square(right.value))


def _power(value: Any, base: Rounded, exponent: Rounded) -> Any:
    relative = LIBRARY_FUNCTION + exponent.value * base.error / (base.value + TINY)
    return value * (relative + _passed_on(exponent, np.log(base.value + TINY)))


_ERRORS: dict[str, Callable[..., Any]] = {
    "add": lambda value, a, b: _rounded(value, a.error, b.error),
    "subtract": lambda value, a, b: _rounded(value, a.error, b.error),
    "multiply": lambda value, a, b: _rounded(value, _passed_on(a, b.value), _passed_on(b, a.value), _both(a, b)),
    "divide": lambda value, a, b: _rounded(value, (a.error + _passed_on(b, value)) / np.abs(b.value)),
    "square": lambda value, a: _rounded(value, a.error * (2 * np.abs(a.value) + a.error)),
    "sqrt": lambda value, a: _rounded(value, a.error / (np.maximum(value, np.sqrt(a.error)) + TINY)),
    "matmul": _matmul,
    "power": _power,
    "negative": lambda value, a: a.error,
    "absolute": lambda value, a: a.error,
    "maximum": lambda value, a, b: np.maximum(a.error, b.error),
    "minimum": lambda value, a, b: np.maximum(a.error, b.error),
    "exp": lambda value, a: value * (a.error + LIBRARY_FUNCTION) + UNDERFLOW,
    "log": lambda value, a: a.error / a.value + LIBRARY_FUNCTION * np.abs(value) + LOGARITHM,
    "tanh": lambda value, a: a.error * (1 - value**2) + BOUNDED_FUNCTION,
    "erf": lambda value, a: 1.13 * a.error * np.exp(-(a.value**2)) + BOUNDED_FUNCTION,
    "cos": lambda value, a: a.error + LIBRARY_FUNCTION,
}
