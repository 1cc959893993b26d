"""Random PyTorch networks, written as people write them: modules and functions, some of them in place."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = [
    *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SELU, nn.SiLU, nn.Softplus, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid),
    *(lambda: nn.ReLU(inplace=True), lambda: nn.LeakyReLU(0.1), lambda: nn.ELU(0.7), lambda: nn.GELU("tanh"), nn.PReLU),
]


class Block(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def _residual(x, body):
    out = body(x)
    out += x
    return F.relu(out)


def _excited(x, gate):
    weights = gate(x.mean(tuple(range(2, x.ndim)))).sigmoid()
    return x * weights.view(*weights.shape, *[1] * (x.ndim - 2))


def _shuffled(x, body):
    kept, changed = x.chunk(2, dim=1)
    x = torch.cat([kept, body(changed)], 1)
    return x.view(len(x), 2, -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


def _over_space(pick, shape):
    channels, *space = shape

    def kind(name):
        return getattr(nn, f"{name}{len(space)}d")

    def convolution(inputs=channels, filters=channels, **settings):
        return kind("Conv")(inputs, filters, **{"kernel_size": 3, "padding": 1, "bias": pick(True, False)} | settings)

    options = [
        lambda: convolution(filters=pick(4, 6), kernel_size=pick(1, 3, 5), padding="same", dilation=pick(1, 2)),
        lambda: convolution(filters=2 * channels, groups=channels),
        lambda: kind("BatchNorm")(
            channels, eps=pick(1e-5, 1e-3), momentum=pick(0.1, 0.3), affine=pick(True, True, False)
        ),
        lambda: pick(*ACTIVATIONS)(),
        lambda: nn.PReLU(channels),
        lambda: pick(nn.Dropout, kind("Dropout"))(pick(0.1, 0.4)),
        lambda: Block(_residual, nn.Sequential(convolution(), kind("BatchNorm")(channels))),
        lambda: Block(lambda x, a, b: torch.cat((a(x), b(x)), dim=1), convolution(filters=2), kind("MaxPool")(3, 1, 1)),
        lambda: Block(_excited, nn.Linear(channels, channels)),
        lambda: Block(lambda x: F.pad(x, (1, 2) * len(space))),
        lambda: Block(lambda x: (x - 0.5) / 0.25),
    ]
    if channels % 2 == 0:
        options.append(lambda: Block(_shuffled, convolution(channels // 2, channels // 2)))
    if min(space) < 5:
        return pick(*options, lambda: nn.Upsample(scale_factor=2))()
    shrinking = [
        lambda: convolution(filters=pick(4, 6), stride=2, padding=pick(0, 1)),
        lambda: kind("MaxPool")(pick(2, 3), 2, pick(0, 1), ceil_mode=pick(True, False)),
        lambda: kind("AvgPool")(3, 2, pick(0, 1), ceil_mode=pick(True, False), count_include_pad=pick(True, False)),
        lambda: Block(lambda x: x[..., 1:-1]),
    ]
    return pick(*options, *shrinking)()


def _flat(pick, width):
    return pick(
        lambda: nn.Linear(width, pick(5, 16), bias=pick(True, False)),
        lambda: nn.Linear(width, 12).requires_grad_(False),
        lambda: nn.BatchNorm1d(width),
        lambda: nn.LayerNorm(width),
        lambda: pick(*ACTIVATIONS)(),
        lambda: pick(nn.Dropout, nn.AlphaDropout)(0.2),
        lambda: Block(_residual, nn.Linear(width, width)),
        lambda: Block(lambda x, tied: tied(torch.tanh(tied(x))), nn.Linear(width, width)),
    )()


def randomized(model, seed=0):
    """With weights and statistics unlike those that a new model has."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
        elif name.endswith(("running_var", "weight")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.2, generator=generator)
    return model


def random_model(seed):
    random, layers = np.random.default_rng(seed), []

    def pick(*options):
        return options[random.integers(len(options))]

    def output_shape():
        return tuple(nn.Sequential(*layers).eval()(torch.zeros(2, *shape)).shape[1:])

    shape = pick((3, 9, 8), (1, 12, 12), (2, 15), (3, 7, 7), (10,))
    if shape[1:]:
        layers.append(getattr(nn, f"Conv{len(shape) - 1}d")(shape[0], 4, 2))
        for _ in range(pick(3, 5, 7)):
            layers.append(_over_space(pick, output_shape()))
        pools = [getattr(nn, f"Adaptive{name}Pool{len(shape) - 1}d")(1) for name in ("Avg", "Max")]
        layers += [pick(nn.Identity(), *pools), pick(nn.Flatten(), Block(lambda x: x.view(x.size(0), -1)))]
    layers.append(nn.Linear(output_shape()[0], 8))
    for _ in range(pick(1, 3, 4)):
        layers.append(_flat(pick, output_shape()[0]))
    layers += [nn.Linear(output_shape()[0], 3), pick(nn.Identity(), nn.Softmax(1), nn.LogSoftmax(-1), nn.Sigmoid())]
    return randomized(nn.Sequential(*layers), seed), [shape]
