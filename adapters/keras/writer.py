"""A port to Keras: a `Sequential` and a weights file."""

from types import ModuleType

from dropbench.network import BatchNorm, Dense, Dropout, Layer, index_and_role
from dropbench.porting.portable import Portable

from .operations import ATTRIBUTES

TEMPLATE = '''"""A trained network for Keras. `load()` gives it ready for inference; `fit` trains it further."""

from pathlib import Path

import keras
from keras import layers

WEIGHTS = Path(__file__).with_name("model.weights.h5")


def build():
    return keras.Sequential(
        [
            {layers},
        ]
    )


def load():
    model = build()
    model.load_weights(WEIGHTS)
    return model
'''


def _line(layer: Layer) -> str:
    match layer:
        case Dense():
            return f"layers.Dense({layer.units}{'' if layer.bias else ', use_bias=False'})"
        case BatchNorm():
            without = ", scale=False" * (not layer.scale) + ", center=False" * (not layer.shift)
            return f"layers.BatchNormalization(momentum={layer.momentum}, epsilon={layer.epsilon}{without})"
        case Dropout():
            shared = {None: "", "batch": ", noise_shape=(1, None)", "features": ", noise_shape=(None, 1)"}
            return f"layers.Dropout({layer.rate}{shared[layer.shared_along]})"
        case _ if layer.kind == "leaky_relu":
            return f"layers.LeakyReLU(negative_slope={layer.slope})"
        case _:
            return f'layers.Activation("{layer.kind}")'


def source(network: Portable) -> str:
    lines = [f"keras.Input({network.input_shape})"] + ["layers.Flatten()"] * network.flatten
    lines += map(_line, network.model.layers)
    lines += [f'layers.Activation("{network.final}")'] * bool(network.final)
    return TEMPLATE.format(layers=",\n            ".join(lines))


def save(written: ModuleType, network: Portable) -> None:
    model = written.build()
    for name, array in network.weights.items():
        index, role = index_and_role(name)
        getattr(model.layers[index + network.flatten], ATTRIBUTES[role]).assign(array)
    model.save_weights(written.WEIGHTS)
