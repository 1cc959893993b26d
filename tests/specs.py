"""Random experiments: chains with extreme settings, and graphs of every operation."""

import math

import numpy as np

from dropbench.network.operations.activations import CURVES
from dropbench.network.operations.base import operation

CODES = 7  # the entries of an embedding; `support.checks_of` puts such codes into the first columns


class Choices:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __call__(self, *options):
        return options[self.random.integers(len(options))]


def random_optimizer(one_of):
    optimizer = one_of(
        {"kind": "sgd"},
        {"kind": "sgd", "momentum": one_of(0.5, 0.9), "nesterov": one_of(True, False)},
        {"kind": "adam", "beta1": one_of(0.5, 0.9), "beta2": one_of(0.99, 0.999), "epsilon": one_of(1e-8, 1e-7, 1e-3)},
        {"kind": "rmsprop", "rho": one_of(0.9, 0.99), "epsilon": one_of(1e-8, 1e-7, 1e-3)},
    )
    optimizer |= {"learning_rate": one_of(1e-4, 1e-3, 3e-3), "max_norm": one_of(None, None, 0.5, 3.0)}
    optimizer |= one_of({}, {}, {"l2": 0.01}, {"weight_decay": 0.1})
    schedule = {
        "kind": one_of("step", "exponential", "cosine"),
        "factor": one_of(0.1, 0.5),
        "epochs": one_of(0.7, 1, 2),
    }
    return optimizer | {"schedule": one_of(None, schedule)}


def steadied(optimizer, layers, task):
    """Under SGD, a regression with heavy dropout really diverges, which is a failure and no false alarm."""
    heavy = any(0.9 <= layer.get("rate", 0) < 1 for layer in layers)
    return (
        optimizer | {"clip_value": 0.1} if heavy and task == "regression" and optimizer["kind"] == "sgd" else optimizer
    )


def random_chain(seed):
    one_of = Choices(seed)

    def dropout():
        rate = one_of(0.0, 0.05, 0.2, 0.5, 0.5, 0.9, 0.99, 1.0)
        layer = {"kind": "dropout", "rate": rate, "shared_along": one_of(None, None, None, "batch", "features")}
        return one_of([], [layer], [layer])

    task, batch_size = one_of("binary", "multiclass", "regression"), one_of(1, 2, 7, 32, 64, 200, 470)
    layers = dropout()
    for _ in range(one_of(0, 1, 1, 2, 2, 3, 6)):
        norm = {"kind": "batch_norm", "epsilon": one_of(1e-5, 1e-3), "momentum": one_of(0.5, 0.9, 0.99)}
        norm |= {"scale": one_of(True, True, False), "shift": one_of(True, True, False)}
        kind = one_of("relu", "relu", "leaky_relu", "tanh", "sigmoid", "gelu")
        block = [
            *(one_of([], [], [norm]) if batch_size > 1 else []),
            {"kind": kind, "slope": one_of(0.01, 0.3)},
            *dropout(),
        ]
        dense = {"kind": "dense", "units": one_of(1, 3, 16, 33, 128, 300), "bias": one_of(True, True, False)}
        layers += [dense, *one_of(block, block, block[::-1])]
    if one_of(*range(10)) == 0:  # the gradients vanish
        layers += [{"kind": "dense", "units": 8}, {"kind": "sigmoid"}] * one_of(20, 50)
    layers.append({"kind": "dense", "units": 4 if task == "multiclass" else 1, "bias": one_of(True, True, False)})
    return {
        "data": {"source": "synthetic", "task": task},
        "network": {"layers": layers, "init": one_of("glorot", "he", "fan_in", "uniform")},
        "optimizer": steadied(random_optimizer(one_of), layers, task),
        "training": {"batch_size": batch_size, "shuffle": one_of(True, False)},
    }


class Graph:
    """Grows by layers that fit the value that they are given."""

    def __init__(self, one_of, inputs):
        self.one_of, self.layers, self.shapes = one_of, [], {each["name"]: tuple(each["shape"]) for each in inputs}

    def add(self, *sources, **layer):
        """The new value's name, or the first source's if the layer does not fit."""
        layer |= {"name": f"n{len(self.layers)}", "inputs": sources}
        try:
            shape = operation(layer).output_shape(*(self.shapes[source] for source in sources))
        except ValueError:
            return sources[0]
        if math.prod(shape) > 2000:
            return sources[0]
        self.layers.append(layer)
        self.shapes[layer["name"]] = shape
        return layer["name"]

    def grow(self, x):
        kinds = [
            self.activation,
            self.noise,
            self.normalization,
            self.dense,
            self.branches,
            self.arithmetic,
            self.arrangement,
        ]
        if len(self.shapes[x]) > 1:
            kinds += [self.convolution, self.convolution, self.convolution, self.pool, self.pool, self.border]
        return self.one_of(*kinds)(x)

    def activation(self, x):
        one_of, axes = self.one_of, range(1, len(self.shapes[x]) + 1)
        prelu = {"kind": "prelu", "axes": one_of((), (1,), (-1,), tuple(axes))}
        softmax = {"kind": one_of("softmax", "log_softmax"), "axis": one_of(-1, *axes)}
        curve = {"kind": one_of(*CURVES), "slope": 0.2, "alpha": one_of(None, 0.2)}
        return self.add(x, **one_of(prelu, softmax, curve, curve, curve, curve))

    def noise(self, x):
        one_of, rate = self.one_of, self.one_of(0.0, 0.1, 0.5, 0.5, 0.9)
        shared = one_of(None, None, "batch", "features", (0,), (-1,))
        return self.add(
            x,
            **one_of(
                {"kind": "dropout", "rate": rate, "shared_along": shared},
                {"kind": "spatial_dropout", "rate": rate, "channels_last": self.layout()},
                {"kind": "alpha_dropout", "rate": rate},
                {"kind": "gaussian_dropout", "rate": rate},
                {"kind": "gaussian_noise", "stddev": one_of(0.01, 0.5, 2.0)},
            ),
        )

    def normalization(self, x):
        one_of = self.one_of
        parts = {"epsilon": one_of(1e-5, 1e-3), "scale": one_of(True, True, False), "shift": one_of(True, True, False)}
        batch = {"kind": "batch_norm", "channels_last": self.layout(), "held": one_of(False, False, True)}
        return self.add(x, **parts, **one_of(batch, {"kind": "layer_norm", "last_axes": one_of(1, 1, 2)}))

    def dense(self, x):
        one_of = self.one_of
        if one_of(True, False, False):
            first = self.add(x, kind="dense", units=self.shapes[x][-1])
            return self.add(self.activation(first), kind="dense", units=self.shapes[x][-1], shares=first)
        frozen = one_of(False, False, False, True, ("weight",))
        return self.add(x, kind="dense", units=one_of(1, 4, 9), bias=one_of(True, False), frozen=frozen)

    def branches(self, x):
        one_of, axis = self.one_of, self.one_of(*range(1, len(self.shapes[x]) + 1))
        other = one_of(self.activation, self.noise, self.normalization)(x)
        size = self.shapes[x][axis - 1]
        if size > 1 and one_of(True, False):
            part = self.add(other, kind="split", sizes=(1, size - 1), part=0, axis=axis)
            rest = self.add(other, kind="split", sizes=(1, size - 1), part=1, axis=axis)
            if one_of(True, False):
                return self.add(rest, part, kind="concatenate", axis=axis)
            return self.add(rest, part, kind=one_of("add", "subtract", "multiply"))
        kind = one_of("add", "add", "subtract", "multiply", "concatenate")
        sources = one_of((x, other), (other, x, other)) if kind == "add" else (other, x)
        return self.add(*sources, kind=kind, **({"axis": axis} if kind == "concatenate" else {}))

    def arithmetic(self, x):
        axis = self.one_of(1, -1)
        each = np.linspace(0.5, 1.5, self.shapes[x][0 if axis == 1 else -1]).tolist()
        return self.add(
            x, kind="affine", times=self.one_of(1.0, -0.3, each), plus=self.one_of(0.0, 0.7, each), axis=axis
        )

    def arrangement(self, x):
        shape = self.shapes[x]
        order = [int(axis) + 1 for axis in self.one_of.random.permutation(len(shape))]
        reshaped = self.one_of(shape[::-1], (2, math.prod(shape) // 2 or 1), (2, 2, math.prod(shape) // 4 or 1))
        return self.add(x, **self.one_of({"kind": "transpose", "order": order}, {"kind": "reshape", "shape": reshaped}))

    def layout(self):
        return self.one_of(False, False, True)

    def window(self, x):
        one_of, axes = self.one_of, range(len(self.shapes[x]) - 1)
        uneven = [(one_of(0, 1, 2), one_of(0, 1)) for _ in axes]
        return {
            "kernel": one_of(1, 2, 3, [one_of(1, 2, 3) for _ in axes]),
            "stride": one_of(1, 1, 2, [one_of(1, 2, 3) for _ in axes]),
            "padding": one_of(0, 1, "same", "same", uneven),
            "channels_last": self.layout(),
        }

    def convolution(self, x):
        one_of = self.one_of
        own = one_of(
            {"kind": "convolution", "filters": one_of(1, 4, 6), "groups": one_of(1, 1, 2)},
            {"kind": "convolution", "filters": one_of(2, 8)},
            {"kind": "depthwise_convolution", "multiplier": one_of(1, 2)},
            {"kind": "separable_convolution", "filters": 3, "multiplier": one_of(1, 2)},
        )
        return self.add(x, **own, **self.window(x), dilation=one_of(1, 1, 2), bias=one_of(True, False))

    def pool(self, x):
        one_of = self.one_of
        if one_of(*range(5)) == 0:
            kind = one_of("global_average_pool", "global_max_pool")
            return self.add(x, kind=kind, keep_axes=one_of(True, False), channels_last=self.layout())
        own = one_of({"kind": "max_pool"}, {"kind": "average_pool", "count_padding": one_of(True, False)})
        return self.add(x, **own, **self.window(x), rounding=one_of("down", "up"))

    def border(self, x):
        one_of, axes = self.one_of, range(len(self.shapes[x]) - 1)
        amounts = one_of(1, [(one_of(0, 1), one_of(0, 2)) for _ in axes])
        upsample = {"kind": "upsample", "factor": one_of(2, [one_of(1, 2, 3) for _ in axes])}
        own = one_of({"kind": "pad", "amounts": amounts}, {"kind": "crop", "amounts": amounts}, upsample)
        return self.add(x, **own, channels_last=self.layout())


def random_graph(seed):
    """On the synthetic data's 32 features."""
    one_of = Choices(seed)
    shapes = one_of(
        {"input": (32,)},
        {"input": (2, 4, 4)},
        {"input": (1, 4, 8)},
        {"input": (4, 8)},
        {"image": (2, 3, 4), "facts": (8,)},
        {"codes": (2,), "signal": (3, 10)},
    )
    inputs = [{"name": name, "shape": shape} for name, shape in shapes.items()]
    graph, ends = Graph(one_of, inputs), []
    for x in shapes:
        x = graph.add(x, kind="embedding", entries=CODES, units=4) if x == "codes" else x
        for _ in range(one_of(1, 3, 5, 7)):
            x = graph.grow(x)
        ends.append(graph.add(x, kind="flatten"))
    x = graph.add(*ends, kind="concatenate") if ends[1:] else ends[0]
    task = one_of("binary", "multiclass", "regression")
    targets = one_of(1, 3) if task == "regression" else 1
    units = 4 if task == "multiclass" else targets
    outputs = [graph.add(x, kind="dense", units=each) for each in one_of([units], [1] * units)]
    clipping = one_of({}, {}, {"clip_value": 0.01}, {"clip_norm": 0.1})
    optimizer = (
        random_optimizer(one_of) | clipping if clipping else steadied(random_optimizer(one_of), graph.layers, task)
    )
    optimizer |= one_of(
        {}, {"groups": [{"layers": outputs[:1], "learning_rate": 0.005, "l2": 0, "weight_decay": 0.01}]}
    )
    if task == "regression":
        loss = {"kind": one_of("squared", "absolute", "huber"), "delta": 0.7}
    else:
        loss = {"label_smoothing": one_of(0, 0.1), "class_weights": one_of(None, [0.5, 2, 1, 3][: max(2, units)])}
    return {
        "data": {"source": "synthetic", "task": task},
        "targets": targets,
        "network": {
            "inputs": inputs,
            "layers": graph.layers,
            "outputs": outputs,
            "init": one_of("glorot", "he", "fan_in"),
        },
        "optimizer": optimizer,
        "loss": loss,
        "training": {"batch_size": one_of(2, 7, 32, 64)},
    }
