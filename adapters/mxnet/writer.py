"""A port to MXNet: a Gluon `HybridBlock` and its parameters."""

from operator import attrgetter
from types import ModuleType

from mxnet import nd
from mxnet.gluon import nn

from dropbench.network import BatchNorm, index_and_role, is_trained
from dropbench.porting.portable import Portable

from ..code import units_first
from ..listing import Listing, helpers
from . import layers
from .operations import ATTRIBUTES
from .operations.normalization import codes_of

CHANNELS_LAST = False
RESERVED = {*dir(nn.HybridBlock), *vars(layers), "F", "np", "options", "Model", "Path", "WEIGHTS"}

TEMPLATE = '''"""A trained network for MXNet. `load()` gives it ready for inference; it trains under `record()`."""

from pathlib import Path{typing}

import numpy as np

vars(np).setdefault("bool", bool)  # MXNet 1.9 reads this alias, which NumPy 1.24 removed

from mxnet.gluon import nn  # noqa: E402

WEIGHTS = Path(__file__).with_name("model.params")
{helpers}

class Model(nn.HybridBlock):
    def __init__(self, **options):
        super().__init__(**options)
        {layers}

    def hybrid_forward(self, F, {arguments}):
        {statements}


def build():
    return Model()


def load():
    model = build()
    model.load_parameters(str(WEIGHTS))
    return model
'''


def _parameter(listing: Listing, name: str) -> str:
    """The path from the model to a weight."""
    index, role = index_and_role(name)
    return f"{listing.names[index]}.{listing.codes[index].attributes.get(role) or ATTRIBUTES[role]}"


def _freezing(listing: Listing, name: str) -> str:
    """Without a gradient for this weight, MXNet gets that of a dense layer's bias wrong, and holds batch norm."""
    layer = listing.model.layers[index_and_role(name)[0]]
    needs_gradient = not layer.held if isinstance(layer, BatchNorm) else layer.frozen is not True
    return f"self.{_parameter(listing, name)}." + ("lr_mult = 0" if needs_gradient else 'grad_req = "null"')


def source(network: Portable) -> str:
    model, listing = network.model, Listing(network, codes_of(network.model), RESERVED)
    made = [f"self.{listing.names[index]} = {text}" for index, text in listing.made.items()]
    made += [_freezing(listing, name) for name in model.shapes if is_trained(name) and name not in model.trained]
    statements = []
    for argument, slot in zip(listing.arguments, network.inputs, strict=True):
        if slot.dtype != "float32":
            statements.append(f'{argument} = F.cast({argument}, "float32")')
        if not slot.shape:
            statements.append(f"{argument} = F.expand_dims({argument}, 1)")
    statements += listing.statements(lambda index: f"self.{listing.names[index]}")
    returned = listing.returned("F.squeeze({0}, 1)", keyed=False)  # a hybridized block cannot return a dict
    statements.append(f"return {returned}")
    copied = helpers(layers, "\n".join(made))
    return TEMPLATE.format(
        typing="\nfrom typing import Any" if copied else "",
        helpers=copied,
        layers="\n        ".join(made),
        arguments=", ".join(listing.arguments),
        statements="\n        ".join(statements),
    )


def save(written: ModuleType, network: Portable) -> None:
    model, listing = written.build(), Listing(network, codes_of(network.model), RESERVED)
    for name, array in network.weights.items():
        parameter = attrgetter(_parameter(listing, name))(model)
        parameter.initialize(init="zeros")
        parameter.set_data(nd.array(units_first(index_and_role(name)[1], array).reshape(parameter.shape)))
    for parameter in (each for each in model.collect_params().values() if each._data is None):
        parameter.initialize()  # what a layer holds besides, such as a scale that is not trained
    model.save_parameters(str(written.WEIGHTS))
