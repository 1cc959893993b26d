import numpy as np
import torch
from torch import nn

from dropbench.adapter import Batch
from dropbench.adapters.torch import TorchAdapter
from faults import HALVING, NORMED, SGD, fault, with_layers


class OwnDropout(TorchAdapter):
    """Replaces each dropout layer's forward pass with `drop`."""

    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        self.seed = seed
        for layer in self.layers:
            if isinstance(layer, nn.Dropout):
                layer.forward = lambda x, layer=layer: (
                    self.drop(x, layer.p) if layer.training else self.infer(x, layer.p)
                )

    def drop(self, x, rate):
        return nn.functional.dropout(x, rate)

    def infer(self, x, rate):
        return x


@fault("leaves dropout on at inference")
class FunctionalDropout(OwnDropout):
    infer = OwnDropout.drop


@fault("changes its input at inference")
class ScaledAtInference(OwnDropout):
    def infer(self, x, rate):
        return x * (1 - rate)


@fault("does not scale the values")
class Unscaled(OwnDropout):
    def drop(self, x, rate):
        return x * (torch.rand_like(x) >= rate)


@fault("values where the rate is 0.3")
class ShareOffByOnePoint(OwnDropout):
    def drop(self, x, rate):
        return x * (torch.rand_like(x) >= rate + 0.01) / (1 - rate)


@fault("does not apply dropout's mask in the backward pass")
class NoMaskBackward(OwnDropout):
    def drop(self, x, rate):
        return nn.functional.dropout(x, rate).detach() + (x - x.detach())


@fault("gives rows of a batch the same mask")
class OneMaskForAllRows(OwnDropout):
    def drop(self, x, rate):
        return x * nn.functional.dropout(torch.ones(x.shape[-1]), rate)


@fault("drops units in a pattern")
class UnitsInPairs(OwnDropout):
    def drop(self, x, rate):
        return x * nn.functional.dropout(torch.ones_like(x[..., ::2]), rate).repeat_interleave(2, -1)


@fault("gives stacked models the same mask", stack=True)
class OneMaskForAllModels(OwnDropout):
    def drop(self, x, rate):
        return x * nn.functional.dropout(torch.ones(x.shape[-2:]), rate)


@fault("reuses a mask from one step to another")
class ReseededEachEpoch(TorchAdapter):
    def _backpropagate(self, *batch, **options):
        if self.updates and self.updates % self.model.steps_per_epoch == 0:
            torch.manual_seed(torch.initial_seed())
        return super()._backpropagate(*batch, **options)


@fault("trains with dropout off, from step 9 on")
class StaysInEvalMode(TorchAdapter):
    def predict(self, x):
        outputs = super().predict(x)
        self.layers.train = lambda mode=True: None
        return outputs


@fault("seed does not fix its masks")
class Unseeded(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, int(np.random.default_rng().integers(2**31)))


@fault("applies softmax or sigmoid before a loss", task="multiclass")
class SoftmaxTwice(TorchAdapter):
    def _losses(self, scores, y):
        return super()._losses(scores.softmax(-1), y)


@fault("broadcasts targets", task="regression")
class BroadcastTargets(TorchAdapter):
    def _losses(self, scores, y):
        return ((scores - y.squeeze(-1)) ** 2).mean(-1)


@fault("learning rate of 0.05005 where the spec has 0.05")
class RateOffByATenthOfAPercent(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model.with_optimizer(learning_rate=0.05005), weights, seed)


@fault("learning rate of 0.0505 where the spec has 0.05, from step 17 on")
class RateChangesLate(TorchAdapter):
    def _update(self):
        if self.updates == 16:
            self.optimizer.param_groups[0]["lr"] *= 1.01
            for state in self.optimizer.state.values():
                state["momentum_buffer"] /= 1.01
        super()._update()


@fault("keeps the learning rate outside the velocity", optimizer=SGD | {"schedule": HALVING})
class OwnMomentumForm(TorchAdapter):
    def _update(self):
        self.optimizer.step()
        self.schedule.step()


@fault("adds Adam's epsilon after bias correction", optimizer={"kind": "adam"})
class OwnAdam(TorchAdapter):
    def _update(self):
        self.optimizer.step()


@fault("adds RMSprop's epsilon outside the root", optimizer={"kind": "rmsprop"})
class UndeclaredRMSprop(TorchAdapter):
    conventions = ()


@fault("keeps an unbiased running variance", network=NORMED)
class UndeclaredVariance(TorchAdapter):
    conventions = ()


@fault("gives batch norm's momentum to the new value", network=NORMED)
class MomentumCopied(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(with_layers(model, "batch_norm", momentum=0.1), weights, seed)


@fault("decays biases", optimizer=SGD | {"l2": 0.01})
class DecaysEverything(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        self.optimizer.param_groups[1]["weight_decay"] = 0.01


@fault("fast loop drops a short last batch")
class FastLoopDropsLast(TorchAdapter):
    def train(self, batches):
        if batches.x.shape[-2] == self.model.batch_size:
            super().train(batches)


@fault("fast loop parts from its traced steps")
class FastLoopRateOff(TorchAdapter):
    def train(self, batches):
        super().train(Batch(batches.x, batches.y, batches.share * np.float32(1.001)))


@fault("uses a square matrix transposed")
class SquareNotTransposed(TorchAdapter):
    def __init__(self, model, weights, seed):
        square = {name: array.T for name, array in weights.items() if array.shape == (24, 24)}
        super().__init__(model, weights | square, seed)
        honest = self.layers.in_spec_layout
        self.layers.in_spec_layout = lambda name, tensor: honest(name, tensor.T if name in square else tensor)


@fault("does not start from the weights that it is given")
class OwnFirstWeights(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights | {"0.bias": weights["0.bias"] + np.float32(0.01)}, seed)


@fault("clip value of 0.05 where the spec has none")
class ClipsGradients(TorchAdapter):
    def _update(self):
        nn.utils.clip_grad_value_(self.trained.values(), 0.05)
        super()._update()


@fault("label smoothing of 0.001 where the spec has 0", task="multiclass")
class SmoothsLabels(TorchAdapter):
    def _losses(self, scores, y):
        return nn.functional.cross_entropy(scores, y, reduction="none", label_smoothing=0.001)


@fault("changes weights or running statistics when it predicts", network={"hidden": [24], "batch_norm": True})
class LearnsFromTestRows(TorchAdapter):
    def predict(self, x):
        outputs = super().predict(x)
        self.tensors["1.mean"] += 0.01
        return outputs


@fault("no known convention or mistake explains this")
class SquashesGradients(TorchAdapter):
    def _update(self):
        for tensor in self.trained.values():
            tensor.grad = tensor.grad / (1 + 10 * tensor.grad.abs())
        super()._update()


@fault("never clears its gradients")
class NeverClears(TorchAdapter):
    def _backpropagate(self, *batch, **options):
        earlier = {name: tensor.grad for name, tensor in self.trained.items() if tensor.grad is not None}
        found = super()._backpropagate(*batch, **options)
        for name, gradient in earlier.items():
            self.trained[name].grad += gradient
        return found


@fault("gives SGD an L2 penalty of 0.005 where the spec has 0.01; and it decays biases", optimizer=SGD | {"l2": 0.01})
class HalfTheL2OnEverything(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        for group in self.optimizer.param_groups:
            group["weight_decay"] = 0.005


@fault("learning rate of 0.1 where the spec has 0.05, and gives SGD a momentum of 0.8")
class RateAndMomentum(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model.with_optimizer(learning_rate=0.1, momentum=0.8), weights, seed)


@fault("epsilon of 0.001 where the spec has 1e-05; and it uses tanh where the spec has relu", network=NORMED)
class TwoWrongLayers(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(
            with_layers(with_layers(model, "relu", kind="tanh"), "batch_norm", epsilon=1e-3), weights, seed
        )


@fault("predict() gives other outputs than its forward()")
class PredictsWholeChunksOnly(TorchAdapter):
    def predict(self, x):
        scores = super().predict(x).copy()
        scores[len(x) // 256 * 256 or len(x) :] = 0
        return scores


@fault("predict() gives other outputs than its forward()")
class SquashesOneRow(TorchAdapter):
    def predict(self, x):
        return np.tanh(super().predict(x)) if len(x) == 1 else super().predict(x)


@fault("values where the rate is 0.5", network={"hidden": [1, 1], "dropout": 0.5})
class NarrowAndOffByOnePoint(ShareOffByOnePoint):
    pass


@fault("same masks whatever the seed", network={"hidden": [1], "dropout": 0.99})
class NarrowWithFixedSeed(TorchAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, 7)
