"""PyTorch's models as people write them, and the faults that `compare` must find in them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from models import unproven, warm

import dropbench
from dropbench.errors import UsageError
from dropbench.execution.job import run_file

IMPORTS = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
"""
NET = """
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


@pytest.fixture(autouse=True)
def _warm(inside):
    with warm(inside):
        yield


def written(name, text, *changes):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    Path(f"{name}.py").write_text(IMPORTS + text)
    return f"{name}.py:Net"


def against_the_plain_one(*changes):
    found = unproven(dropbench.compare(written("a", NET), written("b", NET, *changes)))
    return {check: cause.replace("a.py:Net", "A").replace("b.py:Net", "B") for check, cause in found.items()}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "# last",
            "self.b.weight.data = self.b.weight.data.T.contiguous()",
            "'b', the square weight matrix is transposed",
        ),
        ("# last", "self.a.weight.data = self.a.weight.data.T.reshape(8, 6)", "reshaped where it needed transposing"),
        ("0.01)", "0.3)", "the slope is 0.01 in A and 0.3 in B"),
        ("1e-5", "1e-3", "the epsilon is 1e-05 in A and 0.001 in B"),
        ("torch.tanh(self.norm(self.b(x)))", "self.norm(self.b(x))", "B is missing the tanh activation"),
        ("torch.tanh(", "torch.sigmoid(", "A has tanh"),
        ("torch.tanh(self.norm(self.b(x)))", "self.norm(torch.tanh(self.b(x)))", "before batch_norm"),
        ("# last", "self.c.bias.data.zero_()", "B has no bias"),
        ("# last", "self.norm.reset_running_stats()", "running statistics were not carried over"),
        ("# last", "self.c.weight.data = self.c.weight.data.half().float()", "has been rounded"),
        ("self.c(x)", "self.c(x).softmax(1)", "A ends in raw scores and B in softmax"),
    ],
    ids=range(11),
)
def test_a_mistake_at_inference_is_named(old, new, cause):
    found = against_the_plain_one((old, new))
    assert found.keys() == {"same_layers", "same_predictions"}
    assert all(cause in each for each in found.values()), found


def test_two_mistakes_are_both_named():
    cause = against_the_plain_one(("0.01)", "0.3)"), ("1e-5", "1e-3"))["same_layers"]
    assert "the slope is" in cause
    assert "the epsilon is" in cause


@pytest.mark.parametrize(
    ("old", "new", "check", "cause"),
    [
        ("0.2", "0.8", "training_settings", "the dropout rate is 0.2 in A and 0.8 in B"),
        ("momentum=0.1", "momentum=0.9", "training_settings", "keeps 0.9 of the old value in A and 0.1 in B"),
        ("nn.Dropout(0.2)", "nn.Identity()", "training_settings", "B is missing the dropout"),
        ("# last", "self.a.requires_grad_(False)", "training_settings", "frozen in B"),
        ("# last", "self.norm.eval().train = lambda mode: None", "training_settings", "held to its running statistics"),
        (
            "self.a(x)",
            "F.linear(x, F.dropout(self.a.weight, 0.5, self.training), self.a.bias)",
            "training_settings",
            "DropConnect",
        ),
        ("nn.Dropout(0.2)", "lambda x: F.dropout(x, 0.2)", "inference_dropout", "B's dropout stays on at inference"),
        ("nn.Dropout(0.2)", "lambda x: F.dropout(x, 0.2)", "inference_repeat", "B's dropout stays on at inference"),
        ("nn.Dropout(0.2)", "lambda x: F.dropout(x, 0.2, False)", "training_dropout", "never comes on in training"),
        ("# last", "self.b.weight.register_hook(lambda gradient: 1.01 * gradient)", "same_gradients", ""),
        (
            "# last",
            "self.drop.register_forward_pre_hook(lambda *_: torch.manual_seed(0) and None)",
            "mask_freshness",
            "mask",
        ),
        (
            "return self.c(x)",
            "return self.c(x).softmax(1) if len(x) == 1 else self.c(x)",
            "same_outputs",
            "a batch of 1",
        ),
    ],
    ids=range(12),
)
def test_each_check_fails_on_a_fault_of_its_own(old, new, check, cause):
    results = dropbench.compare(written("a", NET), written("b", NET, (old, new)))
    (found,) = results.checks.query("check == @check and status == 'fail'").cause
    assert cause in found.replace("a.py:Net", "A").replace("b.py:Net", "B")
    assert not results


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.drop(x)", "F.dropout(x, self.drop.p, self.training)"),
        ("self.drop(x)", "self.drop(x) if self.training else x"),
        ("self.c(x)", "x @ self.c.weight.T + self.c.bias"),
        ("F.leaky_relu(self.a(x), 0.01)", "F.leaky_relu_(self.a(x.view(len(x), -1)), 0.01)"),
    ],
    ids=range(4),
)
def test_another_way_to_write_it_is_the_same_network(old, new):
    assert against_the_plain_one((old, new)) == {}


def test_compare_answers_with_a_layer_that_it_does_not_know():
    mish, other = (written(name, NET, ("torch.tanh(", f"F.{name}(")) for name in ("mish", "softsign"))
    alike = dropbench.compare(mish, mish)
    assert not alike
    assert set(alike.checks.status) == {"pass", "convention", "skipped"}
    assert "layer 'mish': it is a call of mish" in unproven(alike)["same_layers"]
    assert unproven(dropbench.compare(mish, other))["same_predictions"] == "the values first differ at layer 'softsign'"


RECURRENT = """
class Net(nn.Module):
    def __init__(self, change=0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.memory, self.head = nn.Embedding(20, 4), nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 2)
        self.memory.weight_hh_l0.data += change

    def forward(self, x):
        return self.head(self.memory(self.words(x))[1][0][-1])
"""


def test_a_recurrent_layer_raises_no_false_alarm_and_hides_no_difference():
    model = written("net", RECURRENT)
    assert dropbench.compare(model, model, input_shape=6).verdict == "not proven"
    found = unproven(dropbench.compare(model, f"{model}(0.1)", input_shape=6))
    assert found["same_predictions"] == "the values first differ at layer 'memory'"


def test_a_refusal_lists_every_obstacle():
    changes = [("# last", "self.norm, self.drop = nn.GroupNorm(2, 8), nn.Mish()"), ("self.c(x)", "self.c(x / x.abs())")]
    with pytest.raises(UsageError) as refusal:
        dropbench.port(written("net", NET, *changes), "torch", "out")
    assert str(refusal.value).splitlines()[1:] == [
        "- layer 'drop': it is nn.Mish",
        "- layer 'norm': it is nn.GroupNorm",
        "- layer 'abs': it is a call of abs",
        "- layer 'div': it is a call of div of one computed value by another",
    ]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x = self.drop(x)", "x = x if x.sum() > 0 else -x", "hands the data to Python"),
        ("self.drop(x)", "0 * x if self.training and torch.rand(1) < 1e-6 else x", "random numbers to Python"),
        (
            "self.drop(x)",
            "0 * x if self.training and __import__('random').random() < 1e-6 else x",
            "random numbers in Python",
        ),
        ("x = self.drop(x)", "x = x - x.mean(0)", "across the rows|batch"),
        ("x = self.drop(x)", "x = x.detach()", "stops the gradient"),
        ("x = self.drop(x)", "x[:, :2].mul_(2)", "in place"),
        ("x = self.drop(x)", "x = x.long().float()", "whole numbers"),
        (
            "return self.c(x)",
            "return self.c(x) if self.training else self.c(x).softmax(1)",
            "another way than inference",
        ),
        ("momentum=0.1", "momentum=None", "cumulative"),
        ("torch.manual_seed(0)", "", "--weights"),
        ("def __init__(self)", "def __init__(self, width)", "no arguments.*width"),
        (
            "# last",
            "self.a = nn.Sequential(nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())",
            "--input-shape",
        ),
        ("# last", "self.wide = nn.Linear(20_000, 20_000, device='meta')", "the limit is"),
    ],
    ids=range(13),
)
def test_what_cannot_be_carried_over_is_refused(old, new, message):
    with pytest.raises(UsageError, match=message):
        dropbench.port(written("net", NET, (old, new)), "torch", "out")


SCRIPTED = "\nPlain = Net\nNet = lambda: torch.jit.{}\n"


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("# last", "prune.l1_unstructured(self.a, 'weight', 0.3)", "computed from weight_mask and weight_orig"),
        ("# last", "parametrizations.weight_norm(self.b)", "weight norm"),
        ("# last", "nn.utils.weight_norm(self.b)", "computed from weight_g and weight_v"),
        ("return self.c(x)", "return self.c(x)" + SCRIPTED.format("script(Plain())"), "model.train()"),
        (
            "return self.c(x)",
            "return self.c(x)" + SCRIPTED.format("trace(Plain().eval(), torch.ones(2, 6))"),
            "no training mode",
        ),
        ("# last", "self.b = torch.jit.script(self.b)", "model.train()"),
    ],
    ids=range(6),
)
def test_pruned_weight_normed_and_scripted_models_port(old, new, note):
    results = dropbench.port(written("net", NET, (old, new)), "torch", "out")
    assert unproven(results) == {}
    assert note in "\n".join(results.manifest.notes)


BY_NAME = """
class Net(nn.Module):
    def __init__(self, units, entries=5):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.sizes, self.head = nn.Embedding(entries, units), nn.Linear(4, units), nn.Linear(units, 1)

    def forward(self, batch):
        both = self.table(batch["shop\\"'"]) * self.sizes(batch["sizes"])
        return {"price": self.head(both).squeeze(1), "features": both}
"""


def both_called(folder):
    import runpy

    import torch

    batch = {"sizes": torch.randn(3, 4), "shop\"'": torch.tensor([0, 6, 2])}
    models = runpy.run_path(f"{folder}/net.py")["Net"](3, entries=7), runpy.run_path(f"{folder}/out/model.py")["load"]()
    return [{key: each.tolist() for key, each in model(batch).items()} for model in models]


def test_a_port_takes_and_gives_the_dicts_that_the_original_does(inside, tmp_path):
    data = {"sizes": np.ones((2, 4)), "shop\"'": np.array([1, 6])}
    assert dropbench.port(written("net", BY_NAME) + "(3, entries=7)", "torch", "out", data=data)
    original, ported = inside("torch", both_called, tmp_path)
    assert original == ported


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").resolve(),)


def save_scripts(folder):
    import torch

    for name, saved in (("net", "plain"), ("saving", "saving")):
        path = folder / f"{name}.py"
        torch.jit.script(run_file(name, str(path), path.read_text()).Net()).save(folder / f"{saved}.pt")


def test_no_stored_code_runs(inside, tmp_path):
    Path("trap.pt").write_bytes(pickle.dumps(Trap(), protocol=2))
    with pytest.raises(UsageError, match="never loaded"):
        dropbench.port(written("net", NET), "torch", weights="trap.pt")
    written("saving", NET, ("x = self.drop(x)", f"torch.save(x, {str(tmp_path / 'sprung')!r})"))
    inside("torch", save_scripts, tmp_path)
    with pytest.raises(UsageError, match="not run, as it has aten::save"):
        dropbench.port("saving.pt", "torch")
    assert not Path("sprung").exists()
    assert dropbench.compare("plain.pt", "net.py:Net")


def test_a_model_file_does_not_overwrite_what_it_saves():
    Path("best.pt").write_text("a week of training")
    model = written("net", NET + f"\ntorch.save(Net().state_dict(), {str(Path('best.pt').resolve())!r})\n")
    assert dropbench.compare(model, model)
    assert Path("best.pt").read_text() == "a week of training"


def deep_or_wide(layers, units, faulty=None):
    """`faulty` names a layer whose output is 0.1% too large, in a way that no recorder sees."""
    return f"""
class Off(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options or {{}})
            return result * 1.001 if function is F.linear else result

def Net():
    torch.manual_seed(0)
    model = nn.Sequential()
    for inputs in [32] + [{units}] * {layers - 1}:
        model.extend([nn.Linear(inputs, {units}), nn.ReLU(), nn.Dropout(0.1)])
    for layer in model[::3]:
        nn.init.kaiming_normal_(layer.weight)
    if {faulty} is not None:
        model[3 * {faulty or 0}].weight = Off(model[3 * {faulty or 0}].weight.data)
    return model.append(nn.Linear({units}, 10))
"""


@pytest.mark.parametrize(("layers", "units"), [(50, 64), (2, 2048)])
def test_depth_and_width_hide_no_error_of_a_thousandth(layers, units, thorough):
    assert unproven(dropbench.port(written("net", deep_or_wide(layers, units)), "torch", "out")) == {}
    for faulty in range(layers) if thorough else [layers // 2]:
        results = dropbench.compare(written("faulty", deep_or_wide(layers, units, faulty)), "out")
        failed = results.checks.query("status == 'fail'").set_index("check")
        assert failed.loc["same_outputs", "where"] == f"layer '{3 * faulty}' (dense) output"
        assert "same_predictions" in failed.index
