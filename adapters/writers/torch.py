"""A port to PyTorch: an `nn.Sequential` and a state dict."""

from types import ModuleType

import torch

from dropbench.porting.portable import Portable, setting
from dropbench.spec import BatchNorm, Dense, Dropout, Layer

from ..torch import ATTRIBUTES

UNIT_DROPOUT = '''

class UnitDropout(nn.Dropout1d):
    """Drops each unit for the whole batch."""

    def forward(self, x):
        return super().forward(x.T).T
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
            return f"nn.BatchNorm1d({inputs}, eps={layer.epsilon}, momentum={setting(1 - layer.momentum)}{affine})"
        case Dropout():
            return {None: "nn.Dropout", "features": "nn.Dropout1d", "batch": "UnitDropout"}[
                layer.shared_along
            ] + f"({layer.rate})"
        case _ if layer.kind == "leaky_relu":
            return f"nn.LeakyReLU({layer.slope})"
        case _:
            return {"relu": "nn.ReLU()", "tanh": "nn.Tanh()", "sigmoid": "nn.Sigmoid()", "gelu": "nn.GELU()"}[
                layer.kind
            ]


FROZEN = '''

def frozen(layer, name):
    """PyTorch's batch norm has both a scale and a shift, or neither. The one that is not wanted stays as it starts."""
    getattr(layer, name).requires_grad_(False)
    return layer
'''


def source(network: Portable) -> str:
    lines = ["nn.Flatten()"] * network.flatten
    for layer, inputs in zip(network.model.layers, network.model.widths, strict=False):
        lines.append(_line(layer, inputs))
        if isinstance(layer, BatchNorm) and layer.scale != layer.shift:
            lines[-1] = f'frozen({lines[-1]}, "{"bias" if layer.scale else "weight"}")'
    lines += {None: [], "softmax": ["nn.Softmax(dim=1)"], "log_softmax": ["nn.LogSoftmax(dim=1)"]}[network.final]
    helpers = [
        text
        for start, text in (("UnitDropout", UNIT_DROPOUT), ("frozen", FROZEN))
        if any(line.startswith(start) for line in lines)
    ]
    return TEMPLATE.format(helpers="".join(helpers), layers=",\n        ".join(lines))


def save(written: ModuleType, network: Portable) -> None:
    model = written.build()
    for name, array in network.weights.items():
        index, role = name.split(".")
        getattr(model[int(index) + network.flatten], ATTRIBUTES.get(role, role)).data.copy_(torch.tensor(array.T))
    torch.save(model.state_dict(), written.WEIGHTS)
