"""What Gluon blocks and symbols share as a user's model: how one is described, and traced for the proof."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from itertools import takewhile
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, nd

from dropbench.errors import UsageError
from dropbench.network import Array, BatchNorm, Dropout, Noise, Operation, Shape, Weights, output_of
from dropbench.network.operations.activations import Activation
from dropbench.network.operations.arithmetic import Affine
from dropbench.network.operations.arrangement import Flatten
from dropbench.network.operations.unknown import Unknown
from dropbench.porting.graph import Graph
from dropbench.porting.portable import Original, Portable, ShapeNeeded, Traced, check_size

from .files import cause
from .recorder import Run, Stored
from .shapes import Guess
from .tape import Tape, as_array, listed


def _ignores_shape(layer: Operation) -> bool:
    if isinstance(layer, Dropout):
        return layer.shared_along is None
    return isinstance(layer, Activation | Affine | Flatten | Noise)


class MXNetModel(Original):
    device = mx.cpu()
    names: list[str]  # of its inputs
    layers: list[Operation]  # as last described
    shapes: list[Shape]  # of their outputs
    flattened: list[str]

    @abstractmethod
    def stated_shapes(self) -> list[Shape] | None: ...

    @abstractmethod
    def guess(self, name: str) -> Guess: ...

    @abstractmethod
    def on_copies(self) -> AbstractContextManager[list[Stored]]:
        """Makes the model run on copies of its arrays, as a call may change them."""

    @abstractmethod
    def run(self, tape: Tape, inputs: list[nd.NDArray], stored: list[Stored]) -> Any: ...

    def prepare(self, shapes: Sequence[Shape]) -> None:
        """Before the first call on rows of these shapes."""

    def annotate(self, graph: Graph) -> None:
        """Adds what the recorded operators do not show."""

    def describe(self, shapes: Sequence[Shape] | None) -> Portable:
        stated = self.stated_shapes()
        guesses = {} if shapes or stated else {name: self.guess(name) for name in self.names}
        shapes = shapes or stated or [guess.shape for guess in guesses.values()]
        self.flattened = [name for name, guess in guesses.items() if guess.flattened]
        check_size(values=sum(map(math.prod, shapes)))
        try:
            self.prepare(shapes)
            run = self._recorded([np.zeros((2, *shape), np.float32) for shape in shapes], training=True)
        except UsageError:
            raise
        except Exception as error:
            given = " and ".join(map(str, shapes))
            raise UsageError(f"it cannot take rows of shape {given}: {cause(error)}") from None
        with closing(run):
            before_weights = takewhile(lambda step: not step.weights, run.reading.steps)
            if self.flattened and not all(_ignores_shape(step.layer) for step in before_weights):
                raise ShapeNeeded("what it does before it flattens a row depends on that")
            graph = run.graph()
            self.layers = [step.layer for step in run.reading.steps]
            self.shapes = [graph.shapes[index] for index in range(len(self.layers))]
            self._hold_to_inference(graph, [np.zeros((1, *shape), np.float32) for shape in shapes])
            for name in (name for name, guess in guesses.items() if len(guess.shape) > 1):
                shape = ",".join(map(str, guesses[name].shape))
                graph.notes.append(f"the input {name!r} is taken to have the shape {shape}, which fits the weights")
            self.annotate(graph)
            return run.portable(graph, states_shapes=list(shapes) == stated)

    def trace(self, inputs: list[Array], deltas: list[Array] | None) -> Traced:
        training = deltas is not None
        with closing(self._recorded(inputs, training, tapped=training)) as run:
            reading, steps = run.reading, run.reading.aligned(self.layers)
            results = [value.array.reshape(-1, *value.shape) for value in reading.program.outputs]
            outputs: list[Array | None] = [None] * len(steps)
            skipped = [layer for layer, step in zip(self.layers, steps, strict=True) if step is None]
            # Only dropout may be left out, and only at inference.
            may_skip = not training and all(isinstance(layer, Noise) for layer in skipped)
            if len(steps) - len(skipped) < len(reading.steps) or (skipped and not may_skip):
                return Traced(results, outputs, {}, {})
            for index, step in enumerate(steps):
                if step and step.value and step.value.shape == self.shapes[index]:
                    outputs[index] = reading.output(step)
            if deltas is None:
                return Traced(results, outputs, {}, {})
            return Traced(results, outputs, self._gradients(run, deltas), run.statistics())

    def _gradients(self, run: Run, deltas: list[Array]) -> Weights:
        reading, tape, results = run.reading, run.tape, listed(run.result)
        shaped = (delta.reshape(result.shape) for delta, result in zip(deltas, results, strict=True))
        try:
            autograd.backward(results, [as_array(delta, self.device) for delta in shaped])
        except mx.MXNetError:
            if any(isinstance(layer, Unknown) for layer in self.layers):  # some operators have no gradient
                return {}
            raise
        gradients = {
            name: to_spec(tape.live[value].grad.asnumpy())
            for name, (value, to_spec) in reading.weights().items()
            if value.trained and value.call is None
        }
        seen = {~number: value for number, value in enumerate(tape.inputs.values())}
        seen |= {index: step.value for index, step in enumerate(reading.steps) if step.value}
        for place, value in seen.items():
            tap = tape.taps.get(value, tape.live[value])
            if tap.grad is not None and len(value.array) == reading.program.rows:
                gradients[output_of(place)] = tap.grad.asnumpy().reshape(-1, *value.shape)
        return gradients

    def _recorded(self, inputs: list[Array], training: bool, tapped: bool = False) -> Run:
        arrays = [as_array(each, self.device) for each in inputs]
        with self.on_copies() as stored:
            if others := {np.dtype(each.array.dtype).name for each in stored} & {"float16", "float64"}:
                raise UsageError(f"its weights are {min(others)}; convert it to float32 first, as Gluon's cast() does")
            # Frozen weights too: without its matrix's gradient, oneDNN gets that of a dense layer's bias wrong.
            for array in [*arrays, *(each.array for each in stored)] if tapped else ():
                array.attach_grad()
            with autograd.record() if training else autograd.pause():
                tape = Tape(dict(zip(self.names, arrays, strict=True)), training, tapped)
                result = self.run(tape, arrays, stored)
        return Run(tape, result, stored, self.flattened)

    def _hold_to_inference(self, graph: Graph, inputs: list[Array]) -> None:
        """The graph was read in training. Says where a call at inference, on one row, does something else."""
        try:
            run = self._recorded(inputs, training=False)
        except Exception as error:
            graph.obstacle("", f"it fails at inference on one row: {cause(error)}")
            return
        run.close()
        steps = run.reading.aligned(self.layers)
        for index, (layer, step) in enumerate(zip(self.layers, steps, strict=True)):
            name, trains = graph.names[index], step is not None and step.call.in_training
            if step is None and not isinstance(layer, Noise):
                if not graph.obstacles:
                    graph.obstacle(name, "it does something else at inference, or for one row")
                return
            if trains and isinstance(layer, Noise):
                graph.stuck_on.append(name)
            elif trains and isinstance(layer, BatchNorm) and not layer.held:
                graph.obstacle(name, "it uses the batch's statistics at inference too")
        if (extra := run.reading.steps[sum(step is not None for step in steps) :]) and not graph.obstacles:
            graph.obstacle(extra[0].call.name, f"it adds a {extra[0].layer.kind} layer at inference, or for one row")
