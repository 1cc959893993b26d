"""Record an adapter's steps for the judge."""

import numpy as np

from dropbench.adapter import Adapter
from dropbench.errors import JobError
from dropbench.execution.job import Host
from dropbench.judge.judge import Judge
from dropbench.judge.shadow import Step
from dropbench.network import Array, Batch, Model, Trace, Weights, copied


def judge_for(host: Host, model: Model, optimizer: bool = True) -> Judge:
    return Judge(model, host.adapter.conventions, optimizer=optimizer, tick=lambda: host.tick(None))


def layer_outputs(model: Model, outputs: list[Array]) -> list[Array]:
    if len(outputs) != len(model.layers):
        raise JobError(f"the adapter gave {len(outputs)} outputs; give one for each of {len(model.layers)} layers")
    return [np.array(output) for output in outputs]


def first_step(network: Adapter, model: Model, batch: Batch, number: int = 0) -> Step:
    return _recorded(network, model, batch, number, copied(network.weights()), None)


def next_step(network: Adapter, model: Model, batch: Batch, last: Step | None) -> Step:
    if last is None:
        return first_step(network, model, batch)
    return _recorded(network, model, batch, last.number + 1, last.after, last.trace.gradients)


def _recorded(
    network: Adapter, model: Model, batch: Batch, number: int, before: Weights, earlier: Weights | None
) -> Step:
    outputs, loss, gradients = network.step(Batch(*map(np.copy, batch)))
    trace = Trace(layer_outputs(model, outputs), np.array(loss), copied(gradients))
    return Step(number, batch, before, trace, copied(network.weights()), earlier=earlier)
