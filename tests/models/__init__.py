"""Networks made with each framework's ordinary API, and saved as their owners would save them."""

import numpy as np


def random_plan(seed):
    """The input's width, the blocks of (units, bias, batch norm, activation, dropout rate), and the last layer."""
    random = np.random.default_rng(seed)

    def one_of(*options):
        return options[random.integers(len(options))]

    def block():
        activation = one_of("relu", "leaky_relu", "tanh", "sigmoid", "gelu")
        return (
            one_of(4, 16, 100),
            one_of(True, True, False),
            one_of(None, "whole", "bare"),
            activation,
            one_of(0, 0.2, 0.5),
        )

    inputs, blocks, outputs = one_of(4, 30, 784), [block() for _ in range(one_of(1, 2, 4))], one_of(1, 3, 10)
    return inputs, blocks, outputs, one_of(None, "softmax" if outputs > 1 else "sigmoid", "sigmoid")


def random_values(seed, name, shape):
    random = np.random.default_rng([seed, *shape])
    return (random.uniform(0.5, 2, shape) if "var" in name else random.normal(0, max(shape) ** -0.5, shape)).astype(
        np.float32
    )


def save_torch(seed, folder):
    import torch
    from safetensors.torch import save_file

    inputs, blocks, outputs, final = random_plan(seed)
    layers, calls, width = [], ["x = x.view(x.size(0), -1)"], inputs
    for index, (units, bias, norm, activation, rate) in enumerate(blocks):
        layers.append(f"self.dense{index} = nn.Linear({width}, {units}, bias={bias})")
        layers += [f"self.norm{index} = nn.BatchNorm1d({units}, affine={norm == 'whole'})"] * bool(norm)
        calls += [f"x = self.dense{index}(x)", *[f"x = self.norm{index}(x)"] * bool(norm), f"x = F.{activation}(x)"]
        calls += [f"x = F.dropout(x, {rate}, self.training)"] * bool(rate)
        width = units
    layers.insert(0, f"self.head = nn.Linear({width}, {outputs})")
    calls.append("return self.head(x)" + {None: "", "softmax": ".softmax(1)", "sigmoid": ".sigmoid()"}[final])
    body = "\n        ".join
    source = "import torch.nn.functional as F\nfrom torch import nn\nclass Net(nn.Module):\n"
    source += f"    def __init__(self):\n        super().__init__()\n        {body(layers)}\n"
    source += f"    def forward(self, x):\n        {body(calls)}\n"
    (folder / "net.py").write_text(source)
    exec(source, defined := {})
    state = {
        name: torch.tensor(random_values(seed + place, name, tuple(tensor.shape))) if tensor.ndim else tensor
        for place, (name, tensor) in enumerate(defined["Net"]().state_dict().items())
    }
    weights = folder / ("net.safetensors" if seed % 2 else "net.pt")
    (save_file if seed % 2 else torch.save)(state, weights)
    return f"{folder / 'net.py'}:Net", str(weights)


def save_keras(seed, folder):
    import keras
    from keras import layers

    inputs, blocks, outputs, final = random_plan(seed)
    steps = [layers.Flatten()]
    for units, bias, norm, activation, rate in blocks:
        steps.append(layers.Dense(units, None if norm else activation, bias))
        if norm:
            steps.append(layers.BatchNormalization(scale=norm == "whole"))
            steps.append(layers.LeakyReLU() if activation == "leaky_relu" else layers.Activation(activation))
        steps += [
            layers.Dropout(rate, noise_shape=(None, 1) if seed % 5 == 1 else (1, None) if seed % 5 == 2 else None)
        ] * bool(rate)
    steps.append(layers.Dense(outputs, final))
    x = first = keras.Input((2, inputs // 2))
    for step in steps if seed % 2 else ():
        x = step(x)
    model = keras.Model(first, x) if seed % 2 else keras.Sequential([first, *steps])
    for place, variable in enumerate(model.weights):
        variable.assign(random_values(seed + place, variable.name, tuple(variable.shape)))
    model.save(path := str(folder / ("net.keras" if seed % 3 else "net.h5")))
    return path, None


def save_mxnet(seed, folder):
    import mxnet as mx
    from mxnet.gluon import nn

    inputs, blocks, outputs, final = random_plan(seed)
    x, steps = mx.sym.Flatten(mx.sym.var("data")), []
    for units, bias, norm, activation, rate in blocks:
        x = mx.sym.FullyConnected(x, num_hidden=units, no_bias=not bias)
        x = mx.sym.BatchNorm(x, fix_gamma=norm == "bare") if norm else x
        special = {"leaky_relu": "leaky", "gelu": "gelu"}.get(activation)
        x = mx.sym.LeakyReLU(x, act_type=special) if special else mx.sym.Activation(x, act_type=activation)
        x = mx.sym.Dropout(x, p=rate) if rate else x
        steps += [nn.Dense(units, use_bias=bias), *[nn.BatchNorm(center=norm == "whole")] * bool(norm)]
        steps += [
            {"leaky": nn.LeakyReLU(0.1), "gelu": nn.GELU()}[special] if special else nn.Activation(activation),
            nn.Dropout(rate),
        ]
    if seed % 2:
        head = {
            None: mx.sym.LinearRegressionOutput,
            "softmax": mx.sym.SoftmaxOutput,
            "sigmoid": mx.sym.LogisticRegressionOutput,
        }[final]
        symbol = head(mx.sym.FullyConnected(x, num_hidden=outputs))
        bound = symbol.simple_bind(mx.cpu(), data=(1, inputs))
        arrays = [
            {
                name: mx.nd.array(random_values(seed + place, name, each[name].shape))
                for place, name in enumerate(each)
                if name != "data" and "label" not in name
            }
            for each in (bound.arg_dict, bound.aux_dict)
        ]
        mx.model.save_checkpoint(str(folder / "net"), 3, symbol, *arrays)
    else:
        net = nn.HybridSequential()
        net.add(*steps, nn.Dense(outputs), *[nn.HybridLambda(final or "identity")])
        net.initialize()
        net.hybridize()
        net(mx.nd.zeros((1, inputs)))
        for place, (name, parameter) in enumerate(net.collect_params().items()):
            parameter.set_data(mx.nd.array(random_values(seed + place, name, parameter.shape)))
        net.export(str(folder / "net"))
    return str(folder / "net-symbol.json"), None


SAVE = {"torch": save_torch, "keras": save_keras, "mxnet": save_mxnet}
