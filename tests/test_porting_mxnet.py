"""MXNet's models as the source and the target of `port` and `compare`."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from models import in_mxnet, unproven, warm
from support import checks_of

import dropbench
from dropbench.errors import UsageError

DENSE = "sym.FullyConnected(data, num_hidden=4, name='first')"
POOLED = "sym.Pooling(sym.Convolution(data, num_filter=2, kernel=(3, 3), name='conv'), kernel=(2, 2), stride=(2, 2))"
STRIDED = "sym.Convolution(data, num_filter=2, kernel=(9, 9), stride=(8, 8), pad=(4, 4))"
BLOCK = """
import mxnet as mx
from mxnet import autograd, nd
from mxnet.gluon import nn

class Net(nn.Block):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Dense(8), nn.BatchNorm(), nn.Dense(3)
        self.drop = nn.Dropout(0.25)
        # more

    def forward(self, x):
        x = nd.relu(self.norm(self.first(x)))
        x = self.drop(x)
        return self.last(x[:, :4] + x[:, 4:])
"""


@pytest.fixture(autouse=True)
def with_warm_workers(inside):
    with warm(inside):
        yield


@pytest.fixture
def saved(inside, tmp_path):
    def save(text, shape=(6,), name="net"):
        inside("mxnet", partial(in_mxnet.save_symbol, data=shape), text, str(tmp_path / name))
        return f"{name}-symbol.json"

    return save


@pytest.fixture
def block(inside, tmp_path):
    """A variant of BLOCK in a file, with the weights of the plain one in net.params."""

    def write(name="net.py", old="", new=""):
        assert old in BLOCK
        Path(name).write_text(BLOCK.replace(old, new))
        return f"{name}:Net"

    write()
    write.outputs = inside(
        "mxnet", in_mxnet.save_block, str(tmp_path / "net.py"), "Net", str(tmp_path / "net.params"), rows(6)
    )
    return write


def rows(*shape):
    return np.random.default_rng(1).normal(size=(5, *shape)).astype(np.float32)


def ported(model, to="torch", **options):
    results = dropbench.port(model, to, "ported", **options)
    assert unproven(results) == {}
    assert results.ok
    return results


def said(results):
    return " ".join(json.loads(Path(results.folder, "run.json").read_text())["notes"])


def assert_same_outputs(inside, x, to="torch"):
    theirs = inside("mxnet", in_mxnet.predict_checkpoint, str(Path("net").resolve()), x)
    ours = inside(to, in_mxnet.run_port, to, Path("ported").resolve(), x)
    for one, other in zip(ours, theirs, strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize("data", [True, False])
def test_a_port_takes_the_images_that_a_dense_layer_flattens(inside, saved, data):
    np.save("images.npy", images := rows(1, 4, 4))
    ported(saved(DENSE, (1, 4, 4)), data="images.npy" if data else None)
    assert_same_outputs(inside, images)


def test_dropout_along_an_axis_needs_the_shape_and_keeps_its_masks(saved):
    model = saved("sym.FullyConnected(sym.Flatten(sym.Dropout(data, axes=(1,))), num_hidden=2)", (3, 2, 2))
    with pytest.raises(UsageError, match="--input-shape"):
        dropbench.port(model, "torch", "ported")
    ported(model, input_shape=(3, 2, 2))
    whole_rows = saved("sym.FullyConnected(sym.Dropout(sym.Flatten(data), axes=(1,)), num_hidden=2)", (3, 2, 2), "rows")
    assert not dropbench.compare(whole_rows, "ported", input_shape=(3, 2, 2))


def test_a_weight_with_no_learning_rate_stays_frozen(inside, saved):
    model = saved("sym.FullyConnected(data, sym.var('w', lr_mult=0), num_hidden=4, name='first')")
    ported(model)
    assert inside("torch", _trained_in_torch, Path("ported").resolve()) == ["first.bias"]
    assert "frozen" in str(unproven(dropbench.compare(saved(DENSE, name="free"), "ported")))


def _trained_in_torch(folder):
    import runpy

    model = runpy.run_path(f"{folder}/model.py")["load"]()
    return [name for name, each in model.named_parameters() if each.requires_grad]


def test_other_multipliers_are_named(saved):
    model = saved("sym.FullyConnected(data, sym.var('w', lr_mult=0.1, wd_mult=0), num_hidden=4)")
    notes = said(ported(model))
    assert "lr_mult is 0.1 for the weight 'w'" in notes
    assert "wd_mult is 0" in notes


@pytest.mark.parametrize(
    "text",
    [
        f"sym.MAERegressionOutput({DENSE})",
        f"sym.Group([sym.LogisticRegressionOutput(x := {DENSE}), sym.SoftmaxOutput(x), sym.BlockGrad(x)])",
        f"sym.SoftmaxOutput(sym.reshape({DENSE}, (0, 2, 2)))",
        f"sym.SoftmaxOutput(sym.reshape({DENSE}, (0, 2, 2)), multi_output=True)",
        f"sym.sum(sym.clip(x := {DENSE}, -1, 1) * x, axis=1)",
        f"sym.max(sym.reshape({DENSE}, (0, 1, 2, 2)), axis=2)",
        "sym.reshape(sym.FullyConnected(data, num_hidden=1), (-1,))",
    ],
)
def test_output_layers_reductions_and_a_last_reshape_give_what_they_gave(inside, saved, text):
    ported(saved(text))
    assert_same_outputs(inside, rows(6))


def test_a_loss_that_was_saved_as_an_output_is_left_out_by_name(inside, tmp_path):
    text = f"sym.Group([x := {DENSE}, sym.make_loss(sym.square(x - sym.var('label')), name='loss')])"
    inside("mxnet", partial(in_mxnet.save_symbol, data=(6,), label=(4,)), text, str(tmp_path / "net"))
    assert "is computed from a label" in said(ported("net-symbol.json"))


def test_a_symbol_from_before_version_1_is_read(inside, saved):
    """Such files have `param`, Python 2's long integers, and no inputs for batch norm's statistics."""
    model = saved(f"sym.FullyConnected(sym.BatchNorm({POOLED}, name='norm'), num_hidden=3, name='last')", (1, 8, 8))
    expected = inside("mxnet", in_mxnet.predict_checkpoint, str(Path("net").resolve()), rows(1, 8, 8))
    graph = json.loads(Path(model).read_text())
    kept = [index for index, node in enumerate(graph["nodes"]) if "moving" not in node["name"]]
    nodes = []
    for node in (graph["nodes"][index] for index in kept):
        settings = node.get("attrs", {}) if node["op"] != "null" else {}
        settings = {key: text.replace("(3, 3)", "(3L, 3L)") for key, text in settings.items()}
        inputs = [[kept.index(index), part] for index, part, _ in node["inputs"] if index in kept]
        nodes.append(
            {"op": node["op"], "name": node["name"], "param": settings, "inputs": inputs, "backward_source_id": -1}
        )
    variables = [index for index, node in enumerate(nodes) if node["op"] == "null"]
    Path(model).write_text(json.dumps({"nodes": nodes, "arg_nodes": variables, "heads": [[len(nodes) - 1, 0]]}))
    assert "1,8,8" in said(ported(model))
    (outputs,) = inside("torch", in_mxnet.run_port, "torch", Path("ported").resolve(), rows(1, 8, 8))
    np.testing.assert_allclose(outputs, expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (POOLED, "any size"),
        (
            f"sym.FullyConnected({STRIDED}, num_hidden=2)",
            "fit any from",
        ),
    ],
)
def test_a_shape_that_the_weights_leave_open_is_asked_for(saved, text, why):
    with pytest.raises(UsageError, match=f"{why}.*--input-shape"):
        dropbench.port(saved(text, (1, 16, 16)), "torch", "ported")


def test_a_refusal_names_every_obstacle(saved):
    padded = "sym.pad(sym.LRN(data, nsize=3, name='local'), 'reflect', (0, 0, 0, 0, 1, 1, 1, 1), name='mirror')"
    model = saved(f"sym.L2Normalization(sym.FullyConnected({padded}, num_hidden=3), name='unit')", (3, 4, 4))
    with pytest.raises(UsageError) as refusal:
        dropbench.port(model, "torch", "ported", input_shape=(3, 4, 4))
    for words in ("'local': it is LRN", "'mirror': it is Pad with mode=reflect", "'unit': it is L2Normalization"):
        assert words in str(refusal.value)
    assert not Path("ported").exists()
    assert dropbench.compare(model, model, input_shape=(3, 4, 4)).verdict == "not proven"


@pytest.mark.parametrize(
    ("file", "spoil", "words"),
    [
        ("net-symbol.json", lambda data: data[:100], "truncated"),
        ("net-0001.params", lambda data: data[:100], "truncated"),
        ("net-0001.params", lambda data: data.replace(b"first_bias", b"other_bias"), "no 'first_bias'"),
        ("net-symbol.json", lambda data: data.replace(b'"FullyConnected"', b'"Custom"'), "custom operators"),
        ("net-symbol.json", lambda data: data.replace(b'"FullyConnected"', b'"Novel"'), "Novel"),
    ],
)
def test_a_broken_file_gets_its_cause(saved, file, spoil, words):
    model = saved(DENSE)
    Path(file).write_bytes(spoil(Path(file).read_bytes()))
    with pytest.raises(UsageError, match=words):
        dropbench.port(model, "torch", "ported")


def test_dropout_that_is_always_on_fails(saved):
    model = saved(f"sym.Dropout({DENSE}, mode='always')")
    assert "stays on" in unproven(dropbench.compare(model, model))["inference_dropout"]


def test_selu_ports_although_mxnet_has_its_gradient_wrong(saved):
    assert "wrong gradient" in said(ported(saved(f"sym.LeakyReLU({DENSE}, act_type='selu')")))


def test_a_port_to_mxnet_goes_round_its_faults():
    """A crash in batch norm, the wrong gradients of SELU and of a bias, and statistics that stand still."""
    Path("net.py").write_text(
        "import torch\nfrom torch import nn\ntorch.manual_seed(0)\n"
        "net = nn.Sequential(nn.BatchNorm2d(32), nn.Conv2d(32, 128, 2), nn.BatchNorm2d(128), nn.Flatten(),\n"
        "    nn.Linear(128, 128), nn.BatchNorm1d(128), nn.SELU())\n"
        "for each in (*net[0].parameters(), net[4].weight):\n    each.requires_grad = False\n"
    )
    ported("net.py:net", "mxnet", input_shape=(32, 2, 2))
    assert Path("ported/model.py").read_text().count("lr_mult = 0") == 3


def test_batch_norm_over_one_axis_of_space_trains_in_mxnet(inside):
    """oneDNN holds the arrays around it in layouts of its own, on which MXNet's backward pass crashes."""
    layers = [
        {"kind": "convolution", "filters": 16, "kernel": 1},
        {"kind": "batch_norm"},
        {"kind": "convolution", "filters": 2, "kernel": 6},
        {"kind": "batch_norm"},
        {"kind": "global_max_pool"},
        {"kind": "dense", "units": 1},
    ]
    checks = inside("mxnet", checks_of, "mxnet", {"network": {"inputs": [{"shape": (4, 8)}], "layers": layers}})
    assert {check["status"] for check in checks} == {"pass"}


def test_batch_norm_over_one_axis_of_space_ports_from_and_to_mxnet(saved):
    text = "sym.BatchNorm(sym.Convolution(data, num_filter=16, kernel=(1,)), fix_gamma=False, name='norm')"
    ported(saved(f"sym.Convolution({text}, num_filter=16, kernel=(2,))", (4, 8)), "mxnet", input_shape=(4, 8))
    assert "self.norm(F.reshape(" in Path("ported/model.py").read_text()
    assert dropbench.port("ported", "torch", "back", input_shape=(4, 8))
    assert "norm=nn.BatchNorm1d(16" in Path("back/model.py").read_text()


def test_a_block_that_cannot_be_hybridized_ports_with_its_saved_parameters(inside, block):
    ported(block(), weights="net.params")
    (outputs,) = inside("torch", in_mxnet.run_port, "torch", Path("ported").resolve(), rows(6))
    np.testing.assert_allclose(outputs, block.outputs, atol=1e-5)
    assert "self.norm = " in Path("ported/model.py").read_text()
    with pytest.raises(UsageError, match="--weights"):
        dropbench.port(block(), "torch", "other")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("x = self.drop(x)", "x = self.drop(x) if len(x) > 1 else x * 2", "one row"),
        ("x = self.drop(x)", "x = self.drop(x) * float(x.max().asscalar() < 1e30)", "asscalar"),
        ("x = self.drop(x)", "x = self.drop(x).detach()", "BlockGrad"),
        ("x = self.drop(x)", "with autograd.pause(autograd.is_training()):\n            x = self.drop(x)", "pause"),
        ("x = self.drop(x)", "x = self.drop(x) - x.mean(axis=0, keepdims=True)", "across the rows"),
        ("self.first(x)", "nd.dot(x, nd.Dropout(self.first.weight.data()).T) + self.first.bias.data()", "computed"),
    ],
)
def test_what_a_block_does_besides_its_layers_is_refused(block, old, new, words):
    with pytest.raises(UsageError, match=words):
        dropbench.port(block("odd.py", old, new), "torch", "ported", weights="net.params", input_shape=(6,))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("x = self.drop(x)", "x = nd.Dropout(x, p=0.25) if autograd.is_training() else x", None),
        ("x = self.drop(x)", "with autograd.predict_mode():\n            x = self.drop(x)", "never comes on"),
        ("nn.BatchNorm()", "nn.BatchNorm(use_global_stats=True)", "running statistics"),
        ("# more", "self.last.collect_params().setattr('grad_req', 'null')", "frozen"),
    ],
)
def test_blocks_are_compared_in_training_too(block, old, new, words):
    results = dropbench.compare(block(), block("other.py", old, new), weights=["net.params"] * 2, input_shape=(6,))
    assert results.ok if words is None else words in str(unproven(results))


def _port_a_live_block(folder):
    import runpy

    import mxnet as mx

    model = runpy.run_path(f"{folder}/net.py")["Net"]()
    model.load_parameters(f"{folder}/net.params")
    model.hybridize()

    def state():
        own = model.collect_params().values()
        return [array.asnumpy() for each in own for array in (each.data(), *(each._grad or ()))]

    before, call = state(), mx.gluon.Block.__call__
    ok = dropbench.compare(model, model, f"{folder}/out").ok
    return ok, all(map(np.array_equal, before, state())), model.first._active and mx.gluon.Block.__call__ is call


def test_a_live_block_is_left_as_it_was(inside, block, tmp_path):
    assert inside("mxnet", _port_a_live_block, tmp_path) == (True, True, True)


@pytest.mark.parametrize("to", ["torch", "keras"])
@pytest.mark.parametrize("name", ["resnet18_v1", "mobilenetv2_1.0", "squeezenet1.1", "densenet121"])
def test_zoo_networks_port(inside, thorough, tmp_path, name, to):
    if not thorough:
        pytest.skip("needs --thorough")
    x = rows(3, 224, 224)[:2]
    expected = inside("mxnet", in_mxnet.export_zoo, name, str(tmp_path / "net"), x)
    ported("net-symbol.json", to, input_shape=(3, 224, 224))
    (outputs,) = inside(to, in_mxnet.run_port, to, tmp_path / "ported", x)
    limit = 2e-5 * np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 100 * limit  # or the early layers could hold anything
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=limit)
