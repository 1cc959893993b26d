"""PyTorch's tensors, as the watcher reads them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dropbench.network import Array
from dropbench.scripts.events import Framework


def array(tensor: Tensor) -> Array:
    with torch._C.DisableTorchFunction():
        plain = tensor.detach().cpu()
        plain = plain.to_dense() if plain.is_sparse else plain
        return (plain.half() if plain.dtype == torch.bfloat16 else plain).numpy().copy()


TORCH = Framework("torch", array)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)
