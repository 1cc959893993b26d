"""A port to PyTorch: an `nn.Sequential` and a state dict."""

from types import ModuleType

import torch

from dropbench.network import BatchNorm, Dense, Dropout, Layer, index_and_role
from dropbench.porting.portable import Portable, setting

from .operations import ACTIVATIONS, ATTRIBUTES

UNIT_DROPOUT = '''

class UnitDropout(nn.Dropout1d):
    """Drops each unit for the whole batch."""

    def forward(self, x):
        return super().forward(x.T).T
'''
FROZEN = '''

def frozen(layer, name):
    """PyTorch's batch norm has both a scale and a shift, or neither. The one that is not wanted stays as it starts."""
    getattr(layer, name).requires_grad_(False)
    return layer
'''
TEMPLATE = '''"""A trained network for PyTorch. `load()` gives it ready for inference; `.train()` turns dropout on."""

from pathlib import Path

import torch
from torch import nn

WEIGHTS = Path(__file__).with_name("weights.pt")
{helpers}

def build():
    return nn.Sequential(
        {layers},
    )


def load():
    model = build()
    model.load_state_dict(torch.load(WEIGHTS, weights_only=True))
    return model.eval()
'''


def _line(layer: Layer, inputs: int) -> str:
    match layer:
        case Dense():
            return f"nn.Linear({inputs}, {layer.units}{'' if layer.bias else ', bias=False'})"
        case BatchNorm():
            affine = "" if layer.scale or layer.shift else ", affine=False"
            line = f"nn.BatchNorm1d({inputs}, eps={layer.epsilon}, momentum={setting(1 - layer.momentum)}{affine})"
            return line if layer.scale == layer.shift else f'frozen({line}, "{"bias" if layer.scale else "weight"}")'
        case Dropout():
            kinds = {None: "nn.Dropout", "features": "nn.Dropout1d", "batch": "UnitDropout"}
            return f"{kinds[layer.shared_along]}({layer.rate})"
        case _ if layer.kind == "leaky_relu":
            return f"nn.LeakyReLU({layer.slope})"
        case _:
            return ACTIVATIONS[layer.kind]


def source(network: Portable) -> str:
    lines = ["nn.Flatten()"] * network.flatten + list(map(_line, network.model.layers, network.model.widths))
    lines += {None: [], "softmax": ["nn.Softmax(dim=1)"], "log_softmax": ["nn.LogSoftmax(dim=1)"]}[network.final]
    layers = ",\n        ".join(lines)
    helpers = UNIT_DROPOUT * ("UnitDropout(" in layers) + FROZEN * ("frozen(" in layers)
    return TEMPLATE.format(helpers=helpers, layers=layers)


def save(written: ModuleType, network: Portable) -> None:
    model = written.build()
    for name, array in network.weights.items():
        index, role = index_and_role(name)
        getattr(model[index + network.flatten], ATTRIBUTES.get(role, role)).data.copy_(torch.tensor(array.T))
    torch.save(model.state_dict(), written.WEIGHTS)
