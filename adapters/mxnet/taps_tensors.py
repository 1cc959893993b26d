"""MXNet's arrays, weights and operators, as the watcher reads them in Gluon and in Module alike."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from mxnet import nd

from dropbench.network import Array
from dropbench.scripts.events import DropoutCall, Framework, NormCall, Weight
from dropbench.scripts.places import Place
from dropbench.scripts.watcher import Watcher

AS_NUMPY = nd.NDArray.asnumpy  # the recorder takes a call of the method for the model leaving MXNet
ROLES = {"bias": "bias", "gamma": "scale", "beta": "shift"}
SQUASHES = {"softmax": "softmax", "softmaxactivation": "softmax", "log_softmax": "log_softmax", "sigmoid": "sigmoid"}


def array(live: Any) -> Array:
    return AS_NUMPY(live if isinstance(live, nd.NDArray) else live.list_data()[0])


MXNET = Framework("mxnet", array)


def arrays_in(value: Any) -> list[nd.NDArray]:
    if isinstance(value, list | tuple):
        return [found for each in value for found in arrays_in(each)]
    return [value] if isinstance(value, nd.NDArray) else []


def squash_of(operator: str, settings: dict[str, str]) -> str:
    return SQUASHES.get(settings.get("act_type", "") if operator.lower() == "activation" else operator.lower(), "")


def weight_of(watcher: Watcher, live: Any, layer: Any, name: str, shape: tuple[int, ...], embeds: bool) -> Weight:
    role = "other" if embeds else ROLES.get(name.rpartition("_")[2], "weight" if len(shape) > 1 else "other")
    weight = watcher.known.weight(live, layer, partial(Weight, name, role, shape))
    weight.trainable, weight.shape = live.grad_req != "null", shape
    return weight


def dropout_call(place: Place, settings: dict[str, str], given: nd.NDArray, output: nd.NDArray) -> DropoutCall:
    shared = tuple(np.ravel(ast.literal_eval(settings.get("axes", "()"))).astype(int).tolist())
    return DropoutCall(place, float(settings.get("p", 0.5)), array(given), array(output), shared=shared)


def norm_calls(place: Place, settings: dict[str, str], training: bool) -> list[NormCall]:
    """None for a batch norm that is told to keep its statistics."""
    is_held = settings.get("use_global_stats") in ("True", "1")
    return [] if is_held else [NormCall(place, training, float(settings.get("momentum", 0.9)))]


@contextmanager
def backward_pass(watcher: Watcher, unreduced: bool) -> Iterator[None]:
    weights = {weight: live for weight, live in watcher.backward_begins().items() if live.grad_req != "null"}
    held = {weight: array(live.list_grad()[0]) for weight, live in weights.items() if live.grad_req == "add"}
    yield
    watcher.backward_ended({weight: array(live.list_grad()[0]) for weight, live in weights.items()}, held, unreduced)
