"""TorchScript runs out of a recorder's sight, so its graph is stepped through in Python, call by call."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dropbench.errors import UsageError, brief

from .operations import READERS

# What PyTorch's operators cannot do on Python's own objects, and those whose arguments differ from the functions'.
STEPS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::Uninitialized": lambda: None,
    "prim::NumToTensor": torch.tensor,
    "prim::dtype": lambda tensor: tensor.dtype,
    "prim::device": lambda tensor: tensor.device,
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack"), tuple),
    **dict.fromkeys(("prim::unchecked_cast", "prim::unchecked_unwrap_optional"), lambda value: value),
    **dict.fromkeys(("prim::TupleIndex", "aten::__getitem__"), lambda items, key: items[key]),
    "aten::__is__": lambda one, other: one is other,
    "aten::__isnot__": lambda one, other: one is not other,
    "aten::__not__": lambda value: not value,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::len": len,
    "aten::list": list,
    "aten::Int": int,
    "aten::warn": lambda *_: None,
    "aten::format": lambda text, *_: text,
    "aten::size": lambda tensor, *dim: tensor.size(*dim) if dim else list(tensor.shape),
    "aten::batch_norm": lambda x, scale, shift, mean, var, *rest: F.batch_norm(x, mean, var, scale, shift, *rest[:3]),
    "aten::layer_norm": lambda *arguments: F.layer_norm(*arguments[:5]),
    "aten::embedding": lambda table, x, padding, *rest: F.embedding(
        x, table, None if padding < 0 else padding, None, 2, *rest
    ),
}
CONTROL = ("Constant", "GetAttr", "SetAttr", "If", "Loop", "RaiseException")
ON_NUMBERS = ("dim", "eq", "ne", "lt", "le", "gt", "ge", "floordiv", "remainder", "Float", "Bool", "floor", "contains")


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def has_modes(module: torch.jit.ScriptModule) -> bool:
    """A traced model is fixed in the mode in which it was traced."""
    nodes = list(_nodes(module.inlined_graph))
    asks = any(node.kind() == "prim::GetAttr" and node.s("name") == "training" for node in nodes)
    return asks or not any("dropout" in node.kind() or "batch_norm" in node.kind() for node in nodes)


def load(path: Path) -> torch.jit.ScriptModule:
    """A TorchScript file is a program. One is taken only if loading runs nothing, and it holds only known layers."""
    advice = "if you trust it, load it in a function of your own, and give that as file.py:name"
    try:
        with zipfile.ZipFile(path) as archive:
            parts = (each for each in archive.infolist() if "/data/" not in each.filename or "/code/" in each.filename)
            code = list(map(archive.read, parts))
        if any(b"__setstate__" in text or b"torch.classes" in text for text in code):
            raise UsageError(f"loading it would run code that it holds; {advice}")
        module = torch.jit.load(path, map_location="cpu")
        graph = module.inlined_graph
    except (RuntimeError, AttributeError, zipfile.BadZipFile) as error:
        raise UsageError(f"it is truncated, or is not a TorchScript model: {brief(error)}") from None
    known = {*READERS, *CONTROL, *ON_NUMBERS}
    kinds = {node.kind() for node in _nodes(graph)} - STEPS.keys()
    unknown = sorted(kind for kind in kinds if re.sub("^(aten|prim)::", "", kind).strip("_") not in known)
    if module._c._get_forward_hooks() or module._c._get_forward_pre_hooks():
        unknown.append("hooks")
    if unknown:
        raise UsageError(f"it is not run, as it has {', '.join(unknown)}; {advice}")
    return module


@contextmanager
def interpreted(model: nn.Module) -> Iterator[None]:
    scripts = [each for each in model.modules() if isinstance(each, torch.jit.ScriptModule)]
    before = [vars(each).get("forward") for each in scripts]
    for script in scripts:
        vars(script)["forward"] = partial(_forward, script)
    try:
        yield
    finally:
        for script, forward in zip(scripts, before, strict=True):
            del vars(script)["forward"]
            vars(script).update({"forward": forward} if forward else {})


def _forward(script: torch.jit.ScriptModule, *arguments: Any) -> Any:
    method = script._c._get_method("forward")
    defaults = [each.default_value for each in method.schema.arguments[len(arguments) + 1 :]]
    return _run(method.inlined_graph, [script._c, *arguments, *defaults], {})[0]


def _run(block: Any, arguments: list[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip((each.unique() for each in block.inputs()), arguments, strict=True))
    for node in block.nodes():
        results = _step(node, [values[each.unique()] for each in node.inputs()], values)
        values.update(zip((each.unique() for each in node.outputs()), results, strict=False))
    return [values[each.unique()] for each in block.outputs()]


def _step(node: Any, given: list[Any], values: dict[int, Any]) -> Any:
    kind, blocks = node.kind(), list(node.blocks())
    match kind:
        case "prim::Constant":
            return [None if node.output().type().kind() == "FunctionType" else node.output().toIValue()]
        case "prim::GetAttr":
            return [given[0].getattr(node.s("name"))]
        case "prim::SetAttr":
            return [given[0].setattr(node.s("name"), given[1])]
        case "prim::If":
            return _run(blocks[0 if given[0] else 1], [], values)
        case "prim::Loop":
            most, goes_on, *carried = given
            for turn in range(most):
                if not goes_on:
                    break
                goes_on, *carried = _run(blocks[0], [turn, *carried], values)
            return carried
        case "prim::RaiseException":
            raise RuntimeError(given[0])
    result = STEPS[kind](*given) if kind in STEPS else _operator(node, given)
    return result if node.outputsSize() > 1 or kind.endswith("Unpack") else [result]


def _operator(node: Any, given: list[Any]) -> Any:
    space, name = node.kind().split("::")
    schema = torch._C.parse_schema(node.schema())
    options = {each.name: value for each, value in zip(schema.arguments, given, strict=False) if each.kwarg_only}
    operator = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    return operator(*given[: len(given) - len(options)], **options)
