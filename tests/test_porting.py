"""`port` and `compare`."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from models import SAVE
from support import FRAMEWORKS, ROOT

import dropbench
from dropbench.cli import main
from dropbench.errors import UsageError
from dropbench.porting import jobs as hosted
from dropbench.porting.differences import Side
from dropbench.porting.portable import Portable
from dropbench.porting.proof import generated_inputs, prove

NET = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8, eps=1e-5, momentum=0.1)
        for tensor in (self.norm.weight, self.norm.running_mean, self.norm.running_var):
            tensor.data.uniform_(0.5, 2)
        self.drop = nn.Dropout(0.2)
        # last

    def forward(self, x):
        x = F.leaky_relu(self.a(x), 0.01)
        x = self.drop(x)
        x = torch.tanh(self.norm(self.b(x)))
        return self.c(x)
"""


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(20 if metafunc.config.getoption("--thorough") else 4))


def describe(inside, model):
    return Portable.model_validate(inside(model[0], hosted.describe, None, *model))


def checks_between(inside, *models):
    """What `compare` finds, in processes that stay up. A model is its framework, its path and its weights."""
    sides = [Side(label, describe(inside, model)) for label, model in zip("AB", models, strict=True)]
    x, delta = generated_inputs(sides[0].network)
    ran = [inside(model[0], hosted.exercise, None, *model, x, delta) for model in models]
    return [check for own in prove(sides, ran, x, delta)[0] for check in own]


def torch_model(name, old="", new=""):
    assert old in NET
    Path(name).write_text(NET.replace(old, new))
    return "torch", f"{Path(name).resolve()}:Net", None


@pytest.mark.parametrize("source", FRAMEWORKS)
def test_random_networks_port_in_every_direction(inside, tmp_path, source, seed):
    original = source, *inside(source, SAVE[source], seed, tmp_path)
    for target in set(FRAMEWORKS) - {source}:
        (folder := tmp_path / target).mkdir()
        for name, content in inside(target, hosted.write, None, target, describe(inside, original)).items():
            (folder / name).write_bytes(content.tobytes())
        assert "dropbench" not in (folder / "model.py").read_text()
        checks = checks_between(inside, original, (target, f"{folder / 'model.py'}:load", None))
        assert [check for check in checks if check.status != "pass"] == []
        assert next(check.relative for check in checks if check.check == "same_predictions") < 1e-5


@pytest.mark.parametrize(
    ("old", "new", "cause", "outputs_differ"),
    [
        (
            "# last",
            "self.b.weight.data = self.b.weight.data.T.contiguous()",
            "'b', the square weight matrix is transposed",
            True,
        ),
        ("# last", "self.a.weight.data = self.a.weight.data.T.reshape(8, 6)", "'a', the weight", True),
        ("0.01)", "0.3)", "the slope is 0.01 in A and 0.3 in B", True),
        ("1e-5", "1e-3", "the epsilon is 1e-05 in A and 0.001 in B", True),
        ("torch.tanh(self.norm(self.b(x)))", "self.norm(self.b(x))", "B is missing the tanh activation", True),
        ("torch.tanh(", "torch.sigmoid(", "A has tanh", True),
        ("F.leaky_relu(self.a(x), 0.01)", "self.a(x).tanh()", "A has leaky_relu", True),
        ("torch.tanh(self.norm(self.b(x)))", "self.norm(torch.tanh(self.b(x)))", "before batch_norm", True),
        ("# last", "self.c.bias.data.zero_()", "B has no bias", True),
        ("# last", "self.norm.reset_running_stats()", "running statistics were not carried over", True),
        ("# last", "self.norm.weight.data.fill_(1)", "B has no scale", True),
        (
            "# last",
            "self.norm.running_mean, self.norm.running_var = self.norm.running_var, self.norm.running_mean",
            "B's mean is A's variance",
            True,
        ),
        ("# last", "self.c.weight.data = self.c.weight.data.half().float()", "has been rounded", True),
        ("self.c(x)", "self.c(x).softmax(1)", "A ends in raw scores and B in softmax", True),
        ("0.2", "0.8", "the dropout rate is 0.2 in A and 0.8 in B", False),
        ("momentum=0.1", "momentum=0.9", "keeps 0.9 of the old value in A and 0.1 in B", False),
        ("nn.Dropout(0.2)", "nn.Identity()", "B is missing the dropout", False),
        ("nn.Dropout(0.2)", "lambda x: F.dropout(x, 0.2)", "B's dropout stays on at inference", False),
        ("nn.Dropout(0.2)", "lambda x: F.dropout(x, 0.2, False)", "B's dropout never comes on in training", False),
    ],
    ids=range(19),
)
def test_a_porting_mistake_is_named(inside, old, new, cause, outputs_differ):
    checks = checks_between(inside, torch_model("a.py"), torch_model("b.py", old, new))
    failed = {check.check: check.cause for check in checks if check.status == "fail"}
    assert failed
    assert all(cause in each for each in failed.values()), failed
    assert ("same_predictions" in failed, "same_gradients" in failed) in (
        (outputs_differ, outputs_differ),
        (outputs_differ, False),
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch.tanh(", "F.elu(", "elu"),
        ("torch.tanh(self.norm(self.b(x)))", "F.gelu(self.b(x), approximate='tanh')", "approximate=tanh"),
        ("self.b(x)", "self.b(x) + x", "joins two values"),
        ("self.a(x)", "self.a(x / 255)", "div"),
        ("self.b(x)", "self.b(self.b(x))", "shared"),
        ("# last", "self.norm = nn.LayerNorm(8)", "'norm'.*LayerNorm"),
        ("x = self.drop(x)", "x = x if x.sum() > 0 else -x", "sum"),
        ("torch.manual_seed(0)", "", "--weights"),
        ("def __init__(self)", "def __init__(self, width)", "no arguments"),
    ],
    ids=range(9),
)
def test_what_is_not_supported_is_refused(inside, old, new, message):
    with pytest.raises(UsageError, match=message):
        describe(inside, torch_model("net.py", old, new))


@pytest.mark.parametrize("source", FRAMEWORKS)
def test_a_truncated_file_is_refused(inside, tmp_path, source):
    model = source, *inside(source, SAVE[source], 2, tmp_path)
    file = max((path for path in tmp_path.iterdir() if path.suffix != ".json"), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(UsageError, match="truncated"):
        describe(inside, model)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").resolve(),)


def save_keras_oddities(folder):
    import keras

    x = keras.Input((4,))
    keras.Model(x, keras.layers.Lambda(lambda x: x, name="mine")(keras.layers.Dense(2)(x))).save(folder / "lambda.h5")
    keras.Model(x, keras.layers.Dropout(0.5)(keras.layers.Dense(2)(x), training=True)).save(folder / "stuck.keras")


def test_no_stored_code_runs(inside, tmp_path):
    (tmp_path / "trap.pt").write_bytes(pickle.dumps(Trap(), protocol=2))
    with pytest.raises(UsageError, match="never loaded"):
        describe(inside, (*torch_model("net.py")[:2], str(tmp_path / "trap.pt")))
    assert not Path("sprung").exists()
    inside("keras", save_keras_oddities, tmp_path)
    with pytest.raises(UsageError, match=r"'mine'.*Lambda"):
        describe(inside, ("keras", str(tmp_path / "lambda.h5"), None))


def test_dropout_that_stays_on_is_reported_in_keras_and_mxnet(inside, tmp_path):
    inside("keras", save_keras_oddities, tmp_path)
    path = Path(inside("mxnet", SAVE["mxnet"], 1, tmp_path)[0])
    graph = json.loads(path.read_text())
    next(node for node in graph["nodes"] if node["op"] == "Dropout")["attrs"]["mode"] = "always"
    path.write_text(json.dumps(graph))
    for model in (("keras", str(tmp_path / "stuck.keras"), None), ("mxnet", str(path), None)):
        statuses = {check.check: check.status for check in checks_between(inside, model, model)}
        assert (statuses["inference_dropout"], statuses["same_predictions"]) == ("fail", "skipped")


@pytest.mark.parametrize("ending", ["h5", "keras"])
def test_keras_2_files_give_what_keras_2_gave(inside, ending):
    folder = ROOT / "tests" / "models" / "keras2"
    model = ("keras", str(folder / f"model.{ending}"), None)
    ran = inside("keras", hosted.exercise, None, *model, np.ones((1, 12), "f"), np.ones((1, 3), "f"))
    assert np.allclose(ran["outputs"], json.loads((folder / "outputs_for_ones.json").read_text()), atol=1e-6)
    assert describe(inside, model).stuck_off == ("off",)


def test_two_models_do_not_share_the_modules_beside_them():
    for folder, slope in (("old", 0.01), ("new", 0.3)):
        Path(folder).mkdir()
        Path(folder, "settings.py").write_text(f"SLOPE = {slope}")
        Path(folder, "net.py").write_text("import settings" + NET.replace("0.01", "settings.SLOPE"))
    results = dropbench.compare("old/net.py:Net", "new/net.py:Net")
    assert not results.ok
    assert "the slope is 0.01" in results.checks.query("check == 'same_layers'").cause.item()


def port_live_model(folder):
    from torch import nn

    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout(0.1), nn.Linear(5, 2))
    results = dropbench.port(model, "mxnet", folder / "live", data=np.ones((7, 3)))
    return results.ok, results.manifest.notes, model.training, model[1].num_batches_tracked.item()


def test_a_live_model_is_ported_and_left_as_it_was(inside, tmp_path):
    ok, notes, training, batches = inside("torch", port_live_model, tmp_path)
    assert (ok, training, batches) == (True, True, 0)
    assert any("your 7 rows" in note for note in notes)
    assert "- Running variance: unbiased → biased" in notes


@pytest.mark.parametrize(
    ("name", "words"), [("net.pt", "file.py:name"), ("net.params", "symbol.json"), ("net.onnx", "not a kind of model")]
)
def test_weights_alone_and_foreign_files_exit_2(name, words, capsys):
    Path(name).touch()
    assert main(["port", name, "--to", "keras"]) == 2
    assert words in capsys.readouterr().err
