from . import BINARY, DATA, LEAK, UNSCALED, VALUES, Case, edited

LOOP = f"""{DATA}\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(12, 32)
        self.drop = nn.Dropout(0.3)
        self.last = nn.Linear(32, 3)

    def forward(self, x):
        x = F.relu(self.first(x))
        x = self.drop(x)
        return self.last(x)

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
criterion = nn.CrossEntropyLoss()
loader = DataLoader(TensorDataset(torch.tensor(x_train), torch.tensor(y_train)), batch_size=32, shuffle=True)
for epoch in range(4):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        scores = model(torch.tensor(x_test))
"""
STEP = "        optimizer.step()\n"
OPTIMIZER = "torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
ONE_UNIT = "nn.Linear(32, 3)", "nn.Linear(32, 1)"
NORM = (
    "self.drop = ",
    "self.norm = nn.BatchNorm1d(32)\n        self.drop = ",
    "self.first(x)",
    "self.norm(self.first(x))",
)
PER_BATCH, PER_EPOCH = (STEP, STEP + "        scheduler.step()\n"), (STEP, STEP + "    scheduler.step()\n")


def loop(*pairs):
    return edited(LOOP, *pairs)


def scheduler(text):
    return "criterion =", f"scheduler = torch.optim.lr_scheduler.{text}\ncriterion ="


FOLDS = f"""{DATA}\
import argparse, copy, torch
from torch import nn

def fit(x, y, held_x, held_y, rate):
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Dropout(rate), nn.Linear(16, 3), nn.LogSoftmax(dim=1))
    model(torch.zeros(2, 12))
    optimizer, best = torch.optim.Adadelta(model.parameters()), None
    for epoch in range(3):
        for phase, inputs, labels in [("train", x, y), ("validation", held_x, held_y)]:
            model.train(phase == "train")
            for rows in torch.randperm(len(inputs)).split(25):
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    loss = nn.functional.nll_loss(model.forward(inputs[rows]), labels[rows])
                if phase == "train":
                    loss.backward()
                    optimizer.step()
        best = copy.deepcopy(model)
    torch.save(best.state_dict(), "best.pt")
    model.load_state_dict(torch.load("best.pt"))
    return best(held_x)

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float, default=0.2)
    x, y = torch.tensor(X), torch.tensor(Y)
    for fold in range(3):
        held = torch.arange(300) % 3 == fold
        fit(x[~held], y[~held], x[held], y[held], parser.parse_args().rate * fold)
"""
GAN = f"""{DATA}\
import torch
from torch import nn
maker = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 12))
judge = nn.Sequential(nn.Linear(12, 16), nn.LeakyReLU(0.2), nn.Dropout(0.3), nn.Linear(16, 1), nn.Sigmoid())
for_maker, for_judge = (torch.optim.Adam(each.parameters(), 2e-4, (0.5, 0.999)) for each in (maker, judge))
loss, yes, no = nn.BCELoss(), torch.ones(50, 1), torch.zeros(50, 1)
for real in torch.tensor(X).repeat(3, 1).split(50):
    for_judge.zero_grad()
    (loss(judge(real), yes) + loss(judge(maker(torch.randn(50, 4)).detach()), no)).backward()
    for_judge.step()
    for_maker.zero_grad()
    loss(judge(maker(torch.randn(50, 4))), yes).backward()
    for_maker.step()
"""
FULL_BATCH = f"""{DATA}\
import torch
from torch import nn
model = nn.Sequential(nn.Linear(12, 16), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(16, 1))
optimizer = torch.optim.RMSprop(model.parameters(), 0.01, momentum=0.5, centered=True)
x, y = torch.tensor(x_train), torch.tensor(T[:200])
for epoch in range(40):
    loss = ((model(x).squeeze() - y) ** 2).mean()
    if loss < 0.01:
        break
    model.zero_grad()
    loss.backward()
    optimizer.step()
model.eval()
print(model(torch.tensor(x_test)).shape, model(x[:3]).shape)
"""
ACCUMULATES = (
    *("for x, y in loader:\n        optimizer.zero_grad()", "for i, (x, y) in enumerate(loader):"),
    *("loss.backward()", "(loss / 2).backward()"),
    *(STEP, "        if i % 2 or i == 6:\n            optimizer.step()\n            optimizer.zero_grad()\n"),
)
MAX_NORM = "        model.first.weight.data = torch.renorm(model.first.weight.data, 2, {}, 0.5)\n"
CONVOLUTION = (
    *("nn.Linear(12, 32)", "nn.Conv2d(1, 8, 3, padding=1)", "nn.Dropout(", "nn.Dropout2d("),
    *("F.relu(self.first(x))", "F.max_pool2d(F.relu(self.first(x.view(-1, 1, 2, 6))), 2)"),
    *("nn.Linear(32, 3)", "nn.Linear(24, 3)", "self.last(x)", "self.last(torch.flatten(x, 1))"),
)
GROUPS = "[{'params': model.first.parameters(), 'lr': 1e-4}, {'params': model.last.parameters(), 'weight_decay': 0.01}]"

SOUND = {
    "plain": Case(LOOP),
    "folds": Case(FOLDS),
    "two networks": Case(GAN),
    "full batch": Case(FULL_BATCH),
    "accumulation": Case(loop(*ACCUMULATES)),
    "convolution": Case(loop(*CONVOLUTION)),
    "workers": Case(
        loop(
            "shuffle=True",
            "shuffle=True, num_workers=1, multiprocessing_context='fork', drop_last=True",
            "range(4)",
            "range(2)",
        )
    ),
    "batch norm and AdamW": Case(loop(*NORM, OPTIMIZER, "torch.optim.AdamW(model.parameters(), amsgrad=True)")),
    "steps by epoch": Case(loop(*scheduler("StepLR(optimizer, 1, 0.05)"), *PER_EPOCH)),
    "one cycle": Case(loop(*scheduler("OneCycleLR(optimizer, 0.1, total_steps=28)"), *PER_BATCH)),
    "cosine by batch": Case(loop(*scheduler("CosineAnnealingLR(optimizer, 28)"), *PER_BATCH)),
    "clipping": Case(loop(STEP, "        nn.utils.clip_grad_norm_(model.parameters(), 0.1)\n" + STEP)),
    "clipping values": Case(loop(STEP, "        nn.utils.clip_grad_value_(model.parameters(), 0.01)\n" + STEP)),
    "groups": Case(loop(OPTIMIZER, f"torch.optim.NAdam({GROUPS})")),
    "frozen": Case(loop("model = Net()", "model = Net()\nmodel.first.requires_grad_(False)")),
    "loaded and left out": Case(
        loop(
            "model = Net()",
            "model = Net()\nmodel.load_state_dict(Net().state_dict())",
            "model.param",
            "model.last.param",
        )
    ),
    "penalty": Case(loop("model(x), y)", "model(x), y) + 1e-3 * sum(p.square().sum() for p in model.parameters())")),
    "weights and smoothing": Case(loop("Loss()", "Loss(weight=torch.tensor([1.0, 2.0, 4.0]), label_smoothing=0.1)")),
    "class weights": Case(loop("Loss()", "Loss(weight=torch.tensor([1.0, 2.0, 4.0]))")),
    "sigmoid": Case(loop(*BINARY, *ONE_UNIT, "self.last(x)", "self.last(x).sigmoid()", "CrossEntropyLoss", "BCELoss")),
    "huber": Case(
        loop(*VALUES, *ONE_UNIT, "model(x), y", "y, model(x)[:, 0]", "CrossEntropyLoss()", "HuberLoss(delta=2.0)")
    ),
    "summed": Case(loop("Loss()", "Loss(reduction='sum')", "lr=0.1", "lr=0.001")),
    "log-softmax twice": Case(loop("self.last(x)", "F.log_softmax(self.last(x), 1)")),
    "functional dropout": Case(loop("self.drop(x)", "F.dropout(x, self.drop.p, self.training)")),
    "optional dropout": Case(loop("x = self.drop(x)", "if len(x) > 999:\n            x = self.drop(x)")),
    "high rate": Case(loop("torch.manual_seed(0)", "keep = 0.2", "Dropout(0.3)", "Dropout(1 - keep)")),
    "max-norm": Case(loop(STEP, STEP + MAX_NORM.format(0))),
    "scores all rows too": Case(LOOP + "model(torch.tensor(X)), model(torch.tensor(x_train[:50]))\n"),
    "cleared last": Case(
        loop("        optimizer.zero_grad()\n", "", STEP, STEP + "        optimizer.zero_grad(False)\n")
    ),
    "scripted at the end": Case(LOOP + "torch.jit.script(model).save('model.pt')\ntorch.jit.load('model.pt')\n"),
}
UNKNOWN = {
    "layer": Case(loop("F.relu(", "torch.sin("), gaps=("layer_outputs",)),
    "loss": Case(loop("criterion(model(x), y)", "F.multi_margin_loss(model(x), y)"), gaps=("loss",)),
    "optimizer": Case(loop(OPTIMIZER, "torch.optim.Rprop(model.parameters())"), gaps=("updates",)),
}
MISTAKEN = {
    "two models step first": Case(
        loop(
            *("model.parameters()", "[*model.parameters(), *head.parameters()]", "model(x)", "head(model(x))"),
            *("model = Net()", "model, head = Net(), nn.Linear(3, 3)"),
            *("loss.backward()\n        optimizer.step()", "optimizer.step()\n        loss.backward()"),
        ),
        "gradients_cleared_early",
        "optimizer = ",
    ),
    "no eval": Case(loop("    model.eval()\n", ""), "dropout_on_at_inference", "scores ="),
    "no eval, with gradients": Case(edited(FULL_BATCH, "model.eval()\n", ""), "dropout_on_at_inference", "print("),
    "a copy without eval": Case(
        LOOP + "copy = Net()\ncopy.load_state_dict(model.state_dict())\ncopy(torch.tensor(x_test))\n",
        "dropout_on_at_inference",
        "copy(torch",
    ),
    "functional dropout": Case(
        loop("        self.drop = nn.Dropout(0.3)\n", "", "self.drop(x)", "F.dropout(x, 0.3)"),
        "dropout_always_on",
        "F.dropout",
    ),
    "no train": Case(loop("    model.train()\n", ""), "dropout_off_after_evaluation", "loss ="),
    "eval throughout": Case(loop("model.train()", "model.eval()"), "dropout_off", "loss ="),
    "keep probability": Case(
        loop("class Net", "keep_prob = 0.7\nclass Net", "(0.3)", "(keep_prob)"), "keep_probability", "nn.Dropout"
    ),
    "never called": Case(loop("        x = self.drop(x)\n", ""), "dropout_never_called", "nn.Dropout"),
    "result unused": Case(loop("x = self.drop(x)", "self.drop(x)"), "dropout_result_unused", "nn.Dropout"),
    "seeded each step": Case(
        loop("optimizer.zero_grad()", "optimizer.zero_grad(), torch.manual_seed(1)"), "masks_repeat", "nn.Dropout"
    ),
    "only NumPy is seeded": Case(loop("torch.manual_seed(0)", "np.random.seed(0)"), "seed_misses_masks", "random.seed"),
    "softmax twice": Case(loop("self.last(x)", "F.softmax(self.last(x), 1)"), "squashed_twice", "loss ="),
    "sigmoid twice": Case(
        loop(*BINARY, *ONE_UNIT, "model(x), y", "model(x).sigmoid(), y", "CrossEntropy", "BCEWithLogits"),
        "squashed_twice",
        "loss =",
    ),
    "broadcast": Case(
        loop(*VALUES, *ONE_UNIT, "CrossEntropy", "MSE", "lr=0.1", "lr=0.01"), "broadcast_targets", "loss ="
    ),
    "broadcast by hand": Case(edited(FULL_BATCH, ".squeeze()", ""), "broadcast_targets", "loss ="),
    "raw scores": Case(loop("CrossEntropy", "NLL"), "not_log_probabilities", "loss ="),
    "one unit": Case(
        loop(*BINARY, *ONE_UNIT, "self.last(x)", "self.last(x).softmax(1)", "CrossEntropy", "BCE"),
        "softmax_over_one_unit",
        "loss =",
    ),
    "over rows": Case(
        loop("self.last(x)", "F.log_softmax(self.last(x), 0)", "CrossEntropy", "NLL"), "softmax_over_rows", "loss ="
    ),
    "swapped": Case(
        loop(*BINARY, *ONE_UNIT, "model(x), y", "y, model(x)", "CrossEntropy", "BCEWithLogits"),
        "loss_arguments_swapped",
        "loss =",
    ),
    "divided twice": Case(loop("model(x), y)", "model(x), y) / len(x)"), "divided_twice", "backward"),
    "summed": Case(loop("Loss()", "Loss(reduction='sum')"), "summed_loss", "backward"),
    "never cleared": Case(loop("        optimizer.zero_grad()\n", ""), "gradients_never_cleared", "step()"),
    "cleared early": Case(loop(STEP, "        optimizer.zero_grad()\n" + STEP), "gradients_cleared_early", "step()"),
    "cleared in accumulation": Case(
        loop(*ACCUMULATES, "        loss =", "        optimizer.zero_grad()\n        loss ="),
        "gradients_discarded",
        "step()",
    ),
    "no backward": Case(loop("loss.backward()", "loss.backward"), "no_backward", "step()"),
    "step first": Case(
        loop("        loss.backward()\n" + STEP, STEP + "        loss.backward()\n"),
        "gradients_cleared_early",
        "optimizer =",
    ),
    "no step": Case(loop("optimizer.step()", "optimizer.step"), "no_update", "optimizer ="),
    "layer in a list": Case(
        loop("nn.Linear(12, 32)", "[nn.Linear(12, 32)]", "self.first(x)", "self.first[0](x)"),
        "weights_not_in_optimizer",
        "optimizer =",
    ),
    "another model's optimizer": Case(
        loop("criterion =", "model = Net()\ncriterion ="), "weights_not_in_optimizer", "optimizer ="
    ),
    "detached": Case(loop("self.drop(x)", "self.drop(x).detach()"), "no_gradient", "self.first ="),
    "break": Case(loop(STEP, STEP + "        break\n"), "one_batch_per_epoch", "break"),
    "break under a log": Case(
        loop(STEP, STEP + "        if loss > 0:\n            break\n"), "one_batch_per_epoch", "in loader"
    ),
    "update after the loop": Case(
        loop("        loss.backward()\n" + STEP, "    loss.backward()\n    optimizer.step()\n"),
        "one_batch_per_epoch",
        "backward",
    ),
    "steps by batch": Case(
        loop(*scheduler("StepLR(optimizer, 2, 0.1)"), *PER_BATCH), "schedule_per_batch", "scheduler.step"
    ),
    "cosine by batch": Case(
        loop(*scheduler("CosineAnnealingLR(optimizer, 4)"), *PER_BATCH), "schedule_per_batch", "scheduler.step"
    ),
    "one cycle by epoch": Case(
        loop(*scheduler("OneCycleLR(optimizer, 0.1, total_steps=28)"), *PER_EPOCH),
        "schedule_per_epoch",
        "scheduler.step",
    ),
    "momentum": Case(loop(*NORM, "1d(32)", "1d(32, momentum=0.99)"), "batch_norm_momentum_reversed", "BatchNorm1d"),
    "max-norm": Case(loop(STEP, STEP + MAX_NORM.format(1)), "max_norm_other_axis", "optimizer ="),
    "leak": Case(loop(*LEAK), "rows_leak", "scores ="),
    "no split": Case(loop("X[:200], X[200:], Y[:200]", "X, X[200:], Y"), "rows_leak", "scores ="),
    "unscaled": Case(loop(*UNSCALED), "scaled_differently", "scores ="),
    "beside an unknown layer": Case(
        loop("F.relu(", "torch.sin(", "    model.eval()\n", ""),
        "dropout_on_at_inference",
        "scores =",
        ("layer_outputs",),
    ),
}
SEEDED = [loop(*NORM) + "weights = [each.numpy() for each in model.state_dict().values()]\n"]
