"""MXNet's loops as people write them: Gluon blocks, `autograd.record` and a `Trainer`."""

from contextlib import nullcontext
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd, sym

from dropbench.adapter import Batch
from dropbench.loop import Loop
from dropbench.network import Array, Model, Optimizer, Weights, index_and_role, is_decayed

from .adapter import MXNetAdapter
from .network import Network, row_losses
from .optimizers import Group, build_optimizer


class Scores(gluon.HybridBlock):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        for block in dict.fromkeys(block for block in network.blocks if block is not None):
            self.register_child(block)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        values = self.network.inputs(x)
        for index in range(len(self.network.blocks)):
            values[index] = self.network.layer(index, values)
        return self.network.scores(values)


class Losses(gluon.HybridBlock):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def hybrid_forward(self, F: Any, scores: Any, y: Any) -> Any:
        return row_losses(self.model, scores, y, F).mean()


class TrainerGroup(Group):
    def __init__(self, spec: Optimizer, schedule_steps: int, parameters: dict[str, gluon.Parameter]) -> None:
        self.spec, self.optimizer = spec, build_optimizer(spec, schedule_steps)
        self.trainer = gluon.Trainer(list(parameters.values()), self.optimizer)
        self.gradients = {name: parameter.grad() for name, parameter in parameters.items()}
        self.flat_gradients = [gradient.reshape(-1) for gradient in self.gradients.values()]
        self.matrices = {name: parameter.data() for name, parameter in parameters.items() if is_decayed(name)}

    def apply(self) -> None:
        self.trainer.step(1)  # the loss is a mean already


class PlainLoop(Loop, MXNetAdapter):
    how = "Gluon, with autograd.record and Trainer.step"
    operators = nd

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.model, self.network = model, Network(model, F=self.operators)
        parameters = self.network.parameters
        # A bias gets no gradient unless its matrix does, so a layer is frozen only if all its weights are.
        trained_layers = {index_and_role(name)[0] for name in model.trained}
        for name, parameter in parameters.items():
            if index_and_role(name)[0] not in trained_layers:
                parameter.grad_req = "null"
            parameter.initialize(ctx=self.device)
            parameter.set_data(nd.array(self.network.in_own_layout(name, weights[name])))
        self.network.constants(self.device)
        self.arrays = {name: parameter.data() for name, parameter in parameters.items()}
        self.groups = [
            TrainerGroup(spec, model.schedule_steps, {name: parameters[name] for name in names})
            for spec, names in model.groups
        ]
        self.scores, self.loss = Scores(self.network), Losses(model)
        mx.random.seed(seed)

    def train(self, batches: Batch) -> None:
        for x, y in zip(nd.array(batches.x, self.device), nd.array(batches.y, self.device), strict=True):
            with autograd.record():
                loss = self.loss(self.scores(x), y)
            loss.backward()
            self._update()
        nd.waitall()

    def predict(self, x: Array) -> Array:
        return self.scores(nd.array(x, self.device)).asnumpy()


class CompiledLoop(PlainLoop):
    how = "Gluon after hybridize, with static_alloc and static_shape"
    operators = sym

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        super().__init__(model, weights, seed)
        for block in (self.scores, self.loss):
            block.hybridize(static_alloc=True, static_shape=True)


uncached = nullcontext
LOOPS = {"plain": PlainLoop, "compiled": CompiledLoop}
