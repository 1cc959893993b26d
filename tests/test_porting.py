"""`port` and `compare` between frameworks, as commands."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from models import random_shapes, random_source, save_checkpoint, unproven, warm
from support import FRAMEWORKS, cli

import dropbench
from dropbench.cli import main

SMALL = """
import torch
from torch import nn
import settings

def Net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.LeakyReLU(settings.SLOPE), nn.Linear(5, 2))
"""
LENET = """
import keras
from keras import layers

def load():
    keras.utils.set_random_seed(0)
    blocks = [(layers.Conv2D(n, 5, activation="relu", name=f"conv{n}"), layers.MaxPooling2D()) for n in (6, 16)]
    head = [layers.Flatten(), layers.Dense(32, "relu"), layers.Dropout(0.3), layers.Dense(4, name="scores")]
    return keras.Sequential([keras.Input((28, 28, 1)), *blocks[0], *blocks[1], *head])
"""
TRAINING = """
import torch
from torch import nn

from ported.model import load

torch.manual_seed(0)
y = torch.randint(4, (640,))
x = torch.randn(640, 28, 28, 1) + torch.randn(4, 28, 28, 1)[y]
model = load()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for epoch in range(3):
    model.train()
    for rows in torch.randperm(512).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        accuracy = (model(x[512:]).argmax(1) == y[512:]).float().mean().item()
assert accuracy > 0.9, accuracy
"""
RESNET = """
from transformers import ResNetForImageClassification

def load():
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
"""


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(20 if metafunc.config.getoption("--thorough") else 1))


@pytest.mark.parametrize("source", FRAMEWORKS)
def test_random_networks_port_in_every_direction(inside, source, seed):
    model, shapes = random_source(source, seed), inside(source, random_shapes, source, seed)
    for target in sorted(set(FRAMEWORKS) - {source}):
        with warm(inside):
            results = dropbench.port(model, target, target, input_shape=shapes)
        assert unproven(results) == {}
        assert results.checks.query("check == 'same_predictions'").relative.item() < 1e-4
        assert "dropbench" not in Path(target, "model.py").read_text()


def layer_names(path):
    return [name for name, _ in runpy.run_path(path)["load"]().named_children()]


def test_a_ported_lenet_goes_on_training(inside, tmp_path):
    Path("lenet.py").write_text(LENET)
    with warm(inside):
        assert dropbench.port("lenet.py", "torch", "ported")
    assert {"conv6", "conv16", "scores"} < set(inside("torch", layer_names, str(tmp_path / "ported/model.py")))
    Path("train.py").write_text(TRAINING)
    done = cli("verify", "train.py", "--out", "checked")
    assert done.returncode == 0, done.stdout + done.stderr


def called(path, x):
    """Without dropbench."""
    model = runpy.run_path(path)["load"]()
    if not hasattr(model, "named_children"):
        return np.array(model(x)["logits"])
    import torch

    with torch.no_grad():
        output = model(torch.tensor(x))
    return getattr(output, "logits", output).numpy()


def test_resnet_50_ports_to_keras_with_its_real_weights(inside, tmp_path, thorough):
    if not thorough:
        pytest.skip("it downloads the model, and takes a minute")
    Path("resnet.py").write_text(RESNET)
    assert unproven(dropbench.port("resnet.py", "keras", "out", input_shape=(3, 224, 224))) == {}
    x = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype("f")
    original = inside("torch", called, str(tmp_path / "resnet.py"), x)
    assert np.allclose(inside("keras", called, str(tmp_path / "out/model.py"), x), original, atol=1e-4)


def test_a_sweeps_kept_model_ports(inside, tmp_path):
    x = np.random.default_rng(0).normal(size=(80, 2))
    table = pd.DataFrame({"size": x[:, 0], "kind": np.where(x[:, 1] > 0, "a", "b"), "label": x.sum(1) > 0})
    table.to_csv("mine.csv", index=False)
    kept = dropbench.sweep("mine.csv", out="swept", quick=True).model
    with warm(inside):
        with pytest.raises(dropbench.UsageError, match="swept is an input"):
            dropbench.port("swept", "torch", "swept", overwrite=True)
        results = dropbench.port("swept", "torch", "out", data="mine.csv")
    assert results
    assert "model.transform(rows)" in Path("out/model.py").read_text()
    logits = inside("torch", called, str(tmp_path / "out/model.py"), kept.transform(table).astype("f"))
    assert np.allclose(logits, kept.fitted.scores(kept._features(table)[0]), atol=1e-5)
    other = f"from torch import nn\nnet = nn.Sequential(nn.Linear({kept.transform(table).shape[1]}, 1))"
    Path("other.py").write_text(other)
    with warm(inside):
        drawn = dropbench.compare("swept", "other.py:net", "compared").stored.checked_networks()
    assert len(drawn["other.py:net"].layers) == 1


def test_two_models_do_not_share_the_modules_beside_them():
    for folder, slope in (("old", 0.01), ("new", 0.3)):
        Path(folder).mkdir()
        Path(folder, "settings.py").write_text(f"SLOPE = {slope}")
        Path(folder, "net.py").write_text(SMALL)
    results = dropbench.compare("old/net.py:Net", "new/net.py:Net")
    assert not results
    assert "the slope is 0.01" in str(results)


def test_layers_that_could_not_be_compared_are_not_called_the_same(inside):
    text = SMALL.replace("import settings", "").replace("nn.LeakyReLU(settings.SLOPE)", "nn.Mish(), nn.Dropout(rate)")
    Path("net.py").write_text(text.replace("Net()", "Net(rate)"))
    with warm(inside):
        results = dropbench.compare("net.py:Net(0.2)", "net.py:Net(0.5)", "out")
    assert "A part could not be checked, and the models do not act alike." in str(results)


def compare_live_models():
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout(0.1), nn.Linear(5, 2))
    model[3].eval()

    def state():
        tensors = [*model.state_dict().values(), torch.get_rng_state()]
        return [each.tolist() for each in tensors], [each.training for each in model], model[0].weight.grad

    before, results = state(), dropbench.compare(model, model, data=np.ones((7, 3)))
    return results.ok, results.manifest.notes, before == state()


def test_a_live_model_is_left_as_it_was(inside):
    ok, notes, unchanged = inside("torch", compare_live_models)
    assert ok
    assert unchanged
    assert any("your 7 rows" in note for note in notes)


def test_a_port_does_not_overwrite_the_model_that_it_reads(inside, tmp_path):
    inside("mxnet", save_checkpoint, tmp_path)
    with warm(inside):
        assert dropbench.port("net-symbol.json", "torch", "out")
        text = Path("out/model.py").read_text()
        with pytest.raises(dropbench.UsageError, match="is an input"):
            dropbench.port("out", "mxnet", "out", overwrite=True)
        with pytest.raises(dropbench.UsageError, match="holds results of `dropbench port`"):
            dropbench.compare("net-symbol.json", "out", "out")
        assert dropbench.compare("net-symbol.json", "out", "out", overwrite=True)
    assert Path("out/model.py").read_text() == text
    assert Path("out/weights.pt").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [("net.pt", "file.py:name"), ("net.params", "symbol.json"), ("net.pb", "not a kind of model")],
)
def test_weights_alone_and_foreign_files_exit_2(name, words, capsys):
    Path(name).touch()
    assert main(["port", name, "--to", "keras"]) == 2
    assert words in capsys.readouterr().err
