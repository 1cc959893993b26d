"""MXNet, on bound Symbol executors."""

import json
from typing import Any

import mxnet as mx
from mxnet import nd, sym

from dropbench.adapter import Adapter, Batch, Trace, each_step
from dropbench.errors import UsageError
from dropbench.network import Array, Model, Weights, is_decayed, is_matrix, is_trained, output_of, stack_of

from .network import Network, row_losses
from .optimizers import Group


def without_cudnn(symbol: sym.Symbol) -> sym.Symbol:
    """cuDNN's dropout ignores the seed, and its batch norm keeps the unbiased variance (MXNet 15662 and 21111)."""
    graph = json.loads(symbol.tojson())
    for node in graph["nodes"]:
        if node["op"] in ("Dropout", "BatchNorm"):
            node.setdefault("attrs", {})["cudnn_off"] = "True"
    return sym.load_json(json.dumps(graph))


class MXNetAdapter(Adapter):
    stacks = True
    packages = ("mxnet",)
    device = mx.cpu()

    @classmethod
    def use_device(cls, device: str) -> None:
        if device == "cuda" and not mx.context.num_gpus():
            raise UsageError("this build of MXNet sees no GPU; leave out --device, or install a CUDA build")
        cls.device = mx.gpu() if device == "cuda" else mx.cpu()

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.model, self.network = model, Network(model, stack_of(weights))
        stored = {name: self.network.in_own_layout(name, array) for name, array in weights.items()}
        self.groups = [
            Group(spec, model.schedule_steps, {name: stored[name] for name in names}, self.device)
            for spec, names in model.groups
        ]
        self.gradients = {name: array for group in self.groups for name, array in group.gradients.items()}
        self.arrays = {name: nd.array(stored[name], self.device) for name in stored if name not in self.gradients}
        self.arrays |= {name: array for group in self.groups for name, array in group.arrays.items()}
        self.constants = self.network.constants(self.device)
        self.executors: dict[tuple, Any] = {}
        mx.random.seed(seed)

    def weights(self) -> Weights:
        return {name: self.network.in_spec_layout(name, array) for name, array in self.arrays.items()}

    def step(self, batch: Batch) -> Trace:
        executor = self._executor(batch.x.shape, training=True, traced=True)
        self._backpropagate(executor, batch)
        gradients = {name: self.network.in_spec_layout(name, array) for name, array in self.gradients.items()}
        gradients |= {name: executor.grad_dict[name].asnumpy() for name in map(output_of, self.model.after_trained)}
        losses, *outputs = (output.asnumpy() for output in executor.outputs)
        self._update()
        return Trace(outputs, losses.sum(-1), gradients)

    def train(self, batches: Batch) -> None:
        # Beyond plain chains the leaner graph gives other numbers: where branches join, and with PReLU.
        executor = self._executor(batches.x.shape[1:], training=True, traced=not self.model.stacks)
        for batch in each_step(batches):
            self._backpropagate(executor, batch)
            self._update()
        nd.waitall()

    def forward(self, x: Array) -> list[Array]:
        return self._infer(x, traced=True)

    def predict(self, x: Array) -> Array:
        return self._infer(x, traced=False)[-1]

    def _layer(self, index: int, values: dict[int, sym.Symbol]) -> sym.Symbol:
        return self.network.layer(index, values)

    def _losses(self, scores: sym.Symbol, y: sym.Symbol) -> sym.Symbol:
        return row_losses(self.model, scores, y)

    def _backpropagate(self, executor: Any, batch: Batch) -> None:
        for name, array in zip(batch._fields, batch, strict=True):
            executor.arg_dict[name]._sync_copyfrom(array)
        executor.forward(is_train=True)
        executor.backward()

    def _update(self) -> None:
        spec, gradients = self.model.optimizer, [each for group in self.groups for each in group.flat_gradients]
        if spec.clip_value:
            for gradient in gradients:
                nd.clip(gradient, -spec.clip_value, spec.clip_value, out=gradient)
        if spec.clip_norm:
            factor = spec.clip_norm / nd.maximum(nd.norm(nd.concat(*gradients, dim=0)), spec.clip_norm)
            for gradient in gradients:
                gradient *= factor
        for group in self.groups:
            group.update(stacked=bool(self.network.stack))

    def _infer(self, x: Array, traced: bool) -> list[Array]:
        executor = self._executor(x.shape, training=False, traced=traced)
        executor.arg_dict["x"]._sync_copyfrom(x)
        return [output.asnumpy() for output in executor.forward(is_train=False)]

    def _executor(self, shape: tuple[int, ...], training: bool, traced: bool) -> Any:
        if (key := (shape, training, traced)) not in self.executors:
            self.executors[key] = self._bound(*key)
        return self.executors[key]

    def _bound(self, shape: tuple[int, ...], training: bool, traced: bool) -> Any:
        """The graph for one shape of batch. A traced graph also keeps each layer's output, and its gradient."""
        model, network, rows = self.model, self.network, shape[:-1]
        values, taps = network.inputs(sym.var("x")), {}

        def tap(place: int) -> None:
            """The gradient at a place is that of a zero which is added there."""
            if output_of(place) not in taps:
                taps[output_of(place)] = (*rows, *model.row_shapes[place])
                values[place] = values[place] + sym.var(output_of(place))

        for index, layer in enumerate(model.layers):
            if training and layer.kind == "batch_norm" and index not in model.after_trained:
                tap(model.sources[index][0])  # its statistics move in the backward pass, so it must have one
            values[index] = self._layer(index, values)
            if training and traced and index in model.after_trained:
                tap(index)
        heads = [sym.BlockGrad(values[index]) for index in range(len(model.layers))] if traced else []
        inputs = {"x": shape} | taps
        if training:
            heads.insert(0, sym.make_loss(self._losses(network.scores(values), sym.var("y")) * sym.var("share")))
            inputs |= {"y": rows if model.task == "multiclass" else (*rows, model.widths[-1]), "share": rows}
        arrays = {network.variable(name): array for name, array in self.arrays.items()} | self.constants
        arrays |= {name: nd.zeros(size, self.device) for name, size in inputs.items()}
        # Frozen weights get one too, or oneDNN leaves out the gradient of the bias beside them.
        frozen = {
            name: nd.zeros_like(self.arrays[name])
            for name in model.shapes
            if is_trained(name) and name not in self.gradients
        }
        gradients = {network.variable(name): array for name, array in (frozen | self.gradients).items()}
        gradients |= {name: nd.zeros(size, self.device) for name, size in taps.items()}
        graph = without_cudnn(sym.Group(heads or [network.scores(values)]))
        # oneDNN rearranges a convolution's kernel in place, which a view does not allow, so it gets a copy.
        if kernels := [network.variable(name) for name in model.shapes if is_decayed(name) and not is_matrix(name)]:
            graph = graph(**{name: sym.var(name) * 1 for name in kernels})
        return graph.bind(self.device, arrays, gradients if training else None, aux_states=arrays)
