"""Slips of a porter that leave every named setting as it was."""

import pytest
from scripts.in_torch import STEP, loop
from scripts.pairs import EQUAL
from test_scripts_compare import compare, watch  # noqa: F401

from scripts import edited

BACKWARD = "        loss.backward()\n"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"


def before_update(line):
    return loop(STEP, f"        {line}\n{STEP}")


def residual(line):
    return loop("self.drop = ", "self.mid = nn.Linear(32, 32)\n        self.drop = ", "x = self.drop(x)", line)


CLIPPED = before_update(CLIP)
CLAMPED = before_update("for each in model.parameters(): each.grad.clamp_(-0.01, 0.01)")
DRAWN = loop("shuffle=True", "sampler=torch.utils.data.RandomSampler(range(200), replacement=True)")
BY_HAND = "change to the gradients by hand"
DIFFERENT = {
    "clipped before the backward pass": (CLIPPED, loop(BACKWARD, f"        {CLIP}\n{BACKWARD}"), "clipping"),
    "clipped after the update": (CLIPPED, loop(STEP, f"{STEP}        {CLIP}\n"), "clipping"),
    "one layer clipped": (CLIPPED, before_update(CLIP.replace("model.", "model.last.")), "clipping"),
    "clipped one by one": (
        CLIPPED,
        before_update("for each in model.parameters(): nn.utils.clip_grad_norm_(each, 0.1)"),
        "clipping",
    ),
    "another norm": (CLIPPED, before_update(CLIP.replace("0.1", "0.1, 'inf'")), "clipping"),
    "clamped by hand": (loop(), CLAMPED, BY_HAND),
    "one gradient scaled": (loop(), before_update("model.first.weight.grad *= 0.1"), BY_HAND),
    "augmented": (loop(), loop("model(x)", "model(x + 0.1 * torch.randn_like(x))"), "variety of the rows"),
    "drawn with replacement": (loop(), DRAWN, "variety of the rows"),
    "dropout on the shortcut too": (
        residual("x = self.mid(self.drop(x)) + x"),
        residual("x = self.drop(x); x = self.mid(x) + x"),
        "dropout's place",
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_the_slip_is_the_one_difference(name, compare):  # noqa: F811
    a, b, setting = DIFFERENT[name]
    table = compare(("torch", a), ("torch", b)).differences
    assert table.setting.tolist() == [setting]
    assert table.a[0] != table.b[0]
    assert table.verdict[0] == "not measured" or table.low[0] < table.high[0]


SAME = {
    "a scaler of the loss": (
        loop(),
        loop(
            *("criterion =", "scaler = torch.amp.GradScaler('cpu')\ncriterion ="),
            *("loss.backward()", "scaler.scale(loss).backward()"),
            *("optimizer.step()", "scaler.step(optimizer), scaler.update()"),
        ),
    ),
    "other draws": (DRAWN, edited(DRAWN, "manual_seed(0)", "manual_seed(1)")),
    "a sum in the other order": (
        residual("x = x + self.drop(self.mid(x))"),
        residual("x = self.drop(self.mid(x)) + x"),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_what_changes_nothing_passes(name, compare):  # noqa: F811
    results = compare(*(("torch", text) for text in SAME[name]))
    assert results.ok, str(results)


def test_two_changes_by_hand_are_not_proven_the_same(compare):  # noqa: F811
    results = compare(("torch", CLAMPED), ("torch", edited(CLAMPED, "0.01", "0.02")))
    assert results.differences.empty
    assert not results.ok
    assert "cannot be compared" in str(results)


def test_keras_clipnorm_is_not_pytorchs(compare):  # noqa: F811
    a = "keras", edited(EQUAL["keras"], "0.9)", "0.9, clipnorm=0.1)", "epochs=8", "epochs=2")
    b = edited(EQUAL["torch"], STEP, f"        {CLIP}\n{STEP}", "range(8)", "range(2)")
    assert compare(a, ("torch", b)).differences.setting.tolist() == ["clipping"]
    each = edited(b, CLIP, "for each in model.parameters(): nn.utils.clip_grad_norm_(each, 0.1)")
    assert compare(a, ("torch", each)).differences.empty
