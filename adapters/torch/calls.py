"""A `forward` method can do anything, so it is run, and each call of a PyTorch function is noted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dropbench.network import Array

QUERIES = {
    *("size", "dim", "ndimension", "shape", "ndim", "len", "numel", "nelement", "stride", "element_size"),
    *("dtype", "device", "layout", "requires_grad", "grad_fn", "version", "base", "repr", "format", "hash"),
}
# These take only a shape or a type from their first argument, and those from their second.
LIKE_THE_FIRST = {"new", "new_tensor", "new_ones", "new_zeros", "new_full", "new_empty", "ones_like", "zeros_like"}
LIKE_THE_SECOND = {"view_as", "reshape_as", "expand_as", "type_as", "to"}
RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial", "dropout", "alpha_dropout", "feature_", "poisson")


@dataclass(eq=False)
class Value:
    """A tensor at one moment. One that is changed in place becomes another value."""

    tensor: Tensor
    call: "Call | None" = None
    part: int = 0  # among that call's results
    inputs: frozenset[int] = frozenset()  # of the model, that its numbers depend on
    origins: frozenset[str] = frozenset()  # the parameters and buffers that it is computed from
    is_random: bool = False
    copy: Tensor | None = None
    version: int = 0
    edge: GradientEdge | None = None  # where its gradient arrives

    @property
    def array(self) -> Array:
        tensor = self.tensor if self.copy is None else self.copy
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    @property
    def is_changed(self) -> bool:
        return _version(self.tensor) != self.version

    def made_by(self, *names: str) -> "Call | None":
        return self.call if self.call and self.call.name in names else None


@dataclass(eq=False)
class Call:
    name: str
    arguments: tuple
    options: dict[str, Any]
    module: nn.Module | None = None  # the innermost one that was running
    with_gradient: bool = True
    results: list[Value] = field(default_factory=list)

    @property
    def operands(self) -> list[Value]:
        """The values whose numbers it uses."""
        arguments = self.arguments[:1] if self.name in LIKE_THE_SECOND else self.arguments
        used = (arguments[1:] if self.name in LIKE_THE_FIRST else arguments, list(self.options.values()))
        return [each for each in tree_leaves(used) if isinstance(each, Value)]

    def instead(self, name: str, *arguments: Any, **options: Any) -> "Call":
        return Call(name, arguments, options, self.module, self.with_gradient, self.results)

    def like(self, inner: "Call", name: str, *arguments: Any, **options: Any) -> "Call":
        """Instead of this one, a call with the module and the further arguments of `inner`."""
        arguments, options = (*arguments, *inner.arguments[1:]), inner.options | options
        return Call(name, arguments, options, inner.module, self.with_gradient, self.results)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _name(function: Any) -> str:
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return name.partition(".")[0].strip("_")


def _is_in_place(function: Any, arguments: tuple, options: dict[str, Any]) -> bool:
    name = function.__name__.partition(".")[0]
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in ("__int__", "__index__", "__iter__"))
    return name.endswith("_") or bool(options.get("inplace")) or options.get("out") is not None


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


class Calls(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: list[Tensor], tick: Callable[[int], None] | None = None) -> None:
        """`tick` is told how many values each call on the data gives."""
        super().__init__()
        self.tick = tick
        self.model, self.running = model, [model]
        self.stored = {id(each): (name, each) for name, each in (*model.named_buffers(), *model.named_parameters())}
        self.latest: dict[int, Value] = {}  # by the tensor's id, which is not used again while the value lives
        self.uncopied: dict[int, list[Value]] = {}  # by the address of their memory
        self.calls: list[Call] = []
        self.escapes: list[Call] = []  # that hand the data's numbers, or random ones, to Python
        self.failed: Call | None = None
        self.inputs = [self._noted(Value(each, inputs=frozenset([number]))) for number, each in enumerate(inputs)]

    @contextmanager
    def following(self) -> Iterator[None]:
        def enter(module: nn.Module, _: Any) -> None:
            self.running.append(module)

        def leave(*_: Any) -> None:
            self.running.pop()

        modules = [each for each in self.model.modules() if not isinstance(each, torch.jit.ScriptModule)]
        hooks = [each.register_forward_pre_hook(enter) for each in modules if each is not self.model]
        hooks += [each.register_forward_hook(leave, prepend=True) for each in modules if each is not self.model]
        try:
            with self:
                yield
        finally:
            for hook in hooks:
                hook.remove()

    def value_of(self, tensor: Tensor) -> Value:
        if (value := self.latest.get(id(tensor))) is None:
            name = self.stored.get(id(tensor), ("",))[0]
            return self._noted(Value(tensor, origins=frozenset(filter(None, [name]))))
        if value.inputs and value.is_changed and (value.copy is None or not torch.equal(value.copy, tensor)):
            unseen = Call("a function that changes it in place, through another view", (value,), {})
            return self._after(unseen, [tensor])[0]
        return value

    def __torch_function__(self, function: Any, types: Any, arguments: tuple = (), options: dict | None = None) -> Any:
        name, options = _name(function), options or {}
        if name in QUERIES or name.startswith("is_"):
            return function(*arguments, **options)
        values, named_values = tree_map_only(Tensor, self.value_of, (arguments, options))
        self.failed = call = Call(name, values, named_values, self.running[-1], torch.is_grad_enabled())
        if in_place := _is_in_place(function, arguments, options):
            self._keep_what_shares_memory(options.get("out", arguments[:1]))
        result = function(*arguments, **options)
        self.failed = None
        if "dropout" in name and arguments and result is arguments[0] and not in_place:
            result = result.view_as(result)  # dropout that is off returns its input, which other layers may use too
        made = arguments[0] if name == "setitem" else result
        if tensors := [each for each in tree_leaves(made) if isinstance(each, Tensor)]:
            self._after(call, tensors)
        elif result is not None and any(operand.inputs or operand.is_random for operand in call.operands):
            self.escapes.append(call)
        return result

    def forget(self) -> None:
        """Calls and their results refer to each other, which would keep the tensors until the next collection."""
        for call in self.calls:
            call.results.clear()

    def _keep_what_shares_memory(self, targets: Any) -> None:
        for target in tree_leaves(targets):
            for value in self.uncopied.pop(_memory(target), ()) if isinstance(target, Tensor) else ():
                value.copy = value.tensor.detach().clone()

    def _after(self, call: Call, tensors: list[Tensor]) -> list[Value]:
        operands = call.operands
        inputs = frozenset().union(*(each.inputs for each in operands))
        origins = frozenset() if inputs else frozenset().union(*(each.origins for each in operands))
        is_random = call.name.startswith(RANDOM) or any(each.is_random for each in operands)
        for part, tensor in enumerate(tensors):
            call.results.append(self._noted(Value(tensor, call, part, inputs, origins, is_random and not inputs)))
        self.calls.append(call)
        if inputs and self.tick:
            self.tick(sum(each.numel() for each in tensors))
        return call.results

    def _noted(self, value: Value) -> Value:
        tensor = value.tensor
        if value.call:
            self.uncopied.setdefault(_memory(tensor), []).append(value)
        elif value.inputs or not (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
            value.copy = tensor.detach().clone()  # running statistics change with no call that shows it
        if tensor.requires_grad and value.inputs and torch.is_grad_enabled():
            value.edge = get_gradient_edge(tensor)
        value.version = _version(tensor)
        self.latest[id(tensor)] = value
        return value
