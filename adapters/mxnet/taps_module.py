"""MXNet's Module, for the watcher. In a shadowed step, a twin of its executor runs, which shows each layer's value."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import mxnet as mx
from mxnet import autograd, nd, sym
from mxnet.module.executor_group import DataParallelExecutorGroup as Group
from mxnet.symbol import register

from dropbench.execution.patches import Patches
from dropbench.porting.portable import Recording
from dropbench.scripts.events import Batch, Head, Known, LossCall
from dropbench.scripts.records import Pass
from dropbench.scripts.shadowing import recorded
from dropbench.scripts.watcher import Watcher

from .recorder import record_symbol
from .taps_tensors import MXNET, array, arrays_in, backward_pass, dropout_call, norm_calls, squash_of, weight_of

HEADS = {
    "SoftmaxOutput": ("cross_entropy", "softmax"),
    "LogisticRegressionOutput": ("binary", "sigmoid"),
    "LinearRegressionOutput": ("squared", ""),
    "MAERegressionOutput": ("absolute", ""),
}


class FitIsOver(BaseException):
    """Ends `fit` at the limit of steps, so that the script goes on."""


class Node:
    """Stands for a symbol, of which each handle is another object."""


@dataclass(eq=False)
class Argument:
    """One of a module's weights, with the methods of Gluon's Parameter."""

    data: nd.NDArray
    gradient: nd.NDArray | None
    grad_req: str

    def list_data(self) -> list:
        return [self.data]

    def list_grad(self) -> list:
        return [self.gradient]


class Twin:
    def __init__(self, group: Group) -> None:
        self.real = group.execs[0]
        operators = {node["name"]: node["op"] for node in json.loads(group.symbol.tojson())["nodes"]}
        self.internals = list(group.symbol.get_internals())
        self.nodes = [(each, operators[each.name]) for each in self.internals if operators[each.name] != "null"]
        shown = map(sym.BlockGrad, [part for node, _ in self.nodes for part in (node, _inputs(node)[0])])
        gradients = {name: each for name, each in self.real.grad_dict.items() if each is not None}
        self.executor = sym.Group([group.symbol, *shown]).bind(
            group.contexts[0], self.real.arg_dict, gradients, group.grad_req, self.real.aux_dict
        )

    def forward(self, is_train: bool) -> None:
        for own, real in zip(self.executor.forward(is_train), self.real.outputs, strict=False):
            own.copyto(real)

    def values(self) -> list[tuple[sym.Symbol, str, nd.NDArray, nd.NDArray]]:
        """Each node with its operator, its output and its first input."""
        shown = self.executor.outputs[len(self.real.outputs) :]
        return [(*node, output, given) for node, output, given in zip(self.nodes, shown[::2], shown[1::2], strict=True)]

    def recording(self, group: Group, parameters: dict[str, Argument], training: bool) -> Recording:
        arrays = self.real.arg_dict | self.real.aux_dict
        outputs = iter(output for _, _, output, _ in self.values())
        operators = {id(node) for node, _ in self.nodes}
        internals = [next(outputs) if id(each) in operators else arrays[each.name] for each in self.internals]
        inputs = {name: arrays[name] for name in group.data_names}
        found = record_symbol(group.symbol, inputs, arrays, internals, training, group.fixed_param_names)
        live = {name: Argument(each, None, "null") for name, each in self.real.aux_dict.items()} | parameters
        own = {name: each._replace(live=live[each.live]) for name, each in found.parameters.items()}
        return found._replace(parameters=own)


def _inputs(node: sym.Symbol) -> list[sym.Symbol]:
    children = node.get_children()
    return [node] if children is None else list(children)


class ModuleTaps:
    def __init__(self, watcher: Watcher, patches: Patches) -> None:
        self.watcher = watcher
        self.nodes: dict[str, Node] = {}
        self.arguments: Known[dict[str, Argument]] = Known()
        self.latest: Known[tuple[Pass | None, Twin | None]] = Known()
        self.fitting = False
        patches.set(register, "_symbol_creator", partial(self._symbol_made, register._symbol_creator))
        patches.around(Group, "forward", self._forward)
        patches.around(Group, "backward", self._backward)
        patches.around(mx.mod.BaseModule, "fit", self._fit)

    def _symbol_made(
        self, original: Callable, handle: int, args: Any, kwargs: Any, keys: list, values: list, *rest: Any
    ) -> Any:
        symbol = original(handle, args, kwargs, keys, values, *rest)
        if not self.watcher.inside and isinstance(symbol, sym.Symbol) and symbol.name:
            operator, node = sys._getframe(1).f_code.co_name, Node()
            self.nodes[symbol.name] = node
            self.watcher.layer_made(node)
            if operator == "FullyConnected":
                self.watcher.weights_made()
            elif operator == "Dropout":
                self.watcher.dropout_made("mxnet", node, float(dict(zip(keys, values, strict=True)).get("p", 0.5)))
        return symbol

    def _fit(self, original: Callable, module: Any, /, *args: Any, **kwargs: Any) -> None:
        self.fitting = True
        try:
            with suppress(FitIsOver):
                original(module, *args, **kwargs)
        finally:
            self.fitting = False

    def updated(self, module: Any) -> None:
        learner = self.watcher.known.models.get(module._exec_group)
        if self.fitting and learner and self.watcher.is_over(learner):
            raise FitIsOver

    def parameters(self, group: Group) -> dict[str, Argument]:
        """An executor that is reshaped for another batch size keeps these arrays' memory."""
        if (known := self.arguments.get(group)) is None:
            real = group.execs[0]
            own = {
                name: Argument(real.arg_dict[name], real.grad_dict.get(name), group.grad_req[name])
                for name in group.param_names
            }
            known = self.arguments.set(group, own)
        return known

    def _forward(self, original: Callable, group: Group, /, data_batch: Any, is_train: bool | None = None) -> None:
        watcher = self.watcher
        if watcher.is_busy or isinstance(data_batch, list):
            return original(group, data_batch, is_train)
        training = bool(group.for_training if is_train is None else is_train)
        watcher.batch = (watcher.batch or Batch([]))._replace(items=arrays_in([data_batch.data, data_batch.label]))
        made = watcher.begin(watcher.known.site(MXNET, group, training, training), data_batch.data[0])
        twin = Twin(group) if made and made.close and len(group.execs) == 1 else None
        self.latest.set(group, (made, twin))
        with watcher.within(), Patches() as patches:
            if twin:
                patches.set(twin.real, "forward", twin.forward)
            original(group, data_batch, is_train)
            if made and made.close:
                with watcher.guarded():
                    self._read(made, group, twin)
            if made and twin:
                watcher.current = None
                parameters = self.parameters(group)
                recorded(made, lambda: None, lambda _: twin.recording(group, parameters, training), watcher.findings)
        if made:
            heads = watcher.end(made, group.get_outputs())
            if twin and training:
                with watcher.guarded(), watcher.within():
                    self._read_losses([head for head, *_ in heads], group, twin)

    def _read(self, made: Pass, group: Group, twin: Twin | None) -> None:
        watcher, parameters = self.watcher, self.parameters(group)
        made.learner.opaque = twin is None

        def take_weight(name: str, layer: Any, embeds: bool = False) -> None:
            live = parameters[name]
            made.weights[weight_of(watcher, live, layer, name, live.data.shape, embeds)] = live

        if twin is None:
            for name in parameters:
                take_weight(name, None)
            return
        for node, operator, output, given in twin.values():
            layer, settings = self.nodes.get(node.name), node.list_attr()
            for name in (each.name for each in _inputs(node) if each.name in parameters):
                take_weight(name, layer, operator == "Embedding")
            squash = HEADS[operator][1] if operator in HEADS else squash_of(operator, settings)
            watcher.operation(MXNET, squash, [given], output)
            if operator == "Dropout":
                call = dropout_call(watcher.known.place_of(layer), settings, given, output)
                watcher.modes.dropout_called("mxnet", made, call, layer or node)  # a loaded symbol has no layer
            elif operator == "BatchNorm":
                made.norms += norm_calls(watcher.known.place_of(layer), settings, made.site.training)

    def _read_losses(self, heads: list[Head], group: Group, twin: Twin) -> None:
        """An output operator is its own loss. Run alone, it shows the gradient that it will give."""
        nodes = {node.name: (node, operator, given) for node, operator, _, given in twin.values()}
        for head, output in zip(heads, group.symbol, strict=False):
            node, operator, given = nodes[output.name]
            if operator in HEADS and (label := twin.real.arg_dict.get(node.get_children()[1].name)) is not None:
                scores, settings = given.copy(), {k: v for k, v in node.list_attr().items() if not k.startswith("__")}
                scores.attach_grad()
                with autograd.record():
                    alone = getattr(nd, operator)(scores, label, **settings)
                alone.backward()
                head.delta = array(scores.grad).reshape(head.scores.shape)
                place = self.watcher.known.place_of(self.nodes.get(node.name))
                self.watcher.loss_called(LossCall(place, HEADS[operator][0], "scores", head.output, array(label)))

    def _backward(self, original: Callable, group: Group, /, out_grads: Any = None) -> None:
        watcher = self.watcher
        if watcher.is_busy:
            return original(group, out_grads)
        made, twin = self.latest.get(group) or (None, None)
        self.latest.set(group, (made, None))
        with backward_pass(watcher, unreduced=True), Patches() as patches:
            if twin:
                patches.set(twin.real, "backward", lambda out_grads: twin.executor.backward(out_grads))
            original(group, out_grads)
            if made:
                watcher.reach(made)
