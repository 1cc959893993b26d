"""JAX's loops as people write them. Every tutorial compiles the step, so the plain loop does too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from dropbench.adapter import Batch
from dropbench.loop import Loop
from dropbench.network import Array, Model, Weights

from .adapter import JaxAdapter, Keys
from .network import Network, State
from .programs import programs_of


class PlainLoop(Loop, JaxAdapter):
    how = "a Python loop over a step under jax.jit"

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        network = Network(model, generator=None)
        own = jax.device_put(weights)
        self.state = State(own, network.first_optimizer_state(own))
        self.keys, self.updates = Keys(model, seed), 0
        self.update = jax.jit(lambda *arguments: network.step(*arguments)[0])
        self.infer = jax.jit(network.infer)

    def weights(self) -> Weights:
        return jax.device_get(self.state.weights)

    def train(self, batches: Batch) -> None:
        for keys, *batch in zip(self.keys.draw(len(batches.x)), *batches, strict=True):
            self.state = self.update(self.state, Batch(*batch), keys, self.updates)
            self.updates += 1
        jax.block_until_ready(self.state)

    def predict(self, x: Array) -> Array:
        return np.asarray(self.infer(self.state.weights, x))


class CompiledLoop(PlainLoop):
    how = "the whole epoch under jax.jit, with lax.scan"

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        super().__init__(model, weights, seed)

        def epoch(state: State, *steps: Any) -> State:
            return jax.lax.scan(lambda state, step: (self.update(state, *step), None), state, steps)[0]

        self.epoch = jax.jit(epoch, donate_argnums=0)

    def train(self, batches: Batch) -> None:
        earlier = self.updates + np.arange(steps := len(batches.x), dtype=np.int32)
        self.state = jax.block_until_ready(self.epoch(self.state, batches, self.keys.draw(steps), earlier))
        self.updates += steps


@contextmanager
def uncached() -> Iterator[None]:
    programs_of.cache_clear()
    _use_the_cache(False)
    try:
        yield
    finally:
        _use_the_cache(True)


def _use_the_cache(used: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", used)
    compilation_cache.reset_cache()


LOOPS = {"plain": PlainLoop, "compiled": CompiledLoop}
