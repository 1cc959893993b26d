"""A port to MXNet: a Gluon `HybridSequential` and its parameters."""

from types import ModuleType

from mxnet import nd

from dropbench.errors import UsageError
from dropbench.network import BatchNorm, Dense, Dropout, Layer, index_and_role
from dropbench.porting.portable import Portable

ATTRIBUTES = {"scale": "gamma", "shift": "beta", "mean": "running_mean", "variance": "running_var"}

TEMPLATE = '''"""A trained network for MXNet. `load()` gives it ready for inference; it trains under `record()`."""

from pathlib import Path

import numpy as np

vars(np).setdefault("bool", bool)  # MXNet 1.9 reads this alias, which NumPy 1.24 removed

from mxnet.gluon import nn  # noqa: E402

WEIGHTS = Path(__file__).with_name("model.params")


def build():
    model = nn.HybridSequential()
    model.add(
        {layers},
    )
    return model


def load():
    model = build()
    model.load_parameters(str(WEIGHTS))
    return model
'''


def _line(layer: Layer, inputs: int) -> str:
    match layer:
        case Dense():
            return f"nn.Dense({layer.units}, in_units={inputs}{'' if layer.bias else ', use_bias=False'})"
        case BatchNorm():
            without = ", scale=False" * (not layer.scale) + ", center=False" * (not layer.shift)
            return f"nn.BatchNorm(in_channels={inputs}, momentum={layer.momentum}, epsilon={layer.epsilon}{without})"
        case Dropout():
            shared = {None: "", "batch": ", axes=(0,)", "features": ", axes=(1,)"}[layer.shared_along]
            return f"nn.Dropout({layer.rate}{shared})"
        case _ if layer.kind == "leaky_relu":
            return f"nn.LeakyReLU({layer.slope})"
        case _:
            return "nn.GELU()" if layer.kind == "gelu" else f'nn.Activation("{layer.kind}")'


def source(network: Portable) -> str:
    for name, layer in zip(network.names, network.model.layers, strict=True):
        if isinstance(layer, Dropout) and layer.rate == 1:
            raise UsageError(f"layer {name!r} drops at rate 1, where MXNet gives NaN; port to another framework")
    lines = ["nn.Flatten()"] * network.flatten + list(map(_line, network.model.layers, network.model.widths))
    lines += [f'nn.HybridLambda("{network.final}")'] * bool(network.final)
    return TEMPLATE.format(layers=",\n        ".join(lines))


def save(written: ModuleType, network: Portable) -> None:
    model = written.build()
    model.initialize()
    for name, array in network.weights.items():
        index, role = index_and_role(name)
        getattr(model[index + network.flatten], ATTRIBUTES.get(role, role)).set_data(nd.array(array.T))
    model.save_parameters(str(written.WEIGHTS))
