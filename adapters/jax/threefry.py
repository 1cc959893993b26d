"""JAX's default generator with its rounds unrolled. It gives the very same bits.

On a CPU, JAX keeps the rounds in a loop, which passes over the whole mask five times and is slower to compile.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl

from dropbench.network import Shape

from .operations import Tensor

# The constants of Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011).
ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
PARITY = np.uint32(0x1BD11BDA)


def _random_bits(key: Tensor, bit_width: int, shape: Shape) -> Tensor:
    if bit_width != 32:
        return threefry_prng_impl.random_bits(key, bit_width, shape)
    size = math.prod(shape)
    pairs = math.ceil(size / 2)
    counts = jnp.arange(pairs, dtype=np.uint32)
    keys = key[0], key[1], key[0] ^ key[1] ^ PARITY
    first, second = counts + keys[0], (counts + pairs) % size + keys[1]
    for group in range(1, 6):
        for places in map(np.uint32, ROTATIONS[(group - 1) % 2]):
            first = jax.lax.add(first, second)
            rotated = jax.lax.shift_left(second, places) | jax.lax.shift_right_logical(second, np.uint32(32 - places))
            second = jax.lax.bitwise_xor(first, rotated)
        first, second = first + keys[group % 3], second + keys[(group + 1) % 3] + group
    return jnp.concatenate([first, second])[:size].reshape(shape)


UNROLLED = define_prng_impl(
    key_shape=threefry_prng_impl.key_shape,
    seed=threefry_prng_impl.seed,
    split=threefry_prng_impl.split,
    fold_in=threefry_prng_impl.fold_in,
    random_bits=_random_bits,
    name="unrolled_threefry",
    tag="unrolled",
)
