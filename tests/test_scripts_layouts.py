"""`compare` goes by which values each layer takes, however a script spells that."""

import pytest
from test_scripts_compare import compare, watch  # noqa: F401

from scripts import edited

DATA = """\
import numpy as np
rng = np.random.default_rng(0)
X = rng.normal(size=(96, 6, 6, 2)).astype("float32")
Y = (X[:, 2, 2, 0] > 0).astype("int64")
"""


def in_keras(body):
    text = f"""{DATA}\
import keras
from keras import layers, ops
keras.utils.set_random_seed(0)
inputs = x = keras.Input(X.shape[1:])
{body}
model = keras.Model(inputs, layers.Dense(2, "softmax")(layers.Dropout(0.3)(layers.Flatten()(x))))
model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", run_eagerly=True)
model.fit(X, Y, batch_size=32, epochs=2, verbose=0)
"""
    return "keras", text


def in_torch(body, width, *pairs):
    text = f"""{DATA}\
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
X = X.transpose(0, 3, 1, 2)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(2, 4, 3), nn.Linear({width}, 2)
        for layer in self.children():
            nn.init.xavier_uniform_(layer.weight), nn.init.zeros_(layer.bias)

    def forward(self, x):
        {body}
        return self.last(F.dropout(x.flatten(1), 0.3, self.training))

model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
for epoch in range(2):
    for x, y in torch.utils.data.DataLoader(rows, 32, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
"""
    return "torch", edited(text, *pairs)


CONVOLVED = "x = layers.Conv2D(4, 3)(x)\n"
CROPPED = in_keras(CONVOLVED + "x = layers.Cropping2D(((1, 0), (0, 2)))(x)")
GATED = in_keras(CONVOLVED + "a, b = ops.split(x, 2, -1)\nx = layers.Concatenate()([a, a * ops.sigmoid(b)])")
GATE = "a, b = self.first(x).chunk(2, 1); x = torch.cat([a, a * b.sigmoid()], 1)"
PADDED = in_keras("x = layers.ZeroPadding2D(1)(x)\n" + CONVOLVED + "x = layers.MaxPooling2D()(x)")
PADDING = "4, 3)", "4, 3, padding=1)"
AS_GIVEN = "X = X.transpose(0, 3, 1, 2)", ""
SPATIAL = in_keras(CONVOLVED + "x = layers.SpatialDropout2D(0.2)(x)")
SAME = {
    "spatial dropout": (SPATIAL, in_torch("x = F.dropout2d(self.first(x), 0.2, self.training)", 64)),
    "a crop and a slice": (CROPPED, in_torch("x = self.first(x)[:, :, 1:, :-2]", 24)),
    "channels split and joined": (GATED, in_torch(GATE, 64)),
    "padding as a layer": (PADDED, in_torch("x = F.max_pool2d(self.first(x), 2)", 36, *PADDING)),
    "permuted in the model": (CROPPED, in_torch("x = self.first(x.permute(0, 3, 1, 2))[..., 1:, :2]", 24, *AS_GIVEN)),
    "a dense layer's units as an image": (
        in_keras("x = layers.Reshape((3, 3, 2))(layers.Dense(18, 'relu')(layers.Flatten()(x)))\n" + CONVOLVED),
        in_torch(
            "x = self.first(self.dense(x.flatten(1)).relu().view(-1, 2, 3, 3))",
            4,
            *("self.first, self.last = ", "self.dense, self.first, self.last = nn.Linear(72, 18), "),
        ),
    ),
}
TAKEN = "values that a layer takes"
DIFFERENT = {
    "spatial dropout of lines": (
        SPATIAL,
        in_torch("x = F.dropout2d(self.first(x).permute(0, 2, 3, 1), 0.2, self.training)", 64),
        "dropout's place",
    ),
    "the other side": (CROPPED, in_torch("x = self.first(x)[:, :, :-1, :-2]", 24), TAKEN),
    "split along the width": (GATED, in_torch(GATE.replace("1)", "-1)"), 64), TAKEN),
    "reshaped in the model": (
        CROPPED,
        in_torch("x = self.first(x.view(-1, 2, 6, 6))[..., 1:, :2]", 24, *AS_GIVEN),
        TAKEN,
    ),
    "reshaped in the data": (
        CROPPED,
        in_torch("x = self.first(x)[..., 1:, :2]", 24, "transpose(0, 3, 1, 2)", "reshape(-1, 2, 6, 6)"),
        TAKEN,
    ),
    "dropout before the pool": (
        PADDED,
        in_torch(
            "x = F.max_pool2d(F.dropout(self.first(x), 0.3, self.training), 2)",
            36,
            *(*PADDING, "F.dropout(x.flatten(1), 0.3, self.training)", "x.flatten(1)"),
        ),
        "dropout's place",
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_one_network_in_two_spellings_passes(name, compare):  # noqa: F811
    results = compare(*SAME[name])
    assert results.ok, str(results)


@pytest.mark.parametrize("name", DIFFERENT)
def test_other_values_in_the_same_shapes_are_a_difference(name, compare):  # noqa: F811
    a, b, setting = DIFFERENT[name]
    table = compare(a, b).differences
    assert table.setting.tolist() == [setting]
    assert table.a[0] != table.b[0]
    assert table.low[0] < table.high[0]  # the retraining feels it
