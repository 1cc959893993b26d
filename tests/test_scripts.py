"""Each script gets the right verdict, with the right cause and line."""

import builtins
import runpy
from pathlib import Path

import numpy as np
import pytest

from scripts import in_keras, in_mxnet, in_torch, watched

FRAMEWORKS = {"torch": in_torch, "keras": in_keras, "mxnet": in_mxnet}


# By default each cause is planted once, and a few of each framework's sound scripts run.
FIRST_OF_EACH_KIND = [
    *{case.cause: case for own in reversed(FRAMEWORKS.values()) for case in own.MISTAKEN.values()}.values(),
    *(case for own in FRAMEWORKS.values() for case in list(own.SOUND.values())[:3]),
    in_mxnet.SOUND["module"],
    in_keras.MISTAKEN["function unseeded"],
    in_torch.MISTAKEN["two models step first"],
    *in_torch.UNKNOWN.values(),
]


def cases(*kinds):
    return [
        pytest.param(framework, case, id=f"{framework}-{kind.lower()}-{name}")
        for framework, scripts in FRAMEWORKS.items()
        for kind in kinds
        for name, case in getattr(scripts, kind).items()
    ]


@pytest.mark.parametrize(("framework", "case"), cases("SOUND", "UNKNOWN", "MISTAKEN"))
def test_a_script_gets_its_verdict(framework, case, inside, thorough):
    if not thorough and case not in FIRST_OF_EACH_KIND:
        pytest.skip("for --thorough")
    checks = inside(framework, watched, case.text).checks
    failed, unproven = ([check for check in checks if check.status == status] for status in ("fail", "skipped"))
    said = "\n".join(f"{check.check}: {check.cause} ({check.where})" for check in failed + unproven)
    assert {check.cause_id for check in failed} == ({case.cause} if case.cause else set()), said
    assert "could not follow" not in said
    if case.cause:
        assert failed[0].fix
        assert case.line in case.text.splitlines()[int(failed[0].where.removeprefix("train.py, line ")) - 1], said
        assert {check.check for check in unproven} >= set(case.gaps), said
    else:
        assert {check.check for check in unproven} - {"gradients"} == set(case.gaps), said
        passed = {check.check for check in checks if check.status == "pass"}
        assert passed | set(case.gaps) >= {"layer_outputs", "loss", "cleared_gradients", "updates", "trained_weights"}
        assert case.gaps or "gradients" in passed, said


def final_weights(text, folder):
    Path(folder, "plain.py").write_text(text)
    plain = runpy.run_path(str(Path(folder, "plain.py")))["weights"]
    watched(f"{text}import builtins\nbuiltins.found_weights = weights\n")
    return plain, vars(builtins).pop("found_weights")


@pytest.mark.parametrize(
    ("framework", "text"),
    [(name, text) for name, own in FRAMEWORKS.items() for text in own.SEEDED],
    ids=lambda each: each[:5],
)
def test_watching_does_not_change_the_weights(framework, text, inside, tmp_path):
    plain, under_watch = inside(framework, final_weights, text, tmp_path)
    for one, other in zip(plain, under_watch, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-4)
