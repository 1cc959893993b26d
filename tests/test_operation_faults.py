"""Each operation and each training setting has a planted fault in PyTorch that is caught, and named where we know it."""
# ruff: noqa: E501  (a fault to a line)

import pytest
from support import checks_of

from dropbench.network import Operation
from dropbench.network.operations.activations import CURVES

IMAGE, SIGNAL = (2, 4, 4), (4, 8)
# The row's shape, the layer, what a faulty adapter computes in its place, and the cause's identifier.
LAYERS = [
    (IMAGE, {"kind": "flatten"}, "x.permute(0, 2, 3, 1).flatten(1)", "flatten_channels_last"),
    (IMAGE, {"kind": "convolution", "filters": 3, "kernel": 2, "padding": "same"}, "layer(F.pad(x, (1, 0, 1, 0)))", "padding_other_side"),
    (IMAGE, {"kind": "convolution", "filters": 3, "kernel": 2}, "F.conv2d(x, layer.weight.flip(2, 3), layer.bias)", "kernel_flipped"),
    (SIGNAL, {"kind": "depthwise_convolution", "kernel": 2, "padding": [(0, 1)]}, "layer(F.pad(x, (1, 0)))", "padding_other_side"),
    (SIGNAL, {"kind": "separable_convolution", "filters": 2, "kernel": 4, "padding": "same"}, "layer(F.pad(x, (2, 1)))", "padding_other_side"),
    (SIGNAL, {"kind": "max_pool", "kernel": 3}, "F.max_pool1d(x, 3, ceil_mode=True)", "other_pool_rounding"),
    (SIGNAL, {"kind": "max_pool", "kernel": 2, "padding": 1}, "F.max_pool1d(F.pad(x, (1, 1)), 2)", "max_pool_zero_padded"),
    (IMAGE, {"kind": "average_pool", "kernel": 3, "padding": 1}, "F.avg_pool2d(x, 3, padding=1)", "other_padding_count"),
    (IMAGE, {"kind": "global_average_pool"}, "x.amax((2, 3))", "global_max_pool_for_global_average_pool"),
    (IMAGE, {"kind": "global_max_pool"}, "x.mean((2, 3))", "global_average_pool_for_global_max_pool"),
    (SIGNAL, {"kind": "layer_norm"}, "F.layer_norm(x, [8], layer.weight, layer.bias, 1e-3)", "wrong_epsilon"),
    (IMAGE, {"kind": "batch_norm"}, "F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias, layer.training, 0.9)", "batch_norm_momentum_reversed"),
    (SIGNAL, {"kind": "dense", "units": 8}, "x @ layer.weight + layer.bias", "transposed_matrix"),
    (SIGNAL, {"kind": "prelu"}, "F.prelu(x, 0.25 + (layer.weight - layer.weight.detach()))", "prelu_slopes_ignored"),
    (SIGNAL, {"kind": "softmax", "axis": 1}, "x.softmax(-1)", "softmax_along_2"),
    (SIGNAL, {"kind": "log_softmax"}, "x.log_softmax(1)", "softmax_along_1"),
    (SIGNAL, {"kind": "elu"}, "F.elu(x, 0.9)", "wrong_alpha"),
    (SIGNAL, {"kind": "selu"}, "F.elu(x)", "elu_for_selu"),
    (SIGNAL, {"kind": "silu"}, "F.gelu(x)", "gelu_for_silu"),
    (SIGNAL, {"kind": "softplus"}, "F.silu(x)", "silu_for_softplus"),
    (SIGNAL, {"kind": "relu6"}, "x.relu()", "relu_for_relu6"),
    (SIGNAL, {"kind": "hard_sigmoid"}, "(0.2 * x + 0.5).clamp(0, 1)", "wrong_alpha"),
    (SIGNAL, {"kind": "hard_swish"}, "F.silu(x)", "silu_for_hard_swish"),
    (SIGNAL, {"kind": "tanh_gelu"}, "F.gelu(x)", "gelu_for_tanh_gelu"),
    (SIGNAL, {"kind": "affine", "times": 1 / 255}, "x / 256", "wrong_times"),
    (SIGNAL, {"kind": "transpose", "order": (2, 1)}, "x.reshape(-1, 8, 4)", "reshaped_for_transposed"),
    (SIGNAL, {"kind": "reshape", "shape": (8, 4)}, "x.mT", "unknown"),
    (SIGNAL, {"kind": "split", "sizes": (2, 2), "part": 1}, "x[:, :2]", "split_part_0"),
    (SIGNAL, {"kind": "pad", "amounts": [(0, 1)]}, "F.pad(x, (1, 0))", "pad_other_side"),
    (SIGNAL, {"kind": "crop", "amounts": [(0, 1)]}, "x[..., 1:]", "crop_other_side"),
    (IMAGE, {"kind": "upsample"}, "x.repeat(1, 1, 2, 2)", "tiled_for_upsampled"),
    (SIGNAL, {"kind": "add"}, "x * y", "multiply_for_add"),
    (SIGNAL, {"kind": "multiply"}, "x + y", "add_for_multiply"),
    (SIGNAL, {"kind": "subtract"}, "y - x", "inputs_swapped"),
    (SIGNAL, {"kind": "concatenate"}, "torch.cat([y, x], 1)", "inputs_swapped"),
    ((2,), {"kind": "embedding", "entries": 7, "units": 3}, "layer((x.long() + 1) % 7)", "codes_shifted"),
    (SIGNAL, {"kind": "dropout", "rate": 0.3, "shared_along": (1,)}, "layer(x)", "mask_not_shared"),
    (IMAGE, {"kind": "spatial_dropout", "rate": 0.3}, "F.dropout(x, 0.3, layer.training)", "drops_single_values"),
    (SIGNAL, {"kind": "alpha_dropout", "rate": 0.3}, "F.dropout(x, 0.3, layer.training)", "plain_for_alpha_dropout"),
    (SIGNAL, {"kind": "alpha_dropout", "rate": 0.3}, "F.alpha_dropout(x, 0.31, layer.training)", "wrong_rate"),
    (SIGNAL, {"kind": "gaussian_dropout", "rate": 0.3}, "x * (1 + 0.3 * torch.randn_like(x)) if layer.training else x", "wrong_draw_rate"),
    (SIGNAL, {"kind": "gaussian_noise", "stddev": 0.5}, "x + 3**0.5 * (torch.rand_like(x) - 0.5) if layer.training else x", "wrong_draw_rate"),
    (SIGNAL, {"kind": "gaussian_noise", "stddev": 0.5}, "x + 0.5 * torch.randn_like(x[:1]) if layer.training else x", "masks_shared_by_rows"),
    (SIGNAL, {"kind": "gaussian_noise", "stddev": 0.5}, "x + 0.5 * torch.randn_like(x)", "dropout_on_at_inference"),
]  # fmt: skip


def causes(checks):
    return {name for check in checks if check["status"] == "fail" for name in check["cause_id"].split()}


def with_a_wrong_layer(shape, layer, wrong):
    from dropbench.adapters.torch import TorchAdapter
    from dropbench.adapters.torch.operations import NAMES

    class Faulty(TorchAdapter):
        def __init__(self, model, weights, seed):
            super().__init__(model, weights, seed)
            for index, each in enumerate(model.layers):
                if each.name == "planted":
                    self.layers.calls[index] = eval(f"lambda layer, x, y=None: {wrong}", NAMES)

    if layer["kind"] == "embedding":
        inputs = [{"name": "input", "shape": shape}, {"name": "others", "shape": (30,)}]
        layers = [layer | {"name": "planted"}]
    else:
        inputs = [{"shape": shape}]
        sources = ("wide", "input") if Operation.by_kind[layer["kind"]].joins else ("wide",)
        first = [{"kind": "dense", "units": shape[-1]}, {"kind": "affine", "times": 3.0, "name": "wide"}]
        layers = [*first, layer | {"name": "planted", "inputs": sources}]
    # A mean lets a layer of the wrong size reach the end.
    head = [{"kind": "global_average_pool"}] if layer["kind"] == "max_pool" else []
    network = {"inputs": inputs, "layers": [*layers, *head, {"kind": "flatten"}, {"kind": "dense", "units": 1}]}
    return causes(checks_of(Faulty, {"network": network}))


@pytest.mark.parametrize(
    ("shape", "layer", "wrong", "cause"), LAYERS, ids=[f"{each[1]['kind']}-{each[3]}" for each in LAYERS]
)
def test_a_wrong_layer_is_caught_and_named(inside, shape, layer, wrong, cause):
    found = inside("torch", with_a_wrong_layer, shape, layer, wrong)
    assert cause in found
    assert found <= {cause, "unknown"}


def test_every_operation_has_a_fault():
    in_the_catalogue = {"relu", "leaky_relu", "tanh", "sigmoid", "gelu"} & set(CURVES)
    assert {layer["kind"] for _, layer, _, _ in LAYERS} | in_the_catalogue == set(Operation.by_kind) - {"unknown"}


TIED = [{"kind": "dense", "units": 32, "name": "a"}, {"kind": "tanh"}, {"kind": "dense", "units": 32, "shares": "a"}]
SGD = {"kind": "sgd", "learning_rate": 0.05}
# What the experiment asks for, the spec that a faulty adapter builds from, and the cause's identifier.
SETTINGS = [
    ({"optimizer": SGD | {"clip_value": 0.01}}, "model.with_optimizer(clip_value=None)", "clipping_ignored"),
    ({"optimizer": SGD | {"clip_norm": 0.1, "l2": 0.01}}, "model.with_optimizer(clip_norm=0.2)", "wrong_clip_norm"),
    ({"optimizer": SGD | {"groups": [{"layers": ["a"], "learning_rate": 0.01}]}}, "model.with_optimizer(groups=())", "groups_ignored"),
    ({"optimizer": {"kind": "adamw"}}, "model.with_optimizer(weight_decay=0.0, l2=0.01)", "other_decay"),
    ({"frozen": ("bias",)}, "model.with_layers([0], frozen=False)", "frozen_weight_trained"),
    ({"loss": {"label_smoothing": 0.1}}, "model.with_loss(label_smoothing=0.2)", "wrong_label_smoothing"),
    ({"loss": {"class_weights": (1, 3)}}, "model.with_loss(class_weights=None)", "class_weights_ignored"),
    ({"loss": {"kind": "absolute"}, "targets": 3}, "model.with_loss(kind='squared')", "squared_loss"),
    ({"loss": {"kind": "huber", "delta": 0.5}, "targets": 3}, "model.with_loss(delta=1.0)", "wrong_delta"),
]  # fmt: skip


def with_a_wrong_setting(fields, wrong):
    from dropbench.adapters.torch import TorchAdapter

    class Faulty(TorchAdapter):
        def __init__(self, model, weights, seed):
            super().__init__(eval(wrong), weights, seed)

    fields, targets = dict(fields), fields.get("targets", 1)
    layers = [TIED[0] | {"frozen": fields.pop("frozen", False)}, *TIED[1:], {"kind": "dense", "units": targets}]
    data = {"source": "synthetic", "task": "regression" if targets > 1 else "binary"}
    return causes(checks_of(Faulty, fields | {"data": data, "network": {"layers": layers}}))


@pytest.mark.parametrize(("fields", "wrong", "cause"), SETTINGS, ids=[each[2] for each in SETTINGS])
def test_a_wrong_setting_is_caught_and_named(inside, fields, wrong, cause):
    assert inside("torch", with_a_wrong_setting, fields, wrong) == {cause}


def with_an_untied_gradient():
    from torch.nn.functional import linear

    from dropbench.adapters.torch import TorchAdapter

    class Faulty(TorchAdapter):
        def __init__(self, model, weights, seed):
            super().__init__(model, weights, seed)
            self.layers.calls[2] = lambda layer, x: linear(x, layer.weight.detach(), layer.bias)

    checks = checks_of(Faulty, {"network": {"layers": [*TIED, {"kind": "dense", "units": 1}]}})
    return [(check["check"], check["where"]) for check in checks if check["status"] == "fail"]


def test_a_shared_weight_needs_the_gradient_of_each_use(inside):
    assert inside("torch", with_an_untied_gradient) == [("gradients", "layer 'a' (dense) weight")]
