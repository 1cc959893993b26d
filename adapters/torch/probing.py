"""A PyTorch model does not say what it takes, so inputs are tried until it runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from dropbench.errors import UsageError, brief
from dropbench.network import Shape
from dropbench.porting.portable import ShapeNeeded, check_size

from .calls import Calls
from .recorder import forward_arguments, named_results
from .scripted import interpreted

ROWS = 2
IMAGE_SIZES = (28, 32, 8, 16, 48, 64, 96, 112, 128, 224)
MOST_TRIES = 400
Option = tuple[Shape, torch.dtype]


class Signature(NamedTuple):
    packing: Literal["arguments", "list", "dict"]
    keys: list[Any]
    options: list[Option]

    def packed(self, tensors: list[Tensor]) -> Any:
        return dict(zip(self.keys, tensors, strict=True)) if self.packing == "dict" else tensors

    def call(self, model: nn.Module, tensors: list[Tensor]) -> Any:
        return model(*tensors) if self.packing == "arguments" else model(self.packed(tensors))

    def zeros(self, rows: int) -> list[Tensor]:
        return [torch.zeros(rows, *shape, dtype=dtype) for shape, dtype in self.options]


class Wanted(BaseException):  # so that a model's own `except Exception` lets it through
    """The model asked its input for this key."""


class Asking(dict):
    def __missing__(self, key: Any) -> NoReturn:
        raise Wanted(key)


class Unpacked(Asking):
    def __iter__(self) -> NoReturn:
        raise Wanted(0)


def _packing(model: nn.Module, shapes: Sequence[Shape] | None) -> tuple[Any, int]:
    """How the inputs are handed over, and how many there are at least."""
    arguments = forward_arguments(model)
    needed = max(1, sum(required for _, required in arguments))
    if needed == 1:
        try:
            with interpreted(model):
                model(Unpacked())
        except Wanted as wanted:
            if isinstance(key := wanted.args[0], str):
                return "dict", 0
            if isinstance(key, int):
                return "list", len(shapes) if shapes else 2
        except Exception:
            pass  # it takes a tensor
    if shapes and not needed <= len(shapes) <= max(needed, len(arguments) or len(shapes)):
        raise UsageError(f"it takes {needed} inputs; give --input-shape once for each")
    return "arguments", len(shapes) if shapes else needed


def _suggested(model: nn.Module) -> list[Option]:
    """The rows that the weights suggest."""
    stored = list(model.state_dict().values())
    matrices = [each.shape for each in stored if isinstance(each, Tensor) and each.ndim == 2]
    widths = dict.fromkeys([*(shape[1] for shape in matrices), *(shape[0] for shape in matrices)])
    kernels = [each.shape for each in stored if isinstance(each, Tensor) and each.ndim == 4]
    shapes: list[Shape] = [(width,) for width in widths]
    for channels in list(dict.fromkeys(shape[1] for shape in kernels))[:2]:
        shapes += [(channels, size, size) for size in IMAGE_SIZES] + [(channels * size * size,) for size in IMAGE_SIZES]
    options: list[Option] = [(shape, torch.float32) for shape in shapes]
    units = [each.embedding_dim for each in model.modules() if isinstance(each, nn.Embedding)]
    fitting = (width // each for width in widths for each in units if width % each == 0)
    lengths = dict.fromkeys([1, *fitting, len(units)])
    return options + [(shape, torch.int64) for shape in [(), *((length,) for length in lengths)] if units]


def _attempt(model: nn.Module, signature: Signature, by_rows: bool) -> tuple[str, set[int]] | None:
    """None if the model runs; else the error, and the inputs that it may be due to."""
    tensors = signature.zeros(ROWS)
    values = 0

    def count(more: int) -> None:
        nonlocal values
        values += more
        check_size(values=values // ROWS)

    calls, every = Calls(model, tensors, count), set(range(len(tensors)))
    try:
        with interpreted(model), calls:
            is_dict = signature.packing == "dict"
            result = model(Asking(signature.packed(tensors))) if is_dict else signature.call(model, tensors)
    except UsageError:
        raise
    except Exception as error:
        due_to = {number for each in calls.failed.operands for number in each.inputs} if calls.failed else every
        return f"{type(error).__name__}: {brief(error)}", due_to or every
    finally:
        calls.forget()
    sizes = [each.shape[:1] for each in named_results(result)[0].values()]
    return None if (ROWS,) in sizes or not by_rows else (f"it gives an output that has not {ROWS} rows", every)


def _solutions(
    model: nn.Module, packing: Any, count: int, options: Callable[[int], list[Option]], errors: list[str]
) -> Iterator[Signature]:
    """Counts through the inputs' options, and moves on only an input that the last error may be due to."""
    keys: list[Any] = list(range(count))
    chosen = [0] * count
    for _ in range(MOST_TRIES):
        signature = Signature(packing, list(keys), [options(number)[each] for number, each in enumerate(chosen)])
        try:
            failure = _attempt(model, signature, by_rows=len(options(0)) > 2)
        except Wanted as wanted:
            keys, chosen = [*keys, wanted.args[0]], [*chosen, 0]
            continue
        if failure is None:
            yield signature
        else:
            errors.append(failure[0])
        for number in sorted(failure[1] if failure else range(len(keys)), reverse=True):
            chosen[number] = (chosen[number] + 1) % len(options(number))
            if chosen[number]:
                break
        else:
            return


@torch.no_grad()
def signature_of(model: nn.Module, shapes: Sequence[Shape] | None) -> Signature:
    (packing, count), errors = _packing(model, shapes), list[str]()
    if shapes:

        def given(number: int) -> list[Option]:
            if number >= len(shapes):
                raise UsageError(f"it takes more than {len(shapes)} inputs; give --input-shape once for each")
            return [(tuple(shapes[number]), dtype) for dtype in (torch.float32, torch.int64)]

        if found := next(_solutions(model, packing, count, given, errors), None):
            return found
        raise UsageError(f"it does not run on rows of shape {' and '.join(map(str, shapes))}: {errors[0]}")
    suggested = _suggested(model)
    solutions = _solutions(model, packing, count, lambda _: suggested, errors)
    if not suggested or (found := next(solutions, None)) is None:
        raise ShapeNeeded(f"it runs on none that its weights suggest: {errors[0]}" if errors else "")
    for number, (shape, dtype) in enumerate(found.options):
        larger = (shape[0], *(2 * size for size in shape[1:])) if shape[1:] else (math.prod(shape) + 1,)
        options = [(larger, dtype) if each == number else option for each, option in enumerate(found.options)]
        if shape and _attempt(model, found._replace(options=options), by_rows=True) is None:
            raise ShapeNeeded("it runs on several")
    return found
