"""What `compare` says of a gap is true of its figures, and no two sentences seem to contradict each other."""

import pandas as pd
import pytest

from dropbench.reporting.script_gap import Gap

# The figures of examples/train_keras.py against examples/train_torch.py.
EXAMPLE = {
    "metric": "accuracy",
    "rows": 450,
    "scores": [0.9422, 0.7067],
    "retrained": [0.94, 0.6542],
    "repeats": 10,
    "share": 1.0,
    "together": [-0.2858, -0.3373, -0.2343],
    "spread": 0.0597,
}
RATE = "dropout rate", "0.8", -0.384, -0.474, -0.294, "hurts"
FIRST_WEIGHTS = "first weights", "matrices: ±0.073", -0.013, -0.023, -0.002, "hurts"
EPSILON = "Adam's ε", "1e-08", 0.001, -0.005, 0.007, "not distinguishable"


def said(*rows, without=None, **figures):
    table = pd.DataFrame(list(rows), columns=["setting", "b", "effect", "low", "high", "verdict"])
    gap = Gap("b.py", table, {name: each for name, each in (EXAMPLE | figures).items() if name != without})
    return [f"{gap.lead()} {gap.cause()}".strip(), *gap.scores(), *gap.effects(), *gap.remainder()]


def test_an_effect_that_exceeds_the_gap_is_accounted_for():
    assert said(RATE, FIRST_WEIGHTS, EPSILON) == [
        "b.py scores 24 points lower. The main cause is its dropout rate of 0.8.",
        "The scripts' own models score 94.2% and 70.7% on held-out rows. That is one run of each, "
        "and chance can move such a gap by 15 points.",
        "Retrained 10 times, the two recipes score 94.0% and 65.4% on average: the second is 29 points lower.",
        "In retraining, the difference in dropout rate alone costs 38 points (29 to 47).",
        "In retraining, the difference in first weights alone costs 1.3 points (0.2 to 2.3).",
        "The intervals hold together at 95%.",
        "No effect can be told from chance for Adam's ε.",
        "One by one, the effects add up to a score 40 points lower, but all at once it is 29 points lower: "
        "the differences act on one another.",
    ]


@pytest.mark.parametrize(
    ("rows", "figures", "headline"),
    [
        ([FIRST_WEIGHTS], {}, "b.py scores 24 points lower. One cause is the difference in first weights."),
        ([RATE, ("loss", *RATE[1:])], {}, "b.py scores 24 points lower. One cause is its dropout rate of 0.8."),
        ([RATE], {"scores": [0.5, 0.9]}, "b.py scores 40 points higher."),
        ([RATE], {"scores": [0.7, 0.71]}, "The scores are as close as two runs of one script are."),
        ([EPSILON], {"without": "scores"}, "Retrained, b.py scores 29 points lower."),
        (
            [EPSILON],
            {"without": "scores", "together": [-0.2, -0.5, 0.1]},
            "Retrained, their scores cannot be told apart.",
        ),
        ([EPSILON], {"metric": "r2"}, "b.py scores 0.24 lower in R²."),
    ],
)
def test_the_headline_claims_no_more_than_was_measured(rows, figures, headline):
    assert said(*rows, **figures)[0] == headline


def test_what_is_left_of_a_gap_is_laid_at_the_right_door():
    assert said(EPSILON, ("loss", "other", None, None, None, "not measured"))[-1].endswith("could be measured alone.")
    assert "does not see is at work" in said(EPSILON, together=[0.0, -0.01, 0.01])[-1]
    assert "or the shorter retraining" in said(EPSILON, together=[0.0, -0.01, 0.01], share=0.25)[-1]
    assert "add up" not in said(RATE, together=[-0.37, -0.42, -0.32])[-1]
