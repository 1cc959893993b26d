"""ONNX files and scikit-learn's perceptrons as the source of `port` and `compare`."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import unproven, warm
from models.in_mxnet import run_port
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler

import dropbench
from dropbench.adapters.dataflow import forms
from dropbench.adapters.dataflow.program import Value
from dropbench.errors import UsageError
from dropbench.network.operations.base import Context

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

NET = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.depthwise = nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, groups=4, bias=False)
        self.slopes, self.norm, self.table = nn.PReLU(4), nn.BatchNorm2d(4), nn.Embedding(7, 3)
        self.hidden, self.row_norm, self.last = nn.Linear(22, 8), nn.LayerNorm(8), nn.Linear(4, 3)
        for each in (self.norm.running_mean, self.norm.running_var, self.row_norm.weight, self.row_norm.bias):
            each.data.uniform_(0.5, 2)

    def forward(self, image, codes):
        x = self.norm(F.silu(self.conv(image / 2 - 1)))
        x = x + self.slopes(self.depthwise(F.pad(x, (1, 1, 2, 0))))
        x = F.interpolate(F.max_pool2d(x, 3, 2, ceil_mode=True), scale_factor=2)
        x = F.avg_pool2d(x * x.mean((2, 3), keepdim=True).sigmoid().expand_as(x), 2)
        x = torch.cat([x.view(x.size(0), -1), self.table(codes).flatten(1)], 1)
        first, second = F.gelu(self.row_norm(self.hidden(x))).split(4, 1)
        return self.last(F.relu6(first) - F.hardswish(second)).softmax(1), F.hardtanh(second)[:, 0]
"""


@pytest.fixture(autouse=True)
def with_warm_workers(inside):
    with warm(inside):
        yield


def rows(*shape):
    return np.random.default_rng(1).normal(size=(5, *shape)).astype(np.float32)


def written(body, version=13, signature="(float[N,6] x) => (float[N,3] y)", name="net.onnx", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["": {version}]> net {signature} {{ {body} }}')
    for number, (key, shape) in enumerate(weights.items()):
        array = np.random.default_rng(number).normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
    onnx.save(model, name)
    return name


def port_outputs(inside, model, *inputs, to="torch", **options):
    results = dropbench.port(model, to, "ported", **options)
    assert unproven(results) == {}
    assert results.ok
    return inside(to, run_port, to, Path("ported").resolve(), *inputs)


def assert_ports(inside, *inputs, to="torch", **options):
    """Against ONNX Runtime alone, a row at a time."""
    session = onnxruntime.InferenceSession("net.onnx")
    names = [each.name for each in session.get_inputs()]
    each_row = [session.run(None, {name: x[[row]] for name, x in zip(names, inputs, strict=True)}) for row in range(5)]
    found = port_outputs(inside, "net.onnx", *inputs, to=to, **options)
    for ours, theirs in zip(found, map(np.concatenate, zip(*each_row, strict=True)), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5)


def _export(path, version, any_batch):
    import torch

    exec(NET, defined := {})
    inputs, names = (torch.zeros(1, 3, 8, 8), torch.zeros(1, 2, dtype=torch.int64)), ["image", "codes"]
    axes = {name: {0: "rows"} for name in names} if any_batch else None
    with warnings.catch_warnings(action="ignore"):
        options = {"opset_version": version, "input_names": names, "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(defined["Net"]().eval(), inputs, path, **options)


@pytest.mark.parametrize(
    ("version", "any_batch", "to"), [(10, False, "torch"), (13, True, "mxnet"), (20, True, "torch")]
)
def test_what_pytorch_exports_is_ported(inside, tmp_path, version, any_batch, to):
    inside("torch", _export, tmp_path / "net.onnx", version, any_batch)
    assert_ports(inside, rows(3, 8, 8), np.arange(10).reshape(5, 2) % 7, to=to)


def test_a_channels_last_file_with_open_sizes_needs_its_shape(inside):
    body = """first = Transpose<perm=[0,3,1,2]>(x)
        features = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(first, kernel)
        shifted = Add(features, bias)
        y = Softmax<axis=2>(shifted)"""
    written(body, 9, "(float[N,H,W,2] x) => (float[N,3,A,B] y)", kernel=(3, 2, 3, 3), bias=(3, 1, 1))
    with pytest.raises(UsageError, match="--input-shape"):
        dropbench.port("net.onnx", "torch", "ported")
    with pytest.raises(UsageError, match="any,any,2"):
        dropbench.port("net.onnx", "torch", "ported", input_shape=(2, 6, 6))
    assert_ports(inside, rows(6, 6, 2), input_shape=(6, 6, 2))


@pytest.mark.parametrize("version", [1, 6])
def test_sets_that_onnx_runtime_no_longer_runs_are_converted(inside, version):
    flatten = "Reshape<shape=[1,6]>(z)" if version == 1 else "Flatten(z)"
    body = "z = Mul<broadcast=1, axis=1>(x, c)\n"
    body += f"flat = {flatten}\nproduct = MatMul(flat, w)\nsum = Add<broadcast=1>(product, b)\ny = Relu(sum)"
    model = onnx.load(written(body, version, "(float[1,2,3] x) => (float[1,3] y)", w=(6, 3), b=(3,), c=(2,)))
    w, b, c = map(onnx.numpy_helper.to_array, model.graph.initializer)
    (outputs,) = port_outputs(inside, "net.onnx", rows(2, 3))
    np.testing.assert_allclose(outputs, np.maximum((rows(2, 3) * c[:, None]).reshape(5, 6) @ w + b, 0), atol=1e-5)


def test_a_port_is_compared_with_the_file_and_a_changed_slope_is_found():
    body = (
        "hidden = Gemm<transB=1, alpha=0.5>(x, w, b)\nkept = Dropout<ratio=0.2>(hidden)\ny = LeakyRelu<alpha={}>(kept)"
    )
    dropbench.port(written(body.format(0.1), 10, w=(3, 6), b=(3,)), "torch", "ported")
    assert "Dropout(0.2)" in Path("ported/model.py").read_text()
    assert dropbench.compare("net.onnx", "ported")
    other = written(body.format(0.101), 10, name="other.onnx", w=(3, 6), b=(3,))
    assert "slope" in str(unproven(dropbench.compare(other, "ported")))


def test_a_refusal_names_every_obstacle():
    body = """product = MatMul(x, w)
        raised = Exp(product)
        across = Softmax<axis=0>(raised)
        noise = RandomNormal<shape=[1]>()
        y = Add(across, noise)"""
    with pytest.raises(UsageError) as refusal:
        dropbench.port(written(body, w=(6, 3)), "torch", "ported")
    for words in ("it is Exp", "it is Softmax that works across the rows", "it is RandomNormal"):
        assert words in str(refusal.value)


def test_a_truncated_file_is_called_so():
    Path("net.onnx").write_bytes(Path(written("y = MatMul(x, w)", w=(6, 3))).read_bytes()[:60])
    with pytest.raises(UsageError, match="truncated"):
        dropbench.port("net.onnx", "torch", "ported")


def with_external_data(path, location):
    model = onnx.load(written("y = MatMul(x, w)", w=(6, 3)))
    (tensor,) = model.graph.initializer
    Path("weights.data").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    Path(path).write_bytes(model.SerializeToString())
    return path


def test_external_data_beside_the_file_is_read(inside):
    with_external_data("net.onnx", "weights.data")
    assert_ports(inside, rows(6))
    Path("weights.data").unlink()
    with pytest.raises(UsageError, match=r"weights\.data, which is missing"):
        dropbench.port("net.onnx", "torch", "other")


@pytest.mark.parametrize("location", ["../weights.data", "{}/weights.data", "link.data"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    Path("inner").mkdir()
    Path("inner/link.data").symlink_to(tmp_path / "weights.data")
    with pytest.raises(UsageError, match="outside the model's folder"):
        dropbench.port(with_external_data("inner/net.onnx", location.format(tmp_path)), "torch", "ported")


@given(
    st.sampled_from(["add", "subtract", "multiply", "divide"]),
    st.lists(st.booleans(), max_size=3),
    st.booleans(),
)
def test_arithmetic_with_any_broadcast_constant_is_read_as_what_it_computes(kind, varies, constant_first):
    x, constant_first = rows(2, 3, 4).astype(float), constant_first and kind != "divide"
    shape = [size if own else 1 for size, own in zip((4, 3, 2), varies, strict=False)][::-1]
    constant, value = np.random.default_rng(0).uniform(1, 2, shape), x
    for layer in forms.with_constant(kind, Value(x), constant, constant_first).layers:
        value = layer.forward(Context(value.shape[1:], {}, False, float), value)[0]
    expected = getattr(np, kind)(*((constant, x) if constant_first else (x, constant)))
    np.testing.assert_allclose(value, expected, atol=1e-6)


def fitted(model, y):
    with warnings.catch_warnings(action="ignore"):  # it does not converge
        return model.fit(np.random.default_rng(0).normal(3, 2, (len(y), 6)), y)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (MLPClassifier((8, 5), max_iter=5, random_state=0), list("abc") * 10),
        (MLPClassifier((8,), "logistic", max_iter=5, random_state=0), list("ab") * 15),
        (make_pipeline(MinMaxScaler((-1, 1)), MLPRegressor(max_iter=5, random_state=0)), np.eye(30)[:, :2]),
        (make_pipeline(StandardScaler(), MLPRegressor(activation="tanh", max_iter=5, random_state=0)), range(30)),
    ],
)
def test_a_perceptron_of_scikit_learn_gives_what_it_predicts(inside, model, y):
    expected = getattr(fitted(model, y), "predict_proba", model.predict)(rows(6))
    (outputs,) = port_outputs(inside, model, rows(6))
    assert outputs.shape == expected.shape
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    getattr(model, "_final_estimator", model).coefs_[0][0, 0] += 0.01
    assert dropbench.compare(model, "ported").verdict == "failed"


def test_what_is_not_a_fitted_perceptron_is_refused_by_name():
    with pytest.raises(UsageError, match=r"fit\(\)"):
        dropbench.port(MLPClassifier(), "torch", "ported")
    with pytest.raises(UsageError, match="PolynomialFeatures"):
        dropbench.port(
            fitted(make_pipeline(PolynomialFeatures(), MLPRegressor(max_iter=1)), range(9)), "torch", "ported"
        )
