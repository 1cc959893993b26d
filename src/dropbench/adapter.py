"""The contract between dropbench and a framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from dropbench.errors import UsageError
from dropbench.network import Array, Batch, Model, Trace, Weights


def each_step(batches: Batch) -> Iterator[Batch]:
    """The steps of a `Batch` whose arrays have a leading axis of steps."""
    return map(Batch, *batches)


class Adapter(ABC):
    """One network, or one stack of networks, in one framework. It never scores, splits, times or judges.

    Raise NotImplementedError from `__init__` for a model that you do not support: its checks show as skipped.
    """

    stacks: ClassVar[bool] = False  # whether weights and batches may have a leading axis of models
    conventions: ClassVar[tuple[str, ...]] = ()  # declared departures from the spec; see judge/conventions.py
    packages: ClassVar[tuple[str, ...]] = ()  # imported modules whose versions the results depend on

    @classmethod
    def use_device(cls, device: str) -> None:
        """Called once, before any network is built."""
        if device != "cpu":
            raise UsageError("it runs on the CPU only; leave out --device")

    @abstractmethod
    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        """Build the network on a copy of `weights`, named as in `model.shapes`. `seed` must fix the masks."""

    @abstractmethod
    def weights(self) -> Weights:
        """The current weights and running statistics, once all pending work is done."""

    @abstractmethod
    def step(self, batch: Batch) -> Trace:
        """Take one training step with dropout on, and show it."""

    @abstractmethod
    def forward(self, x: Array) -> list[Array]:
        """Each layer's output in inference mode."""

    def train(self, batches: Batch) -> None:
        """Take a step for each entry of the leading axis, and return when they are done. Override it for speed."""
        for batch in each_step(batches):
            self.step(batch)

    def predict(self, x: Array) -> Array:
        """The scores in inference mode, as (rows, outputs). Override it for speed, or if there are several outputs."""
        return self.forward(x)[-1]
