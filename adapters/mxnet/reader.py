"""MXNet models, read from their symbol's graph. Gluon blocks give theirs when they are called on a symbol."""

import json
import re
from ast import literal_eval
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet import gluon, nd, sym

from dropbench.errors import UsageError, brief
from dropbench.network import Activation, Array, BatchNorm, Dense, Dropout
from dropbench.porting.portable import Chain, Original, Portable, refuse, refuse_shape, setting

MODELS = (gluon.Block, mx.mod.Module)
SHARED_ALONG: dict[tuple, Any] = {(): None, (0,): "batch", (1,): "features"}
# Output layers ignore the gradient that they are given. These operators compute the same outputs, and do not.
PLAIN_OUTPUTS = {
    "SoftmaxOutput": "softmax",
    "Softmax": "softmax",
    "LogisticRegressionOutput": "sigmoid",
    "LinearRegressionOutput": "_copy",
}


def _true(text: str) -> bool:
    return text.lower() in ("true", "1")


def _add_node(chain: Chain, node: dict, own: list[Array]) -> None:
    name, operator, given = node["name"], PLAIN_OUTPUTS.get(node["op"], node["op"]), node.get("attrs", {})
    kind: Any = given.get("act_type", "leaky") if operator in ("Activation", "LeakyReLU") else operator
    on_units = given.get("axis", "1") in ("1", "-1")
    plain_softmax = on_units and given.get("temperature", "None") in ("None", "1", "1.0")
    if kind == "FullyConnected":
        if own[0].ndim != 2 or len(own[0]) != int(given["num_hidden"]):
            refuse_shape(name, own[0].shape)
        chain.add(name, Dense(units=len(own[0]), bias=len(own) > 1), weight=own[0].T, bias=own[1] if own[1:] else None)
    elif kind in ("relu", "tanh", "sigmoid", "gelu"):
        chain.add(name, Activation(kind=kind))
    elif kind == "leaky" and (slope := setting(given.get("slope", 0.25))) >= 0:
        chain.add(name, Activation(kind="leaky_relu", slope=slope))
    elif kind == "BatchNorm" and on_units:
        scaled = not _true(given.get("fix_gamma", "True"))
        epsilon, momentum = setting(given.get("eps", 1e-3)), setting(given.get("momentum", 0.9))
        layer = BatchNorm(epsilon=epsilon, momentum=momentum, scale=scaled)
        chain.add(name, layer, scale=own[0] if scaled else None, shift=own[1], mean=own[2], variance=own[3])
        if _true(given.get("use_global_stats", "")):
            chain.notes.append(f"{name!r} uses its running statistics in training too, which is not carried over")
    elif kind == "Dropout" and (axes := tuple(literal_eval(given.get("axes", "()")))) in SHARED_ALONG:
        rate = setting(given.get("p", 0.5))
        chain.add(name, Dropout(rate=rate, shared_along=SHARED_ALONG[axes]))
        if given.get("mode") == "always" and rate:
            chain.stuck_on.append(name)
    elif kind in ("softmax", "log_softmax", "SoftmaxActivation") and plain_softmax:
        chain.end_with(name, "log_softmax" if kind == "log_softmax" else "softmax")
    elif kind == "Flatten" or (kind == "Reshape" and not chain.has_dense and _flattens(given.get("shape", "()"))):
        chain.flatten |= not chain.has_dense
    elif kind != "_copy":
        settings = ", ".join(f"{key}={value}" for key, value in given.items() if not key.startswith("__"))
        refuse(name, f"it is {operator}({settings})")


def _flattens(text: str) -> bool:
    shape = literal_eval(text)
    return len(shape) == 2 and shape[0] in (0, -1)


class MXNetModel(Original):
    def __init__(self, symbol: sym.Symbol, arrays: dict[str, nd.NDArray], block: gluon.Block | None = None) -> None:
        self.symbol, self.block = symbol, block
        self.arrays = {
            name.removeprefix("arg:").removeprefix("aux:"): array.copyto(mx.cpu()) for name, array in arrays.items()
        }
        self.graph = json.loads(symbol.tojson())
        self.path: list[dict] = []  # from the input to the output, along each operator's first input
        index = self.graph["heads"][0][0]
        while (node := self.graph["nodes"][index])["op"] != "null":
            self.path.insert(0, node)
            if not node["inputs"]:
                refuse(node["name"], f"it is {node['op']}")
            index = node["inputs"][0][0]
        self.input = node["name"]

    def describe(self) -> Portable:
        if len(self.graph["heads"]) != 1:
            raise UsageError("the model has several outputs, which is not supported")
        chain, used = Chain(), set[str]()
        for node in self.path:
            inputs = [] if node["op"] in PLAIN_OUTPUTS else node["inputs"][1:]  # an output layer's other is the label
            others = [self.graph["nodes"][index] for index, *_ in inputs]
            names = [other["name"] for other in others]
            if any(other["op"] != "null" for other in others) or used & set(names) or self.input in names:
                refuse(node["name"], f"this {node['op']} joins two values, or shares its weights")
            if lacking := [name for name in names if name not in self.arrays]:
                raise UsageError(f"the weights file has no {lacking[0]!r}; give the one exported with this symbol")
            used |= set(names)
            _add_node(chain, node, [self.arrays[name].asnumpy() for name in names])
        return chain.portable()

    def outputs(self, x: Array, training: bool = False) -> Array:
        if self.block is not None and not training:
            device = next(iter(self.block.collect_params().values())).list_ctx()[0]
            return self.block(nd.array(x, device)).asnumpy()
        return self._bind(self.symbol, x).forward(is_train=training)[0].asnumpy()

    def input_gradient(self, x: Array, weights: Array) -> Array:
        # An executor takes gradients in training mode only, so the graph is made to act there as at inference.
        graph = json.loads(self.symbol.tojson())
        for node in graph["nodes"]:
            if node["op"] == "BatchNorm":
                node["attrs"] = node.get("attrs", {}) | {"use_global_stats": "True"}
            elif node["op"] == "Dropout" or node["op"] in PLAIN_OUTPUTS:
                node.update(op=PLAIN_OUTPUTS.get(node["op"], "_copy"), attrs={}, inputs=node["inputs"][:1])
        executor = self._bind(sym.load_json(json.dumps(graph)), x)
        executor.forward(is_train=True)
        executor.backward(nd.array(weights))
        return executor.grad_dict[self.input].asnumpy()

    def _bind(self, symbol: sym.Symbol, x: Array) -> Any:
        executor = symbol.simple_bind(mx.cpu(), **{self.input: x.shape})
        executor.copy_params_from(self.arrays, self.arrays, allow_extra_params=True)
        executor.arg_dict[self.input][:] = x
        return executor


def _arrays(path: Path) -> dict[str, nd.NDArray]:
    try:
        arrays = nd.load(str(path))
    except mx.MXNetError:
        arrays = None
    if not isinstance(arrays, dict):
        raise UsageError(f"{path.name} is truncated, or is not an MXNet .params file")
    return arrays


def read(path: Path, weights: Path | None) -> Original:
    try:
        for node in json.loads(text := path.read_text(encoding="utf-8-sig"))["nodes"]:
            if node["op"] in ("Custom", "_Native", "_NDArray"):
                refuse(node["name"], "it is a custom operator")
        symbol = sym.load_json(text)
    except UsageError:
        raise
    except Exception as error:
        cause = str(error).strip().splitlines()[-1][:200]  # MXNet's errors begin with a stack trace
        raise UsageError(f"it is truncated, or is not an MXNet symbol: {cause}") from None
    return MXNetModel(symbol, _arrays(weights or _weights_beside(path)))


def _weights_beside(path: Path) -> Path:
    stem = path.name.removesuffix(".json").removesuffix("symbol").removesuffix("-")
    # In `net10.params` the digits are an epoch of `net`, but not of `net1`.
    own = re.compile(re.escape(stem) + (r"(-\d*)?" if stem[-1:].isdigit() else r"-?\d*"))
    beside = sorted(each for each in path.parent.glob("*.params") if own.fullmatch(each.stem))
    if len(beside) == 1:
        return beside[0]
    choices = ", ".join(each.name for each in beside[-8:])
    found = f"choose from {choices}" if beside else f"there is no {stem}-NNNN.params beside it"
    raise UsageError(f"give its weights with --weights; {found}")


def wrap(model: Any, weights: Path | None) -> Original:
    if isinstance(model, mx.mod.Module):
        arguments, statistics = (_arrays(weights), {}) if weights else model.get_params()
        return MXNetModel(model.symbol, arguments | statistics)
    try:
        symbol = model(sym.var("data"))
        if weights:
            model.load_parameters(str(weights))
        arrays = {name: parameter.data() for name, parameter in model.collect_params().items()}
    except Exception as error:
        raise UsageError(f"it must be hybridizable and hold trained weights: {brief(error)}") from None
    return MXNetModel(symbol if isinstance(symbol, sym.Symbol) else sym.Group(list(symbol)), arrays, model)
