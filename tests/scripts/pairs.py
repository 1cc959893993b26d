"""Pairs of scripts in which one difference matters, among several that do not."""

from typing import NamedTuple

from . import edited

DATA = """\
import numpy as np
from sklearn.datasets import load_digits
X, Y = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(X))
X, Y = (X[order] / 16).astype("float32"), Y[order]
x_train, x_test, y_train, y_test = X[:500], X[500:1000], Y[:500], Y[500:1000]
"""
TORCH = f"""{DATA}\
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
rows = torch.utils.data.TensorDataset(torch.tensor(x_train), torch.tensor(y_train))
for epoch in range(8):
    for x, y in torch.utils.data.DataLoader(rows, 32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
model.eval()
print((model(torch.tensor(x_test)).argmax(1).numpy() == y_test).mean())
"""
KERAS = f"""{DATA}\
import keras
from keras import layers
keras.utils.set_random_seed(0)
model = keras.Sequential([layers.Dense(32, "relu"), layers.Dropout(0.2), layers.Dense(10, "softmax")])
model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
model.fit(x_train, y_train, batch_size=32, epochs=8, verbose=0)
model.evaluate(x_test, y_test, verbose=0)
"""
GLUON = f"""{DATA}\
import mxnet as mx
from mxnet import autograd, gluon
mx.random.seed(0)
np.random.seed(0)
net = gluon.nn.Sequential()
net.add(gluon.nn.Dense(32, "relu"), gluon.nn.Dropout(0.2), gluon.nn.Dense(10))
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), "adam", dict(learning_rate=0.005))
for epoch in range(8):
    for x, y in gluon.data.DataLoader(gluon.data.ArrayDataset(x_train, y_train), 32, shuffle=True):
        with autograd.record():
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), y)
        loss.backward()
        trainer.step(len(x))
print((net(mx.nd.array(x_test)).argmax(1).asnumpy() == y_test).mean())
"""
# Each of these changes nothing that matters, and comes on top of the other first weights and ε.
IN_TORCH = edited(TORCH, "shuffle=True", "shuffle=True, drop_last=True", "lr=0.005", "lr=0.005, betas=(0.9, 0.99)")
IN_GLUON = edited(GLUON, "len(x)", "32", "rate=0.005", "rate=0.005, wd=1e-6")
SORTED = "Y[500:1000]\n", "Y[500:1000]\nx_train, y_train = x_train[y_train.argsort()], np.sort(y_train)\n"
SCHEDULE = "rows = ", "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)\nrows = "


class Pair(NamedTuple):
    a: tuple[str, str]  # a framework and a script
    b: tuple[str, str]
    topic: str
    setting: str


def from_keras(topic, setting, *pairs):
    return Pair(("keras", KERAS), ("torch", edited(IN_TORCH, *pairs)), topic, setting)


def from_torch(topic, setting, *pairs):
    return Pair(("torch", TORCH), ("mxnet", edited(IN_GLUON, *pairs)), topic, setting)


PAIRS = {
    "keep probability": from_keras("dropout", "dropout rate", "Dropout(0.2)", "Dropout(0.8)"),
    "no eval": Pair(
        ("keras", edited(KERAS, "(0.2)", "(0.5)")),
        ("torch", edited(IN_TORCH, "(0.2)", "(0.5)", "model.eval()\n", "")),
        *("dropout", "dropout at inference"),
    ),
    "softmax twice": from_keras("loss", "loss", "nn.Linear(32, 10)", "nn.Linear(32, 10), nn.Softmax(1)"),
    "sorted rows": from_keras("batches", "order of the rows", *SORTED, "shuffle=True", "shuffle=False"),
    "schedule": from_keras("schedule", "schedule", *SCHEDULE, "optimizer.step()", "optimizer.step(), scheduler.step()"),
    "activation": from_keras("layers", "activation", "nn.ReLU", "nn.Sigmoid"),
    "width": from_torch("layers", "layers", "Dense(32", "Dense(4"),
    "rate": from_torch("optimizer", "learning rate", "rate=0.005", "rate=0.0005"),
    "decay": from_torch("regularization", "weight decay", "wd=1e-6", "wd=0.2"),
    "first weights": from_torch("init", "first weights", "mx.init.Xavier()", "mx.init.Normal(1.0)"),
    "unscaled": from_torch("data", "scale of the inputs", "/ 16", "/ 255"),
}

XAVIER = "for layer in model[::3]:\n    nn.init.xavier_uniform_(layer.weight), nn.init.zeros_(layer.bias)\n"
GROUPS = "[dict(params=[model[0].weight], weight_decay=0.002), dict(params=list(model.parameters())[1:])]"
EQUAL = {
    "keras": edited(
        KERAS, "Adam(0.005)", "SGD(0.05, 0.9)", '"relu"', '"relu", kernel_regularizer=keras.regularizers.L2(0.001)'
    ),
    "torch": edited(
        TORCH, "optimizer =", XAVIER + "optimizer =", "Adam(model.parameters(), lr=0.005)", f"SGD({GROUPS}, 0.05, 0.9)"
    ),
    "mxnet": edited(
        GLUON,
        *('"adam", dict(learning_rate=0.005)', '"sgd", dict(learning_rate=0.05, momentum=0.9, wd=0.002)'),
        *("trainer =", "net.collect_params().setattr('wd_mult', 0)\nnet[0].weight.wd_mult = 1\ntrainer ="),
    ),
}
