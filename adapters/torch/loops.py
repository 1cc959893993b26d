"""PyTorch's loops as people write them: stock layers, and the optimizer as it comes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import ClassVar
from unittest.mock import patch

import torch
from torch import Tensor, nn

from dropbench.adapter import Adapter, Batch
from dropbench.loop import Loop
from dropbench.network import Array, Model, Weights

from .adapter import Network, TorchAdapter


class Scores(nn.Module):
    def __init__(self, layers: Network) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor) -> Tensor:
        return self.layers.scores(self.layers.forward(x))


class PlainLoop(Loop, TorchAdapter):
    how = "an eager loop of zero_grad, backward and step"
    tuned = False

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        super().__init__(model, weights, seed)
        self.module = self.for_inference = Scores(self.layers)

    def train(self, batches: Batch) -> None:
        self.module.train()
        for x, y in zip(self._tensor(batches.x), self._tensor(batches.y), strict=True):
            self.optimizer.zero_grad()
            self._losses(self.module(x), y).mean().backward()
            self._update()
        if self.device == "cuda":
            torch.cuda.synchronize()

    def predict(self, x: Array) -> Array:
        if self.for_inference.training:  # a server calls `eval` once
            self.for_inference.eval()
        with torch.no_grad():
            return self.for_inference(self._tensor(x)).numpy(force=True)


class CompiledLoop(PlainLoop):
    how = "an eager loop on torch.compile(model)"
    options: ClassVar[dict] = {"compile_threads": 1}

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        if self.device == "cpu" and not shutil.which(os.environ.get("CXX", "c++")):
            raise NotImplementedError("torch.compile needs a C++ compiler")
        super().__init__(model, weights, seed)
        # A script has one network. Here, others of other sizes came before, and would make these sizes dynamic.
        self.module = self.for_inference = torch.compile(self.module, dynamic=False, options=self.options)

    @classmethod
    def on_the_same_masks(cls, adapter: type[Adapter]) -> tuple[type[Adapter], type[Adapter]]:
        return adapter, CompiledOnEagerMasks


class CompiledOnEagerMasks(CompiledLoop):
    """The compiler has a generator of its own, and this is its switch for comparing with eager code."""

    options = CompiledLoop.options | {"fallback_random": True}

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        super().__init__(model, weights, seed)
        self.for_inference = Scores(self.layers)  # the loop that is timed shows its own predictions


@contextmanager
def uncached() -> Iterator[None]:
    torch.compiler.reset()
    torch._dynamo.config.cache_size_limit = 64  # past this many forms of one function, it runs eagerly
    with TemporaryDirectory() as folder, patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder):
        yield


LOOPS = {"plain": PlainLoop, "compiled": CompiledLoop}
