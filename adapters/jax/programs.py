"""A network's compiled programs. Compiling takes as long as thousands of steps, so there are as few as possible.

Each takes a block of models. Its loop takes arrays of a fixed length, and is told how many of their entries to use.
"""

from functools import lru_cache, partial

import jax
import jax.numpy as jnp

from dropbench.adapter import Batch, Trace

from .network import Network, State, Tensors
from .operations import Tensor

FOR_SPEED = {"xla_cpu_copy_insertion_use_region_analysis": True}  # finds that weights can be updated in place
FOR_FEW_CALLS = {"xla_backend_optimization_level": 0}


class Programs:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.step = jax.jit(self._step, compiler_options=FOR_FEW_CALLS)
        self.train = jax.jit(self._train, donate_argnums=0, compiler_options=FOR_SPEED)
        self.forward = jax.jit(partial(self._infer, first=0), compiler_options=FOR_FEW_CALLS)
        self.predict = jax.jit(partial(self._infer, first=-1))
        self.first_optimizer_state = jax.jit(network.for_a_block(network.first_optimizer_state))
        self._traced_once = jax.jit(self._block_step, inline=True)

    def _block_step(self, state: State, batch: Batch, keys: Tensor, earlier: Tensor) -> tuple[State, Trace]:
        return self.network.for_a_block(partial(self.network.step, earlier=earlier))(state, batch, keys)

    def _step(self, state: State, batches: Batch, keys: Tensor, earlier: Tensor, index: Tensor) -> tuple[State, Trace]:
        return self._traced_once(state, Batch(*(array[index] for array in batches)), keys[index], earlier + index)

    def _train(self, state: State, batches: Batch, keys: Tensor, earlier: Tensor, steps: Tensor) -> State:
        def take_step(index: Tensor, state: State) -> State:
            return self._step(state, batches, keys, earlier, index)[0]

        return jax.lax.fori_loop(0, steps, take_step, state)

    def _infer(self, weights: Tensors, tiles: Tensor, used: Tensor, first: int) -> list[Tensor]:
        """The outputs of the layers from `first` on, for the tiles of rows that are used."""
        outputs_of = jax.jit(self.network.for_a_block(lambda own, x: self.network.outputs(own, x)[0][first:]))

        def fill(index: Tensor, outputs: list[Tensor]) -> list[Tensor]:
            pairs = zip(outputs, outputs_of(weights, tiles[index]), strict=True)
            return [jax.lax.dynamic_update_index_in_dim(whole, part, index, 0) for whole, part in pairs]

        empty = [jnp.empty((len(tiles), *each.shape)) for each in jax.eval_shape(outputs_of, weights, tiles[0])]
        return jax.lax.fori_loop(0, used, fill, empty)


@lru_cache(maxsize=32)  # each holds memory maps, of which a process may have only so many
def programs_of(network: Network) -> Programs:
    return Programs(network)
