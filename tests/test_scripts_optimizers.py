"""`compare` sees how each weight is updated, whichever group or optimizer holds it."""

import pytest
from scripts.in_torch import OPTIMIZER, PER_BATCH, PER_EPOCH, STEP, loop, scheduler
from scripts.pairs import EQUAL, GLUON
from test_scripts_compare import compare, watch  # noqa: F401

from scripts import edited, in_keras


def grouped(optimizer, last="", *pairs):
    groups = f"[dict(params=model.first.parameters()), dict(params=model.last.parameters(), {last})]"
    return loop(OPTIMIZER, "torch.optim." + optimizer.replace("(", f"({groups}, ", 1), *pairs)


def two(second, *pairs):
    """The optimizer of the last layer steps first."""
    first = "other = " + OPTIMIZER.replace("model", "model.first")
    made = f"torch.optim.{second.replace('(', '(model.last.parameters(), ', 1)}\n{first}"
    return loop(OPTIMIZER, made, "optimizer.zero", "model.zero", *pairs, STEP, STEP + "        other.step()\n")


def in_epoch(number, text):
    return "    model.train()\n", f"    model.train()\n    if epoch == {number}:\n        {text}\n"


SGD, ADAM = "SGD(lr=0.1, momentum=0.9)", "Adam(lr=0.01)"
GROUPS = {
    "SGD's momentum": (SGD, "momentum=0.5"),
    "SGD's nesterov": (SGD, "nesterov=True"),
    "SGD's dampening": (SGD, "dampening=0.5"),
    "Adam's beta1": (ADAM, "betas=(0.5, 0.999)"),
    "Adam's beta2": (ADAM, "betas=(0.9, 0.9)"),
    "Adam's ε": (ADAM, "eps=1e-3"),
    "Adam's amsgrad": (ADAM, "amsgrad=True"),
    "weight decay": (ADAM, "weight_decay=0.01"),
    "trained weights": (SGD, "lr=0.101"),
    "schedule": ("Adagrad(lr=0.1)", "lr_decay=0.1"),
}


@pytest.mark.parametrize("setting", GROUPS)
def test_a_setting_of_a_later_group_is_compared(setting, compare):  # noqa: F811
    optimizer, last = GROUPS[setting]
    table = compare(("torch", grouped(optimizer)), ("torch", grouped(optimizer, last))).differences
    assert table.setting.tolist() == [setting]
    assert table.a[0] != table.b[0]
    assert table.low[0] < table.high[0]  # the retraining feels it


WARM = scheduler("LambdaLR(optimizer, lambda epoch: epoch / 3)") + PER_EPOCH
CYCLE = scheduler("OneCycleLR(optimizer, 0.1, 28)") + PER_BATCH
DIFFERENT = {
    "second optimizer's rate": (loop(), two("SGD(lr=0.01, momentum=0.9)"), "trained weights"),
    "second optimizer's momentum": (loop(), two("SGD(lr=0.1, momentum=0.5)"), "SGD's momentum"),
    "second optimizer's kind": (loop(), two("Adam(lr=0.1)"), "optimizer"),
    "one of two is scheduled": (
        loop(*scheduler("StepLR(optimizer, 2)"), *PER_EPOCH),
        two(SGD, *scheduler("StepLR(other, 2)"), *PER_EPOCH),
        "schedule",
    ),
    "in two optimizers": (loop(), edited(two(SGD), "model.first.parameters", "model.parameters"), "steps of a weight"),
    "rates that start at 0": (grouped(SGD, "", *WARM), grouped(SGD, "lr=0.01", *WARM), "trained weights"),
    "cycled momentum": (
        loop(*CYCLE, "28)", "28, cycle_momentum=False)", "momentum=0.9", "momentum=0.95"),
        loop(*CYCLE),
        "momentum's schedule",
    ),
    "made anew": (loop(), loop(*in_epoch(2, f"optimizer = {OPTIMIZER}")), "change of optimizer"),
    "frozen half way": (loop(), loop(*in_epoch(2, "model.last.requires_grad_(False)")), "schedule"),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_all_optimizers_are_followed_to_the_end(name, compare):  # noqa: F811
    a, b, setting = DIFFERENT[name]
    table = compare(("torch", a), ("torch", b)).differences
    assert table.setting.tolist() == [setting]
    assert table.a[0] != table.b[0]


PLAIN = ", momentum=0.9", ""
SAME = {
    "one optimizer or two": (loop(), two(SGD)),
    "groups or optimizers": (grouped(SGD, "lr=0.01, momentum=0.5"), two("SGD(lr=0.01, momentum=0.5)")),
    "a new plain SGD or a schedule": (
        loop(*scheduler("StepLR(optimizer, 2)"), *PER_EPOCH, *PLAIN),
        loop(*in_epoch(2, "optimizer = torch.optim.SGD(model.parameters(), 0.01)"), *PLAIN),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_updates_in_another_spelling_pass(name, compare):  # noqa: F811
    results = compare(*(("torch", text) for text in SAME[name]))
    assert results.ok, str(results)


def test_a_multiplier_of_the_first_layers_rate_is_read_in_mxnet(compare):  # noqa: F811
    a = edited(EQUAL["torch"], "weight_decay=0.002", "weight_decay=0.002, lr=0.005")
    b = edited(EQUAL["mxnet"], "trainer =", "net[0].weight.lr_mult = 0.1\ntrainer =")
    results = compare(("torch", a), ("mxnet", b))
    assert results.ok, str(results)


def test_a_multiplier_of_all_rates_is_a_difference_in_mxnet(compare):  # noqa: F811
    b = edited(GLUON, "trainer =", "net.collect_params().setattr('lr_mult', 0.1)\ntrainer =")
    assert compare(("mxnet", GLUON), ("mxnet", b)).differences.setting.tolist() == ["learning rate"]


def test_a_second_optimizer_is_read_in_keras(compare):  # noqa: F811
    pairs = "zip(gradients, model.trainable_variables)"
    b = edited(
        in_keras.TAPE,
        *("criterion =", "other = keras.optimizers.SGD(0.1, momentum=0.5)\ncriterion ="),
        *(pairs, f"list({pairs})[:2])\n    other.apply_gradients(list({pairs})[2:]"),
    )
    assert compare(("keras", in_keras.TAPE), ("keras", b)).differences.setting.tolist() == ["SGD's momentum"]
