"""The ways in which people write a framework's training loop. The adapter's own is the third, `tuned`."""

from typing import ClassVar, Literal

from dropbench.adapter import Adapter

LoopName = Literal["plain", "compiled", "tuned"]


class Loop(Adapter):
    """An adapter for one model, whose `train` and `predict` are written as a user would. A call of `train` is an epoch.

    Raise NotImplementedError from `__init__` if it cannot run here: it is then left out, with that reason.
    """

    how: ClassVar[str]  # what a user writes, in a few words
    epochs_cost_time: ClassVar[bool] = False  # whether an epoch costs more than its steps do
    setup_seconds = 0.0  # what the last call of `train` spent on work that a script does once for all its epochs

    @classmethod
    def on_the_same_masks(cls, adapter: type[Adapter]) -> tuple[type[Adapter], type[Adapter]]:
        """The adapter and this loop, as they draw the same masks from a seed. A compiler may have its own generator."""
        return adapter, cls
