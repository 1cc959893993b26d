"""A check that could not have failed is not a pass, and each check can fail."""

import numpy as np
import pytest
from support import ROOT, checks_of

import dropbench
from dropbench.adapters.numpy import NumpyAdapter
from dropbench.judge import plan
from dropbench.judge.findings import judged
from dropbench.judge.judge import Judge
from dropbench.judge.masks import MaskAudit, read_events
from dropbench.judge.shadow import Step
from dropbench.network import Batch, Dense, Dropout, Model, Trace
from dropbench.network.operations.unknown import Unknown

DROPPING = {"network": {"hidden": [24], "dropout": 0.5}}


def statuses(checks):
    return {check["check"]: check["status"] for check in map(dict, checks)}


def failed(checks):
    return {check["check"]: check["cause_id"] for check in checks if check["status"] == "fail"}


def test_a_few_draws_prove_nothing():
    masks = MaskAudit(Model(inputs=4, layers=[Dropout(rate=0.5)], task="regression"))
    masks.add(np.ones((4, 4)), [np.full((4, 4), 2.0)])
    assert statuses(masks.checks()) == {"mask_rate": "skipped", "mask_freshness": "skipped"}


def test_masks_that_never_show_are_not_proven():
    class OnlyThisNetwork(NumpyAdapter):
        def __init__(self, model, weights, seed):
            if model.inputs != 32:
                raise NotImplementedError("only 32 inputs")
            super().__init__(model, weights, seed)

    layers = [{"kind": "dropout", "rate": 1}, {"kind": "dropout", "rate": 0.5}, {"kind": "dense", "units": 1}]
    found = statuses(checks_of(OnlyThisNetwork, {"network": {"layers": layers}}))
    assert found["mask_rate"] == found["mask_freshness"] == found["seed"] == "skipped"


SHARED_MASK = [
    {"kind": "dense", "units": 6},
    {"kind": "dropout", "rate": 0.3, "shared_along": "batch"},
    {"kind": "dense", "units": 1},
]


@pytest.mark.parametrize(("extra", "failures"), [(0, {}), (0.05, {"mask_rate": "wrong_draw_rate"})])
def test_a_shared_mask_is_tested_in_its_place(extra, failures):
    class DropsMoreInThatPlace(NumpyAdapter):
        def __init__(self, model, weights, seed):
            super().__init__(model, weights, seed)
            if len(model.layers) == len(SHARED_MASK):
                self.random = Shifted(np.random.PCG64(seed))

    class Shifted(np.random.Generator):
        def random(self, *arguments, **options):
            return super().random(*arguments, **options) - extra

    checks = checks_of(DropsMoreInThatPlace, {"network": {"layers": SHARED_MASK}})
    assert failed(checks) == failures
    assert "skipped" not in statuses(checks).values()


def test_draws_alone_do_not_speak_for_a_place_where_masks_show():
    model = Model(inputs=4, layers=[Dropout(rate=0.5)], task="regression")
    masks, random = MaskAudit(model), np.random.default_rng(0)
    for x in np.ones((8, 1000, 4)):
        masks.add_alone(0, read_events(model, x, [2.0 * (random.random(x.shape) < 0.5)])[0])
    assert statuses(masks.checks()) == {"mask_rate": "pass", "mask_freshness": "pass"}
    masks.add(np.ones((4, 4)), [np.full((4, 4), 2.0)])
    assert statuses(masks.checks()) == {"mask_rate": "skipped", "mask_freshness": "skipped"}


def test_updates_too_small_to_see_are_not_proven():
    network = {"layers": [{"kind": "dense", "units": 1, "bias": False}]}
    found = statuses(checks_of("numpy", {"network": network, "optimizer": {"kind": "sgd", "learning_rate": 1e-14}}))
    assert (found["updates"], found["fast_loop"], found["gradients"]) == ("skipped", "skipped", "pass")


def test_a_missing_check_is_not_proven():
    assert statuses(plan.completed([judged("loss", 0, 1)], ["loss", "updates"])) == {
        "loss": "pass",
        "updates": "skipped",
    }


@pytest.mark.parametrize(("factor", "status"), [(1, "skipped"), (1.001, "fail")])
def test_an_unknown_layer_is_not_proven_and_hides_no_fault_beside_it(factor, status):
    model = Model(inputs=3, layers=[Unknown(what="Square", shape=(3,)), Dense(units=1, bias=False)], task="regression")
    x, weights, judge = np.arange(6.0).reshape(2, 3), {"1.weight": np.ones((3, 1))}, Judge(model)
    judge.add(Step.at_inference(x, weights, [x**2, factor * x**2 @ weights["1.weight"]]))
    assert statuses(judge.checks()) == {"same_outputs": status}


def test_masks_that_repeat_beyond_a_window_are_caught():
    class Repeats(NumpyAdapter):
        def __init__(self, model, weights, seed):
            super().__init__(model, weights, seed)
            self.seed = seed

        def step(self, batch):
            self.random = np.random.default_rng([self.seed, self.updates % 50])
            return super().step(batch)

    fields = DROPPING | {"training": {"batch_size": 64, "epochs": 8}}
    assert failed(checks_of(Repeats, fields, full=True)) == {"mask_freshness": "masks_repeat"}


def test_a_network_that_differs_from_its_twin_without_dropout_fails_that_check():
    class Differs(NumpyAdapter):
        def predict(self, x):
            return super().predict(x) * (1 if self.reference.model.noise else 1.001)

    assert failed(checks_of(Differs, DROPPING)) == {"inference_no_dropout": "unknown"}


@pytest.mark.parametrize(("hidden", "index"), [([64] * 50, 0), ([64] * 50, 61), ([64] * 50, 100), ([2048, 2048], 2)])
def test_a_thousandth_in_one_layer_is_caught_at_inference(hidden, index):
    class Off(NumpyAdapter):
        def forward(self, x):
            values = {-1: x}
            for place in range(len(model.layers)):
                values[place] = self.reference.layer(place, values, self.current, training=False)[0]
                values[place] *= 1.001 if place == index else 1
            return list(values.values())[1:]

    model = Model(
        inputs=32,
        layers=dropbench.Experiment(name="a", data={"source": "x"}, network={"hidden": hidden}).network.build(1),
        task="binary",
    )
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, (2 / shape[0]) ** 0.5, shape) for name, shape in model.shapes.items()}
    x = random.normal(size=(32, 32)).astype(np.float32)
    for adapter, status in ((NumpyAdapter, "pass"), (Off, "fail")):
        judge = Judge(model)
        judge.add(Step.at_inference(x, weights, adapter(model, weights, 0).forward(x)))
        (check,) = judge.checks()
        assert check.status == status
    assert check.where.startswith(f"layer {index} ")


def test_a_deep_network_is_proven_without_the_gradients_of_its_layers():
    class Terse(NumpyAdapter):
        def step(self, batch):
            outputs, loss, gradients = super().step(Batch(*batch))
            return Trace(outputs, loss, {name: gradients[name] for name in self.reference.model.trained})

    checks = checks_of(Terse, {"network": {"hidden": [16] * 50, "init": "he"}})
    assert set(statuses(checks).values()) == {"pass"}


def test_scores_come_from_predictions_that_were_checked(tmp_path):
    (tmp_path / "late.py").write_text(
        "from dropbench.adapters.numpy import NumpyAdapter\nclass Late(NumpyAdapter):\n    def predict(self, x):\n"
        "        scores = super().predict(x)\n        scores[77:78] *= len(x) != 1000\n        return scores\n"
    )
    mnist = dropbench.load_experiment(ROOT / "src" / "dropbench" / "experiments" / "mnist.toml")
    small = mnist.replace(
        split={"train_rows": 1000, "test_rows": 1000},
        network={"hidden": [8]},
        training={"epochs": 1},
        variants={"only": {}},
    )
    checks = dropbench.run(small, adapter="late.py", timing=False).checks.query("status != 'pass'")
    assert checks[["check", "subject", "cause_id"]].to_numpy().tolist() == [
        ["predictions", "trained", "predict_differs"]
    ]


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([{"kind": "lstm"}], "recurrent and attention layers are out of scope"),
        ([{"kind": "convolution", "filters": 1, "kernel": 3}], r"layer 0 \(convolution\).*reshape"),
        ([{"kind": "dense", "units": 1, "inputs": ["later"]}], "no earlier layer or input is called 'later'"),
        ([{"kind": "dense", "units": 1}, {"kind": "dense", "units": 1, "inputs": ["input"]}], "nothing uses layer 0"),
        ([{"kind": "dense", "units": 1, "frozen": True}], "no weight to train"),
        (
            [{"kind": "embedding", "entries": 3, "units": 1}, {"kind": "flatten"}, {"kind": "dense", "units": 1}],
            "whole numbers",
        ),
    ],
)
def test_a_wrong_graph_is_refused_before_training(layers, words):
    with pytest.raises(dropbench.UsageError, match=words):
        dropbench.verify(
            dropbench.Experiment.parse({"name": "a", "data": {"source": "synthetic"}, "network": {"layers": layers}}),
            frameworks="numpy",
        )
