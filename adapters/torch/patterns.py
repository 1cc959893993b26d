"""Several calls that together are one layer, as users and our own ports write them."""

import math
from collections.abc import Callable
from typing import Any

from .calls import Call, Value

MAX_POOLS, AVERAGE_POOLS = ("max_pool1d", "max_pool2d"), ("avg_pool1d", "avg_pool2d")


def as_one(call: Call) -> Call:
    """The call, or one that does the work of it and of those before it."""
    return next(filter(None, (pattern(call) for names, pattern in PATTERNS if call.name in names)), call)


def _made_by(value: Any, *names: str) -> Call | None:
    return value.made_by(*names) if isinstance(value, Value) else None


def _either_way(call: Call) -> list[tuple[Any, Any]]:
    return [call.arguments, call.arguments[::-1]] if len(call.arguments) == 2 and not call.options else []


def _with_number(value: Any, name: str) -> tuple[Any, float | None]:
    """The value before it was multiplied by a number, or had one added, and that number."""
    call = _made_by(value, name)
    pairs = _either_way(call) if call else []
    return next(((one, other) for one, other in pairs if isinstance(other, int | float)), (value, None))


def _spread(value: Any, x: Any) -> float | None:
    noise, factor = _with_number(value, "mul")
    call = _made_by(noise, "randn_like")
    return None if call is None or call.arguments != (x,) else 1.0 if factor is None else abs(factor)


def _noise(call: Call) -> Call | None:
    for x, other in _either_way(call):
        if call.name == "add" and (spread := _spread(other, x)) is not None:
            return call.instead("gaussian_noise", x, spread)
        if call.name == "mul":
            noise, mean = _with_number(other, "add")
            if mean == 1 and (spread := _spread(noise, x)) is not None:
                return call.instead("gaussian_dropout", x, spread)
            mask = _made_by(other, "dropout")
            if mask and _made_by(mask.arguments[0], "new_ones", "ones", "ones_like"):
                return call.like(mask, "shared_dropout", x, other.tensor.shape)
    return None


def _unit_dropout(call: Call) -> Call | None:
    inner = _made_by(call.arguments[0], "dropout1d")
    before = inner and _made_by(inner.arguments[0], "mT", "T", "t")
    if not (inner and before) or call.results[0].tensor.ndim != 2:
        return None
    x = before.arguments[0]
    return call.like(inner, "shared_dropout", x, (0, x.tensor.shape[1]))


def _hard_sigmoid(call: Call) -> Call | None:
    scaled, offset = _with_number(call.arguments[0], "add")
    x, slope = _with_number(scaled, "mul")
    is_one = (*call.arguments[1:], *call.options.values()) == (0, 1) and offset == 0.5 and slope and slope > 0
    return call.instead("hardsigmoid", x, slope=slope) if is_one else None


def _prelu(call: Call) -> Call | None:
    if len(call.arguments) == 3:
        test, x, product = _made_by(call.arguments[0], "gt"), call.arguments[1], _made_by(call.arguments[2], "mul")
        for slopes, same in _either_way(product) if test and product and test.arguments == (x, 0) else ():
            if same is x and isinstance(slopes, Value):
                return call.instead("shaped_prelu", x, slopes)
    return None


def _bias(call: Call) -> Call | None:
    for one, bias in _either_way(call):
        product = _made_by(one, "matmul", "mm")
        if product and isinstance(bias, Value) and not bias.inputs and bias.tensor.numel() == one.tensor.shape[-1]:
            return call.instead("matmul", *product.arguments, bias=bias)
    return None


def _expanded(call: Call) -> Call | None:
    for x, other in _either_way(call):
        expand = _made_by(other, "expand", "expand_as")
        if expand and isinstance(x, Value) and x.tensor.shape == other.tensor.shape:
            return call.instead(call.name, *(expand.arguments[0] if each is other else each for each in call.arguments))
    return None


def _padding(value: Any, fill: float = 0.0) -> tuple[Any, list[int]]:
    """The value before it was padded with `fill`, and the amounts as F.pad takes them."""
    call = _made_by(value, "pad")
    if call and len(call.arguments) > 1:
        given = dict(zip(("mode", "value"), call.arguments[2:], strict=False)) | call.options
        amounts, space = list(call.arguments[1]), value.tensor.ndim - 2
        is_plain = given.get("mode", "constant") == "constant" and min(amounts) >= 0 and len(amounts) == 2 * space
        if is_plain and (given.get("value") or 0.0) == fill:
            return call.arguments[0], amounts
    return value, []


def _padded_max_pool(call: Call) -> Call | None:
    x, amounts = _padding(call.arguments[0], -math.inf)
    return call.like(call, call.name, x, around=amounts) if amounts else None


def _padded_average(call: Call) -> Call | None:
    """An average over zero padding, divided by the share of each window that counts."""
    sums, shares = (_made_by(each, *AVERAGE_POOLS) for each in (*call.arguments, None)[:2])
    if not (sums and shares) or (sums.arguments[1:], sums.options) != (shares.arguments[1:], shares.options):
        return None
    x, amounts = _padding(sums.arguments[0])
    ones, beyond = _padding(shares.arguments[0])
    if not (amounts and (like := _made_by(ones, "ones_like"))):
        return None
    same, counted = (x, []) if like.arguments[0] is x else _padding(like.arguments[0])
    if same is not x or [a + b for a, b in zip(counted or [0] * len(beyond), beyond, strict=False)] != amounts:
        return None
    return call.like(sums, sums.name, x, around=counted or amounts, counts=bool(counted))


PATTERNS: list[tuple[tuple[str, ...], Callable[[Call], Call | None]]] = [
    (("add", "mul"), _noise),
    (("add",), _bias),
    (("add", "mul", "sub"), _expanded),
    (("mT", "T", "t"), _unit_dropout),
    (("clamp", "clip"), _hard_sigmoid),
    (("where",), _prelu),
    (MAX_POOLS, _padded_max_pool),
    (("div",), _padded_average),
]
