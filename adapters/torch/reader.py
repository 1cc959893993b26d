"""PyTorch models, read by recording calls in both modes."""

import copy
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dropbench.errors import UsageError, brief
from dropbench.network import Array, Model, Noise, Shape, output_of
from dropbench.porting.portable import Original, Portable, Recording, Remark, Traced, check_size

from . import scripted
from .adapter import TorchAdapter
from .files import load_weights
from .probing import ROWS, signature_of
from .recorder import named_results, record

MODELS = (nn.Module,)
Outline = list[tuple[dict, tuple[int, ...], Shape]]


def _outline(model: Model) -> tuple[Outline, list[int]]:
    """What must be the same in every call, and the index of each layer in it. Noise may be there in training alone."""
    numbers = {place: place for place in model.named_inputs}
    outline, indexes = Outline(), []
    for index, (layer, sources) in enumerate(zip(model.layers, model.sources, strict=True)):
        if isinstance(layer, Noise):
            numbers[index] = numbers[sources[0]]
        else:
            settings = layer.model_dump(exclude={"name", "inputs", "held", "frozen", "shares", "momentum"})
            numbers[index] = len(outline)
            outline.append((settings, tuple(numbers[source] for source in sources), model.row_shapes[index]))
            indexes.append(index)
    return [*outline, ({}, tuple(numbers[head] for head in model.heads), ())], indexes


def _departure(usual: Model, other: Model) -> str | None:
    """The name of the first layer at which two calls part, or None if they do not."""
    (first, ours), (second, theirs) = _outline(usual), _outline(other)
    if first == second:
        return None
    at = next(number for number, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    names = [model.layers[i].name for model, own in ((other, theirs), (usual, ours)) for i in own[at : at + 1]]
    return next(iter(names), "")


class TorchModel(Original):
    conventions = TorchAdapter.conventions

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trains = not isinstance(model, torch.jit.ScriptModule) or scripted.has_modes(model)
        self.changes_itself = False
        self.seeds = np.random.default_rng(0)

    def describe(self, shapes: Sequence[Shape] | None) -> Portable:
        for name, parameter in self.model.named_parameters():
            if isinstance(parameter, nn.UninitializedParameter):
                raise UsageError(f"{name} has no values yet; call the model once, or load its weights")
            if parameter.is_floating_point() and parameter.dtype != torch.float32:
                raise UsageError(f"{name} is {parameter.dtype}, and only float32 is supported; call .float() first")
        with self._left_as_it_was(training=False):
            self.signature = signature_of(self.model, shapes)
        network = inference = self._read(ROWS, training=False)
        obstacles, notes = list(inference.obstacles), []
        try:
            layer = _departure(inference.model, self._read(1, training=False).model)
            if layer is not None and not obstacles:
                obstacles.append(Remark(layer=layer, what="a batch of one row takes another way here"))
            training = self._read(ROWS, training=True) if self.trains else inference
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"it must run on any number of rows, in both modes: {brief(error)}") from None
        if (layer := _departure(inference.model, training.model)) is not None:
            what = "training takes another way than inference here"
            obstacles.append(Remark(layer=layer, what=what, in_training=True))
        elif any(each.in_training for each in training.obstacles):
            obstacles += training.obstacles
        elif not all(map(np.array_equal, inference.weights.values(), training.weights.values())):
            obstacles.append(Remark(layer="", what="it uses other weights in training", in_training=True))
        else:
            network = training
            obstacles += training.obstacles
        if self.changes_itself:
            obstacles.append(Remark(layer="", what="a call changes its own parameters", in_training=True))
        if shapes is None:
            taken = " and ".join(str(slot.shape) for slot in network.inputs)
            notes.append(f"its weights suggest rows of shape {taken}; for another, give --input-shape")
        distinct = tuple(dict.fromkeys(obstacles))
        self.network = network.replace(obstacles=distinct, stuck_on=inference.stuck_on, notes=notes)
        return self.network

    def outputs(self, inputs: list[Array]) -> list[Array]:
        with self._left_as_it_was(training=False), torch.no_grad():
            return _arrays(self.signature.call(self.model, [torch.tensor(each) for each in inputs]))

    def trace(self, inputs: list[Array], deltas: list[Array] | None) -> Traced:
        training, model = deltas is not None, self.network.model
        with self._left_as_it_was(training), torch.set_grad_enabled(training):
            leaves = [torch.tensor(each, requires_grad=training and each.dtype.kind == "f") for each in inputs]
            recording = self._record([leaf.clone() for leaf in leaves])
            results, ran = _arrays(recording.result), recording.network.model
            if _departure(model, ran) is not None or (training and ran.noise.keys() != model.noise.keys()):
                return Traced(results, [None] * len(model.layers), {}, {})
            if deltas is not None:
                return Traced(results, recording.outputs, _gradients(recording, deltas), recording.statistics)
        if ran.noise.keys() == model.noise.keys():
            return Traced(results, recording.outputs, {}, {})
        seen, values = dict(zip(_outline(model)[1], _outline(ran)[1], strict=True)), model.split(recording.x)
        for index, sources in enumerate(model.sources):  # noise that is left out at inference gives its input
            values[index] = recording.outputs[seen[index]] if index in seen else values[sources[0]]
        return Traced(results, [values[index] for index in range(len(model.layers))], {}, {})

    def _record(self, tensors: list[Tensor]) -> Recording:
        return record(self.model, lambda: self.signature.call(self.model, tensors), self.signature.packed(tensors))

    def _read(self, rows: int, training: bool) -> Portable:
        with self._left_as_it_was(training), torch.enable_grad():
            before = _python_generators()
            network = self._record(self.signature.zeros(rows)).network
        if before == _python_generators():
            return network
        what = "it draws random numbers in Python, and may branch on them"
        return network.replace(obstacles=(*network.obstacles, Remark(layer="", what=what, in_training=training)))

    @contextmanager
    def _left_as_it_was(self, training: bool) -> Iterator[None]:
        """The user's own model runs, as a copy would lose what its functions and hooks refer to."""
        modules = list(self.model.modules())
        plain = [each for each in modules if not isinstance(each, torch.jit.ScriptModule)]
        tables = [table for each in plain for table in (vars(each), each._buffers)]
        contents, modes = [dict(table) for table in tables], [each.training for each in modules]
        parameters, buffers = list(self.model.parameters()), list(self.model.buffers())
        copies = [tensor.detach().clone() for tensor in chain(parameters, buffers)]
        generator = torch.get_rng_state()
        torch.default_generator.manual_seed(int(self.seeds.integers(2**62)))
        try:
            self.model.train(training)
            yield
        finally:
            torch.set_rng_state(generator)
            for number, (tensor, saved) in enumerate(zip(chain(parameters, buffers), copies, strict=True)):
                if not torch.equal(tensor, saved):
                    tensor.data.copy_(saved)
                    self.changes_itself |= number < len(parameters)
            for table, content in zip(tables, contents, strict=True):
                table.clear()
                table.update(content)
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _arrays(result: Any) -> list[Array]:
    return [np.array(each.float().numpy(force=True)) for each in named_results(result)[0].values()]


def _gradients(recording: Recording, deltas: list[Array]) -> dict[str, Array]:
    model, rows = recording.network.model, len(recording.x)
    results = zip(named_results(recording.result)[0].values(), deltas, strict=True)
    pairs = [(y, torch.tensor(delta)) for y, delta in results if y.requires_grad and y.numel() == delta.size]
    weights = {name: recording.parameters[name] for name in model.trained}
    wanted = [*(each.live for each in weights.values()), *recording.tensors.values()]
    if not (pairs and wanted):
        return {}
    given = [delta.reshape(each.shape) for each, delta in pairs]
    found = torch.autograd.grad([each for each, _ in pairs], wanted, given, allow_unused=True)
    arrays = [None if each is None else each.to_dense().numpy(force=True) for each in found]
    of_weights = zip(weights, arrays, strict=False)
    gradients = {name: weights[name].to_spec(each) for name, each in of_weights if each is not None}
    for place, array in zip(recording.tensors, arrays[len(weights) :], strict=True):
        if array is not None and array.size == rows * np.prod(model.row_shapes[place]):
            gradients[output_of(place)] = array.reshape(rows, *model.row_shapes[place])
    return gradients


def _copy(model: nn.Module) -> nn.Module:
    """Pruning and weight norm leave computed tensors among a module's attributes, which deepcopy refuses."""
    attributes = (each for module in model.modules() for each in vars(module).values())
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and t.grad_fn})


def read(path: Path, weights: Path | None) -> Original:
    return wrap(scripted.load(path), weights)


def wrap(model: nn.Module, weights: Path | None) -> Original:
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    model = model.module if isinstance(model, nn.DataParallel) else model
    check_size(weights=sum(each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each)))
    if weights or any(each.device.type != "cpu" for each in model.parameters()):
        model = _copy(model).cpu()
    if weights:
        load_weights(model, weights)
    return TorchModel(model)
