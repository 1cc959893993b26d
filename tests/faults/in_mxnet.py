import numpy as np
from mxnet import gluon, sym

from dropbench.adapter import Batch, each_step
from dropbench.adapters.mxnet.adapter import MXNetAdapter
from faults import HALVING, NORMED, PLAIN, SGD, fault, with_layers


class OwnLayer(MXNetAdapter):
    """Builds layers of one `kind` with `build`."""

    def _layer(self, index, values):
        layer = self.model.layers[index]
        return self.build(values[index - 1], index, layer) if layer.kind == self.kind else super()._layer(index, values)


class OwnBatches(MXNetAdapter):
    """Changes each batch with `change`, both in traced steps and in the loop."""

    def _backpropagate(self, executor, batch):
        super()._backpropagate(executor, self.change(batch))


@fault("leaves dropout on at inference")
class ModeAlways(OwnLayer):
    kind = "dropout"

    def build(self, x, index, layer):
        return sym.Dropout(x, p=layer.rate, mode="always")


@fault("NaN at rate 1", network=PLAIN | {"dropout": 1.0})
class RateOne(OwnLayer):
    kind = "dropout"

    def build(self, x, index, layer):
        return sym.Dropout(x, p=layer.rate)


@fault("slope of 0.25 where the spec has 0.01", network=PLAIN | {"activation": "leaky_relu"})
class DefaultSlope(OwnLayer):
    kind = "leaky_relu"

    def build(self, x, index, layer):
        return sym.LeakyReLU(x)


@fault("ignores batch norm's stored scale", network=NORMED)
class FixGamma(OwnLayer):
    kind = "batch_norm"

    def build(self, x, index, layer):
        weights = (self.network.parameters[f"{index}.{role}"].var() for role in ("scale", "shift", "mean", "variance"))
        return sym.BatchNorm(x, *weights, eps=layer.epsilon)


@fault("uses tanh where the spec has relu")
class OtherActivation(MXNetAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(with_layers(model, "relu", kind="tanh"), weights, seed)


@fault("gradient -y at a score of 0", network={"hidden": [2]})
class GluonCrossEntropy(MXNetAdapter):
    def _losses(self, scores, y):
        return gluon.loss.SigmoidBinaryCrossEntropyLoss()(scores, y)


@fault("halves the loss", task="regression")
class GluonSquaredError(MXNetAdapter):
    def _losses(self, scores, y):
        return gluon.loss.L2Loss()(scores, y)


@fault("does not divide by the batch size", optimizer={"kind": "sgd", "learning_rate": 0.001})
class NeverDivided(OwnBatches):
    def change(self, batch):
        return batch._replace(share=np.ones_like(batch.share))


@fault("divides by the batch size twice")
class DividedTwice(OwnBatches):
    def change(self, batch):
        return batch._replace(share=batch.share / len(batch.share))


@fault("divides the gradient by the batch size again")
class TrainerDividesAgain(MXNetAdapter):
    def _backpropagate(self, executor, batch):
        super()._backpropagate(executor, batch)
        self.rows = len(batch.x)

    def _update(self):
        self.groups[0].flat_gradient /= self.rows
        super()._update()


@fault("pads a short last batch")
class PaddedBatch(MXNetAdapter):
    def step(self, batch):
        rows = np.arange(self.model.batch_size) % len(batch.x)
        return super().step(Batch(batch.x[rows], batch.y[rows], np.full(len(rows), 1 / len(rows), np.float32)))

    def train(self, batches):
        for batch in each_step(batches):
            self.step(batch)


@fault("drops a short last batch")
class DroppedBatch(OwnBatches):
    def change(self, batch):
        self.short = len(batch.x) < self.model.batch_size
        return batch

    def _update(self):
        if not self.short:
            super()._update()


@fault("runs the schedule one step early", optimizer=SGD | {"schedule": HALVING | {"kind": "exponential"}})
class ScheduleFromOne(MXNetAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        self.groups[0].optimizer.lr_scheduler = lambda update: 0.05 * 0.5 ** (update / model.schedule_steps)


@fault("epsilon of 1e-08 where the spec has 1e-07", optimizer={"kind": "adam"})
class DefaultAdamEpsilon(MXNetAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        self.groups[0].optimizer.epsilon = 1e-8
