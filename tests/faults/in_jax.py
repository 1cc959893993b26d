import equinox as eqx
import jax
import numpy as np
import optax

from dropbench.adapters.jax.adapter import JaxAdapter
from dropbench.adapters.jax.network import Network
from faults import HALVING, PLAIN, SGD, fault


def with_layer(kind, apply):
    """A network in which `apply(layer, call, x)` computes the layers of one kind."""

    class OwnLayer(Network):
        def apply(self, layer, call, *x):
            return (apply if layer.kind == kind else super().apply)(layer, call, *x)

    return OwnLayer


def with_optimizer(build):
    """A network that trains with the optax optimizer `build(spec, rate)`."""

    class OwnOptimizer(Network):
        def optimizer(self, earlier):
            return optax.chain(build(self.model.optimizer, self.rate(self.model.optimizer, earlier)), optax.scale(-1))

    return OwnOptimizer


class OwnKeys(JaxAdapter):
    def __init__(self, model, weights, seed):
        super().__init__(model, weights, seed)
        draw = self.keys.draw
        self.keys.draw = lambda *shape: np.broadcast_to(self.change(keys := draw(*shape)), keys.shape)


@fault("reuses a mask from one step to another")
class KeyNeverSplit(OwnKeys):
    def change(self, keys):
        return vars(self).setdefault("first", keys[:1])


@fault("gives two layers the same mask")
class OneKeyForAllLayers(OwnKeys):
    def change(self, keys):
        return keys[:, :, :1]


@fault("stack", stack=True)
class OneKeyForAllModels(OwnKeys):
    def change(self, keys):
        return keys[:, :1]


@fault("leaves dropout on at inference")
class InferenceModeForgotten(JaxAdapter):
    single = with_layer(
        "dropout",
        lambda layer, call, x: eqx.nn.Dropout(layer.rate)(x, key=call.key if call.training else jax.random.key(0)),
    )


@fault("takes the keep probability for the drop rate")
class BernoulliOfTheRate(JaxAdapter):
    single = with_layer(
        "dropout",
        lambda layer, call, x: (
            x * jax.random.bernoulli(call.key, layer.rate, x.shape) / layer.rate if call.training else x
        ),
    )


@fault("approximates GELU with tanh", network=PLAIN | {"activation": "gelu"})
class DefaultGelu(JaxAdapter):
    single = with_layer("gelu", lambda layer, call, x: jax.nn.gelu(x))


@fault("halves the loss", task="regression")
class OptaxL2Loss(JaxAdapter):
    class single(Network):
        def losses(self, scores, y):
            return optax.l2_loss(scores, y)[:, 0]


@fault("outside the velocity", optimizer=SGD | {"schedule": HALVING})
class OptaxSgd(JaxAdapter):
    single = with_optimizer(lambda spec, rate: optax.sgd(rate, spec.momentum))


@fault("after bias correction", optimizer={"kind": "adam", "epsilon": 1e-3})
class OptaxAdam(JaxAdapter):
    single = with_optimizer(lambda spec, rate: optax.adam(rate, eps=spec.epsilon))
