"""A network's compiled programs. Compiling takes as long as thousands of steps, so there are as few as possible.

Each takes a block of models. Its loop takes arrays of a fixed length, and is told how many of their entries to use.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dropbench.adapter import Batch, Trace

from .network import Network, State, Tensors
from .operations import Tensor

# The first pass would remove the barriers between layers, and the second cannot compile them.
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"}
FOR_SPEED = KEEP_BARRIERS | {
    "xla_cpu_copy_insertion_use_region_analysis": True
}  # finds that weights can be updated in place
# Quick to compile, and slow to run.
FOR_FEW_CALLS = KEEP_BARRIERS | {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


class Programs:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.train = jax.jit(self._train, donate_argnums=0, compiler_options=FOR_SPEED)
        self.train_once = jax.jit(self._train, compiler_options=FOR_FEW_CALLS)
        self.forward = jax.jit(
            partial(self._tiled, lambda weights, x: network.outputs(weights, x)[0]), compiler_options=FOR_FEW_CALLS
        )
        self.predict = jax.jit(partial(self._tiled, lambda weights, x: [network.infer(weights, x)]))
        self._first_state = jax.jit(network.for_a_block(network.first_optimizer_state))

    def first_optimizer_state(self, weights: Tensors) -> Any:
        """All of it starts at zero, so nothing need be compiled."""
        shapes = self._first_state.eval_shape(weights)
        return jax.device_put(jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes))

    def _train(self, state: State, batches: Batch, keys: Tensor, earlier: Tensor, steps: Tensor) -> tuple[State, Trace]:
        """It keeps the last step's trace, so that the steps that are checked are the very code that trains."""

        def of_one_model(state: State, batches: Batch, keys: Tensor) -> tuple[State, Trace]:
            @jax.jit
            def step(index: Tensor, state: State) -> tuple[State, Trace]:
                batch = Batch(*(array[index] for array in batches))
                return self.network.step(state, batch, keys[index], earlier + index)

            first = jnp.int32(0)
            if len(keys) == 1:  # a loop would first fill a trace with zeros, which is slow for a large batch
                return step(first, state)
            empty = jax.tree.map(jnp.empty_like, jax.eval_shape(step, first, state)[1])
            return jax.lax.fori_loop(first, steps, lambda index, last: step(index, last[0]), (state, empty))

        return self.network.for_a_block(of_one_model)(state, batches, keys)

    def _tiled(
        self, function: Callable[..., list[Tensor]], weights: Tensors, tiles: Tensor, used: Tensor
    ) -> list[Tensor]:
        """What `function` gives for each tile of rows that is used."""
        outputs_of = jax.jit(function)

        def of_one_model(weights: Tensors, tiles: Tensor) -> list[Tensor]:
            def fill(index: Tensor, outputs: list[Tensor]) -> list[Tensor]:
                pairs = zip(outputs, outputs_of(weights, tiles[index]), strict=True)
                return [jax.lax.dynamic_update_index_in_dim(whole, part, index, 0) for whole, part in pairs]

            empty = [jnp.empty((len(tiles), *each.shape)) for each in jax.eval_shape(outputs_of, weights, tiles[0])]
            return jax.lax.fori_loop(0, used, fill, empty)

        return self.network.for_a_block(of_one_model)(weights, tiles)


@lru_cache(maxsize=32)  # each holds memory maps, of which a process may have only so many
def programs_of(network: Network) -> Programs:
    return Programs(network)
