"""JAX. This class keeps the state, and cuts what it is given to the few shapes that the programs are compiled for."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from dropbench.adapter import Adapter, Batch, Trace
from dropbench.errors import UsageError
from dropbench.network import Array, Model, Weights, is_matrix, stack_of

from .network import Network, State
from .programs import programs_of
from .settings import OPTIONS, cache_folder
from .stacks import stacked_network

MOST_VALUES, MOST_ENTRIES = 1_000_000, 64  # in the array of steps, or of tiles of rows, that one call takes
ALIGNMENT = 64  # bytes. JAX reads an array that starts at a multiple of this in place, and copies any other.


class Keys:
    """The masks' keys. Splitting them inside a program would cost more than drawing a small network's masks does."""

    def __init__(self, model: Model, seed: int) -> None:
        self.layers, self.random = len(model.layers), np.random.PCG64(seed)

    def draw(self, *shape: int) -> Array:
        """For each entry of `shape`, the data of a key for each layer."""
        return self.random.random_raw((*shape, self.layers, 1)).view(np.uint32)


class JaxAdapter(Adapter):
    stacks = True
    packages = ("jax", "equinox", "optax")
    single = Network  # of one model

    @classmethod
    def use_device(cls, device: str) -> None:
        for name, value in (OPTIONS | {"jax_platforms": device, "jax_compilation_cache_dir": cache_folder()}).items():
            jax.config.update(name, value)
        try:
            jax.devices()
        except (RuntimeError, AssertionError):
            raise UsageError("this build of JAX sees no GPU; leave out --device, or install a CUDA build") from None

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.model, self.stack = model, stack_of(weights)
        # Only a schedule needs the length of an epoch. Without one, short and whole trainings share their programs.
        compiled = model if model.optimizer.schedule else model.replace(steps_per_epoch=1)
        self.network = stacked_network(compiled) if self.stack else self.single(compiled)
        self.programs = programs_of(self.network)
        size = self.network.block
        self.blocks = [slice(first, first + size) for first in range(0, math.prod(self.stack), size)]
        self.states = [self._first_state(weights, block) for block in self.blocks]
        self.keys, self.updates = Keys(model, seed), 0
        self.buffers: dict[tuple, Array] = {}

    def weights(self) -> Weights:
        joined = self._joined([state.weights for state in self.states])
        return {name: self._turned(name, joined[name]) for name in self.model.shapes}

    def step(self, batch: Batch) -> Trace:
        traces, rows = [], batch.share.shape[-1]
        program = self.programs.train if rows <= self.model.batch_size + 1 else self.programs.train_once
        for place, arguments, _ in self._calls(Batch(*(array[None] for array in batch))):
            self.states[place], trace = jax.block_until_ready(program(self.states[place], *arguments, 1))
            traces.append(trace)
        outputs, loss, found = self._joined(traces)
        gradients = {name: self._turned(name, found[name]) for name in self.model.trained}
        gradients |= {name: self._first_rows(found[name], rows) for name in found.keys() - gradients.keys()}
        return Trace([self._first_rows(output, rows) for output in outputs], loss, gradients)

    def train(self, batches: Batch) -> None:
        for place, arguments, steps in self._calls(batches):
            self.states[place], trace = self.programs.train(self.states[place], *arguments, steps)
            trace.loss.block_until_ready()  # the next call fills the same buffers

    def forward(self, x: Array) -> list[Array]:
        return self._infer(self.programs.forward, x, sum(self.model.widths), self.network.is_transposed)

    def predict(self, x: Array) -> Array:
        return self._infer(self.programs.predict, x, self.model.inputs + self.model.widths[-1])[-1]

    def _first_state(self, weights: Weights, block: slice) -> State:
        own = {}
        for name, array in weights.items():
            models = self._turned(name, self._with_models(array))[block]
            # The last block's spare places take copies of its models, and are never read.
            own[name] = jax.device_put(np.resize(models, (self.network.block, *models.shape[1:])))
        return State(own, self.programs.first_optimizer_state(own))

    def _calls(self, batches: Batch) -> Iterator[tuple[int, tuple[Batch, Array, int], int]]:
        """For each call: the block's place; its batches, their keys and the updates so far; and the steps to take."""
        steps, rows = len(batches.x), batches.share.shape[-1]
        # A short batch is filled up with rows that have no share in the loss, unless batch norm would see them.
        full = rows if self.model.has("batch_norm") else max(rows, self.model.batch_size)
        room, size = self._room(full * self.model.inputs), self.network.block
        x, y, share = (self._with_models(array, axis=1) for array in batches)
        keys = self.keys.draw(steps, math.prod(self.stack))
        buffers = (
            self._buffer("x", (size, room, full, self.model.inputs), x.dtype),
            self._buffer("y", (size, room, full, *y.shape[3:]), y.dtype),
            self._buffer("share", (size, room, full), share.dtype),
            self._buffer("keys", (size, room, *keys.shape[2:]), keys.dtype),
        )
        staged = Batch(*buffers[:3])
        staged.share[:, :, rows:] = 0
        for place, block in enumerate(self.blocks):
            for first in range(0, steps, room):
                for buffer, array in zip(buffers, (x, y, share, keys), strict=True):
                    _copy_into(buffer, array[first : first + room, block].swapaxes(0, 1))
                yield place, (staged, buffers[3], self.updates + first), min(room, steps - first)
        self.updates += steps

    def _infer(self, program: Callable[..., Any], x: Array, values_a_row: int, transposed: bool = False) -> list[Array]:
        x = self._with_models(x)
        rows, size = x.shape[1], self.network.block
        tile, room = (1, 1) if rows == size == 1 else (self.network.tile, self._room(self.network.tile * values_a_row))
        tiles = self._buffer("tiles", (size, room, tile, self.model.inputs), x.dtype)
        found = []
        for state, block in zip(self.states, self.blocks, strict=True):
            pieces = []
            for first in range(0, rows, room * tile):
                part = x[block, first : first + room * tile]
                _copy_into(tiles.reshape(size, room * tile, -1), part)
                used = math.ceil(part.shape[1] / tile)
                outputs = [np.asarray(each)[:, :used] for each in program(state.weights, tiles, used)]
                outputs = [each.swapaxes(2, 3) if transposed else each for each in outputs]
                pieces.append([each.reshape(size, -1, *each.shape[3:]) for each in outputs])
            found.append([np.concatenate(parts, axis=1)[:, :rows] for parts in zip(*pieces, strict=True)])
        return self._joined(found)

    def _room(self, values_a_model: int) -> int:
        return min(MOST_ENTRIES, max(1, MOST_VALUES // (self.network.block * values_a_model)))

    def _buffer(self, name: str, shape: tuple[int, ...], given_type: Any) -> Array:
        if (name, shape) not in self.buffers:
            dtype = jax.dtypes.canonicalize_dtype(given_type)
            size = math.prod(shape) * dtype.itemsize
            memory = np.zeros(size + ALIGNMENT, np.uint8)
            self.buffers[name, shape] = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
        return self.buffers[name, shape]

    def _with_models(self, array: Array, axis: int = 0) -> Array:
        return array if self.stack else array.reshape(*array.shape[:axis], 1, *array.shape[axis:])

    def _joined(self, blocks: list[Any]) -> Any:
        """The blocks' arrays as those of the whole stack, or of the one model."""
        wanted = slice(*self.stack) if self.stack else 0
        return jax.tree.map(lambda *parts: np.concatenate(parts)[wanted], *blocks)

    def _first_rows(self, values: Array, rows: int) -> Array:
        if not self.stack:
            return values[:rows]
        return (values.swapaxes(1, 2) if self.network.is_transposed else values)[:, :rows]

    def _turned(self, name: str, array: Array) -> Array:
        """From the spec's layout to the network's, or back."""
        return array.swapaxes(-1, -2) if self.network.is_transposed and is_matrix(name) else array


def _copy_into(buffer: Array, part: Array) -> None:
    buffer[tuple(map(slice, part.shape))] = part
