"""Keras models, made with its ordinary API. Import this only in a process that hosts Keras."""

import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

ACTIVATIONS = [
    *("relu", "tanh", "sigmoid", "gelu", "elu", "selu", "silu", "softplus", "relu6", "hard_sigmoid", "hard_silu"),
    *("leaky_relu", tf.nn.relu, tf.nn.silu, None, None),
]


def randomized(model, seed=0):
    """Weights and statistics under which no layer is the identity, and values neither die out nor blow up."""
    generator = np.random.default_rng(seed)
    for variable in model.weights:
        if variable.name in ("gamma", "moving_variance", "variance"):
            variable.assign(generator.uniform(0.6, 1.4, variable.shape))
        elif "kernel" in variable.name:
            by_channel = "depthwise" in variable.path
            fan_in = np.prod(variable.shape[: -2 if by_channel else -1])
            variable.assign(generator.normal(0, fan_in**-0.5, variable.shape))
        elif variable.name != "count":
            variable.assign(generator.normal(0, 0.3, variable.shape))
    return model


def _activation(pick, x):
    options = [
        layers.Activation(pick.choice(ACTIVATIONS)),
        layers.ReLU(),
        layers.ReLU(6.0),
        layers.LeakyReLU(0.15),
        layers.ELU(0.7),
        layers.PReLU(shared_axes=list(range(1, len(x.shape) - 1)) or None),
        lambda x: ops.gelu(x, approximate=True),
    ]
    return pick.choice(options)(x)


def _noise(pick, x):
    rate = pick.choice([0.1, 0.25, 0.5])
    options = [
        layers.Dropout(rate),
        layers.Dropout(rate),
        layers.AlphaDropout(rate),
        layers.GaussianDropout(rate),
        layers.GaussianNoise(rate),
    ]
    if len(x.shape) > 2:
        options.append(_of_rank("SpatialDropout", x)(rate))
        options.append(layers.Dropout(rate, noise_shape=(None, 1, *x.shape[2:])))
    return pick.choice(options)(x)


def _norm(pick, x):
    parts = {"scale": pick.random() < 0.8, "center": pick.random() < 0.8, "epsilon": pick.choice([1e-3, 1e-5])}
    if pick.random() < 0.3 and x.shape[-1] > 2:
        return layers.LayerNormalization(**parts)(x)
    return layers.BatchNormalization(momentum=pick.choice([0.9, 0.99]), trainable=pick.random() < 0.8, **parts)(x)


def _dense(pick, x):
    options = {"use_bias": pick.random() < 0.8, "trainable": pick.random() < 0.9}
    return layers.Dense(pick.randint(3, 8), pick.choice(ACTIVATIONS), **options)(x)


def _constants(pick, x):
    each = np.linspace(0.5, 1.5, x.shape[-1], dtype="float32")
    options = [layers.Rescaling(0.5, offset=0.2), lambda x: x * 2.0 - 0.5, lambda x: (x - each) / each]
    return pick.choice([*options, layers.Normalization(mean=each, variance=each)])(x)


def _branches(pick, x):
    """Two paths of one shape, which join again."""
    width = x.shape[-1]
    layer = layers.Dense(width, "tanh") if len(x.shape) == 2 else _of_rank("Conv", x)(width, 3, padding="same")
    inner = keras.Sequential([layer, layers.Activation("tanh")])
    other = pick.choice([layer, inner, lambda x: layer(layer(x))])(x)
    joins = [layers.Add(), layers.Subtract(), layers.Multiply(), layers.Average(), layers.Concatenate()]
    return pick.choice([*joins, lambda both: both[0] + both[1]])([x, other])


def _halves(pick, x):
    if x.shape[-1] % 2:
        return x[..., 1:] if x.shape[-1] > 1 else x
    first, second = ops.split(x, 2, axis=-1)
    return first * ops.sigmoid(second)


def _of_rank(name, x):
    return getattr(layers, f"{name}{len(x.shape) - 2}D")


def _convolution(pick, x):
    size = pick.randint(1, min(3, *x.shape[1:-1]))
    options = {"padding": pick.choice(["same", "valid"]), "activation": pick.choice(ACTIVATIONS)}
    if pick.random() < 0.3:
        options |= {"dilation_rate": 2, "padding": "same"}
    else:
        options |= {"strides": pick.choice([1, 1, 2])}
    kind = pick.choice(["Conv", "Conv", "DepthwiseConv", "SeparableConv"])
    if kind == "DepthwiseConv":
        return _of_rank(kind, x)(size, depth_multiplier=pick.randint(1, 2), **options)(x)
    if kind == "Conv" and len(x.shape) == 3 and pick.random() < 0.3:
        options["padding"] = "causal"
    if kind == "Conv" and x.shape[-1] % 2 == 0 and pick.random() < 0.3:
        options["groups"] = 2
    return _of_rank(kind, x)(pick.choice([2, 4, 6]), size, use_bias=pick.random() < 0.8, **options)(x)


def _pool(pick, x):
    kind, size = pick.choice(["MaxPooling", "AveragePooling"]), min(pick.randint(2, 3), *x.shape[1:-1])
    return _of_rank(kind, x)(size, pick.randint(1, 2), pick.choice(["same", "valid"]))(x)


def _border(pick, x):
    amounts = (1, 0) if len(x.shape) == 3 else ((1, 0), (0, 1))
    options = [_of_rank("ZeroPadding", x)(amounts)]
    options.append(_of_rank("Cropping", x)(amounts) if min(x.shape[1:-1]) > 3 else _of_rank("UpSampling", x)(2))
    return pick.choice(options)(x)


def _excitation(pick, x):
    gate = layers.Dense(x.shape[-1], "sigmoid")(_of_rank("GlobalAveragePooling", x)()(x))
    return layers.Multiply()([x, gate])


def _flat(pick, x):
    options = [layers.Flatten(), _of_rank("GlobalAveragePooling", x)(), _of_rank("GlobalMaxPooling", x)()]
    turned = layers.Permute(tuple(range(len(x.shape) - 1, 0, -1)))
    return pick.choice([*options, lambda x: layers.Reshape((-1,))(turned(x))])(x)


ANYWHERE = [_activation, _noise, _norm, _constants, _branches, _halves]
IN_SPACE = [_convolution, _convolution, _convolution, _pool, _pool, _border, _excitation]


def _tower(pick):
    shape = pick.choice([(7,), (10, 3), (8, 7, 2), (6, 6, 3), (5,)])
    codes = shape == (5,)
    x = given = keras.Input(shape, dtype="int32" if codes else "float32")
    if codes:
        x = layers.Embedding(11, 4)(x)
    if len(x.shape) > 2:
        for _ in range(pick.randint(2, 5)):
            x = pick.choice([*ANYWHERE, *IN_SPACE])(pick, x)
        x = _flat(pick, x)
    return given, _dense(pick, x)


def random_model(seed):
    """A model with random weights and statistics, and the shape of a row of each input."""
    pick = random.Random(seed)
    inputs, towers = zip(*(_tower(pick) for _ in range(pick.choice([1, 1, 2]))), strict=True)
    x = layers.Concatenate()(list(towers)) if towers[1:] else towers[0]
    for _ in range(pick.randint(1, 3)):
        x = pick.choice([*ANYWHERE, _dense])(pick, x)
    endings = [None, "softmax", "sigmoid", tf.nn.softmax, "log_softmax"]
    outputs = [layers.Dense(pick.randint(2, 4), pick.choice(endings))(x) for _ in range(pick.choice([1, 1, 2]))]
    model = keras.Model(list(inputs) if inputs[1:] else inputs[0], outputs if outputs[1:] else outputs[0])
    return randomized(model, seed), [tuple(each.shape[1:]) for each in inputs]
