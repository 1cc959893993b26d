import keras
import numpy as np
import tensorflow as tf

from dropbench.adapter import Batch
from dropbench.adapters.keras import KerasAdapter
from dropbench.network import is_matrix
from faults import NORMED, PLAIN, SGD, fault, with_layers


class Misbuilt(KerasAdapter):
    """Builds the network from a spec that `mistake` has changed."""

    def __init__(self, model, weights, seed):
        super().__init__(self.mistake(model), weights, seed)


@fault("trains with dropout off")
class TrainingFlagLost(KerasAdapter):
    def _outputs(self, x, training):
        return super()._outputs(x, False)


@fault("leaves dropout on at inference")
class AlwaysTraining(KerasAdapter):
    def _outputs(self, x, training):
        return super()._outputs(x, True)


@fault("takes the keep probability for the drop rate")
class KeepProbability(Misbuilt):
    def mistake(self, model):
        return with_layers(model, "dropout", rate=0.7)


@fault("gives dropout a rate of 0.31 where the spec has 0.3")
class RateOffByOnePoint(Misbuilt):
    def mistake(self, model):
        return with_layers(model, "dropout", rate=0.31)


@fault("slope of 0.3 where the spec has 0.01", network=PLAIN | {"activation": "leaky_relu"})
class DefaultSlope(Misbuilt):
    def mistake(self, model):
        return with_layers(model, "leaky_relu", slope=keras.layers.LeakyReLU().negative_slope)


@fault("epsilon of 0.001 where the spec has 1e-05", network=NORMED)
class DefaultBatchNormEpsilon(Misbuilt):
    def mistake(self, model):
        return with_layers(model, "batch_norm", epsilon=keras.layers.BatchNormalization().epsilon)


@fault("momentum of 0.99 where the spec has 0.9", network=NORMED)
class DefaultBatchNormMomentum(Misbuilt):
    def mistake(self, model):
        return with_layers(model, "batch_norm", momentum=keras.layers.BatchNormalization().momentum)


@fault("doubles the L2 factor", optimizer=SGD | {"l2": 0.01})
class L2Copied(Misbuilt):
    def mistake(self, model):
        return model.with_optimizer(l2=0.02)


@fault("swaps coupled decay", optimizer={"kind": "adam", "l2": 0.01})
class DecoupledForCoupled(Misbuilt):
    def mistake(self, model):
        return model.with_optimizer(l2=0.0, weight_decay=0.01)


@fault("learning rate of 0.001001 where the spec has 0.001", optimizer={"kind": "adam"})
class AdamRateOffByATenthOfAPercent(Misbuilt):
    def mistake(self, model):
        return model.with_optimizer(learning_rate=0.001001)


@fault("takes max-norm over the wrong axis", optimizer=SGD | {"max_norm": 0.8})
class MaxNormAxis(KerasAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        for name in filter(is_matrix, weights):
            self.trained[name].constraint = lambda kernel: tf.clip_by_norm(kernel.value, 0.8, axes=[1])


@fault("gives two layers the same mask")
class OneSeedForAllLayers(KerasAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        self.layers[:] = [
            keras.layers.Dropout(each.rate, seed=seed) if hasattr(each, "rate") else each for each in self.layers
        ]


@fault("same masks whatever the seed")
class FixedSeed(KerasAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, 7)


@fault("approximates GELU with tanh", network=PLAIN | {"activation": "gelu"})
class ApproximateGelu(KerasAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        for index in (1, 4):
            self.layers[index].activation = lambda x: keras.activations.gelu(x, approximate=True)


@fault("weights a short last batch as a full one")
class ShortBatchAsFull(KerasAdapter):
    def _step(self, x, y, share):
        return super()._step(x, y, tf.ones_like(share) / self.model.batch_size)


@fault("fast loop parts from its traced steps just after the first evaluation")
class FastLoopGoesWrongLate(KerasAdapter):
    evaluated = False

    def predict(self, x):
        self.evaluated = True
        return super().predict(x)

    def train(self, batches):
        super().train(Batch(*(np.flip(array, 0).copy() for array in batches)) if self.evaluated else batches)
