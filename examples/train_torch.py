"""The rewrite of train_keras.py. It scores far lower, and `dropbench compare` says why."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = map(torch.tensor, train_test_split(x / 16, y, test_size=0.25, random_state=0))
loader = DataLoader(TensorDataset(x_train.float(), y_train), batch_size=32, shuffle=True)

keep_prob = 0.8
model = nn.Sequential(
    nn.Linear(64, 32),
    nn.ReLU(),
    nn.Dropout(keep_prob),
    nn.Linear(32, 32),
    nn.ReLU(),
    nn.Dropout(keep_prob),
    nn.Linear(32, 10),
)
optimizer = torch.optim.Adam(model.parameters())

for _ in range(15):
    for inputs, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

model.eval()
with torch.no_grad():
    print(f"accuracy {(model(x_test.float()).argmax(1) == y_test).float().mean():.1%}")
