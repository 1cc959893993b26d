"""Keras's loops as people write them: a model, `compile`, `fit` and `predict`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any, ClassVar

import keras
import tensorflow as tf

from dropbench.adapter import Adapter, Batch
from dropbench.loop import Loop
from dropbench.network import Array, Model, Weights

from .adapter import KerasAdapter


class PlainLoop(Loop, KerasAdapter):
    how = "model.fit and model.predict"
    epochs_cost_time = True
    switches: ClassVar[dict[str, Any]] = {}

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        spec = model.optimizer
        if len(model.groups) > 1:
            raise NotImplementedError("fit takes one optimizer, and this network's layers train with several")
        if model.groups[0][0].l2 and (spec.clip_value or spec.clip_norm):
            raise NotImplementedError("fit would clip the gradient of the L2 penalty too")
        if spec.weight_decay and any(getattr(layer, "rate", 0) == 1 for layer in model.layers):
            raise NotImplementedError("fit does not decay the weights before a dropout rate of 1")
        super().__init__(model, weights, seed)
        for name, variable in self.network.variables.items():
            variable.trainable = name in self.trained
        ((optimizer, _),) = self.optimizers
        optimizer.clipvalue, optimizer.global_clipnorm = spec.clip_value, spec.clip_norm
        x = keras.Input((model.inputs,))
        self.whole = keras.Model(x, self.network.scores(self.network.outputs(x, training=None)))
        self.whole.compile(optimizer, self._loss, **self.switches)

    def train(self, batches: Batch) -> None:
        x, y = (array.reshape(-1, *array.shape[2:]) for array in (batches.x, batches.y))
        start = perf_counter()

        def begun(_: Any) -> None:
            self.setup_seconds = perf_counter() - start

        clock = keras.callbacks.LambdaCallback(on_train_begin=begun)
        self.whole.fit(x, y, batch_size=batches.x.shape[1], shuffle=False, verbose=0, callbacks=[clock])

    def predict(self, x: Array) -> Array:
        return self.whole.predict(x, batch_size=len(x), verbose=0)

    def _loss(self, y: Any, scores: Any) -> Any:
        return self._losses(scores, keras.ops.cast(y, "int64") if self.model.task == "multiclass" else y)


class CompiledLoop(PlainLoop):
    how = "fit and predict, with jit_compile=True and steps_per_execution=32"
    switches: ClassVar[dict[str, Any]] = {"jit_compile": True, "steps_per_execution": 32}

    @classmethod
    def on_the_same_masks(cls, adapter: type[Adapter]) -> tuple[type[Adapter], type[Adapter]]:
        return AdapterOnXlaMasks, cls


class AdapterOnXlaMasks(KerasAdapter):
    """XLA draws other masks from a seed than TensorFlow's kernels do, so here it runs the random layers alone."""

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        super().__init__(model, weights, seed)
        for index in model.noise:
            self.network.calls[index] = partial(_compiled, self.network.calls[index])


def _compiled(call: Callable[..., Any], layer: Any, x: Any) -> Any:
    return tf.function(lambda given: call(layer, given), jit_compile=True, autograph=False)(x)


uncached = nullcontext
LOOPS = {"plain": PlainLoop, "compiled": CompiledLoop}
