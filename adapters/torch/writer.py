"""A port to PyTorch: a model.py and a state dict. A chain of layers becomes an `nn.Sequential`."""

from operator import attrgetter
from types import ModuleType

import numpy as np
import torch
from torch import nn

from dropbench.network import Dropout, of_layer
from dropbench.network.operations.arrangement import Reshape, Transpose
from dropbench.porting.portable import Portable

from ..code import APPLIED, called, units_first
from ..listing import Listing, helpers
from ..readers import learned
from . import layers
from .operations import ATTRIBUTES, TABLE

CHANNELS_LAST = False
RESERVED = {*dir(nn.Module()), "torch", "nn", "F", *vars(layers)}
TEMPLATE = '''"""A trained network for PyTorch. `load()` gives it ready for inference; call `.train()` to train it."""

{imports}

WEIGHTS = Path(__file__).with_name("weights.pt")
{helpers}{network}

def build():
    """{takes}"""
    model = {built}
{freezing}    return model


def load():
    model = build()
    model.load_state_dict(torch.load(WEIGHTS, weights_only=True))
    return model.eval()
'''
NETWORK = """

class Network(nn.Module):
    def __init__(self):
        super().__init__()
{made}

    def forward(self, {arguments}):
{statements}
"""


def _indented(lines: list[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)


def _as_module(listing: Listing, index: int) -> str | None:
    """The text of a module that does all that the layer does."""
    layer, code, shape = listing.model.layers[index], listing.codes[index], listing.model.input_shape(index)
    if code.call == APPLIED and not layer.shares:
        return code.make
    if isinstance(layer, Transpose):
        return called("Permute", 0, *layer.order)
    if isinstance(layer, Reshape) and len(shape) == 1:
        return called("nn.Unflatten", 1, layer.shape)
    if isinstance(layer, Dropout) and len(shape) == 1:
        return called("UnitDropout", layer.rate)
    return f"nn.Sequential({code.make}, nn.Flatten())" if code.call == f"{APPLIED}.flatten(1)" else None


def _chain(listing: Listing) -> str | None:
    network, model = listing.network, listing.model
    is_plain = all(slot.shape and slot.dtype == "float32" for slot in (*network.inputs, *network.outputs))
    modules = [_as_module(listing, index) for index in range(len(model.layers))]
    if not (model.is_chain and is_plain and network.takes == network.gives == "one" and all(modules)):
        return None
    named = _indented([f"{listing.names[index]}={text}," for index, text in enumerate(modules)], 3)
    return f"nn.Sequential(\n        OrderedDict(\n{named}\n        )\n    )"


def _network_class(listing: Listing) -> str:
    network, first = listing.network, []
    for variable, slot in zip(listing.arguments, network.inputs, strict=True):
        given = f"inputs[{slot.name!r}]" if network.takes == "dict" else variable
        given += "" if slot.shape else "[:, None]"
        given += "" if slot.dtype == "float32" or _only_codes(listing, variable) else ".float()"
        first += [] if given == variable else [f"{variable} = {given}"]
    statements = listing.statements(lambda index: f"self.{listing.names[index]}")
    return NETWORK.format(
        made=_indented([f"self.{listing.names[index]} = {text}" for index, text in listing.made.items()], 2),
        arguments="inputs" if network.takes == "dict" else ", ".join(listing.arguments),
        statements=_indented([*first, *statements, f"return {listing.returned(brackets='')}"], 2),
    )


def _only_codes(listing: Listing, variable: str) -> bool:
    model, place = listing.model, -1 - listing.arguments.index(variable)
    return bool(model.split(model.code_limits[None])[place].all())


def _freezing(listing: Listing) -> list[str]:
    lines = []
    for index in listing.made:
        layer, code, name = listing.model.layers[index], listing.codes[index], listing.names[index]
        roles = learned(listing.model.weight_shapes(index))
        if roles and all(map(layer.is_frozen, roles)):
            lines.append(f"model.{name}.requires_grad_(False)")
            continue
        for path in (*code.fixed, *(_attribute(listing, index, role) for role in roles if layer.is_frozen(role))):
            lines.append(f"model.{name}.get_parameter({path!r}).requires_grad_(False)")
    return lines


def _attribute(listing: Listing, index: int, role: str) -> str:
    return listing.codes[index].attributes.get(role) or ATTRIBUTES[role]


def source(network: Portable) -> str:
    listing = Listing(network, TABLE.codes(network.model), RESERVED)
    chain = _chain(listing)
    own = "" if chain else _network_class(listing)
    copied = helpers(layers, chain or own)
    imports = ["from collections import OrderedDict"] if chain else []
    imports += ["from pathlib import Path", "", "import torch"]
    imports += ["import torch.nn.functional as F"] if "F." in own + copied else []
    imports += ["from torch import Tensor, nn" if "Tensor" in copied else "from torch import nn"]
    shapes = " and ".join(f"{slot.dtype} of shape {('rows', *slot.shape)}".replace("'", "") for slot in network.inputs)
    return TEMPLATE.format(
        imports="\n".join(imports),
        helpers=copied,
        network=own,
        takes=f"It takes {shapes}.",
        built=chain or "Network()",
        freezing="".join(f"    {line}\n" for line in _freezing(listing)),
    )


def save(written: ModuleType, network: Portable) -> None:
    model, listing = written.build(), Listing(network, TABLE.codes(network.model), RESERVED)
    for index in listing.made:
        for role, array in of_layer(network.weights, index).items():
            tensor = attrgetter(f"{listing.names[index]}.{_attribute(listing, index, role)}")(model)
            tensor.data.copy_(torch.tensor(np.ascontiguousarray(units_first(role, array))).reshape(tensor.shape))
    torch.save(model.state_dict(), written.WEIGHTS)
