"""What `verify` and `compare` add to a script's own time and memory.

python benchmarks/watching.py short      # verify on three short scripts, at most 10 s more
python benchmarks/watching.py long       # verify on scripts of five minutes, at most 5% more
python benchmarks/watching.py compare    # compare on the example pair, at most a minute more than both
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import psutil

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
FRAMEWORKS = ("torch", "keras", "mxnet")
DROPBENCH = [sys.executable, "-P", "-m", "dropbench"]
DATA = """\
import sys
import numpy as np
EPOCHS = int(sys.argv[1])
rng = np.random.default_rng(0)
X = rng.random((12_000, 784), "float32")
Y = (X @ rng.normal(size=(784, 10))).argmax(1)
x, y, x_test, y_test = X[:10_000], Y[:10_000], X[10_000:], Y[10_000:]
"""
SCRIPTS = {
    "torch": """\
import torch
from torch import nn
model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10))
optimizer = torch.optim.Adam(model.parameters())
rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
for epoch in range(EPOCHS):
    model.train()
    for inputs, labels in torch.utils.data.DataLoader(rows, 64, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        model(torch.tensor(x_test))
""",
    "keras": """\
import keras
from keras import layers
model = keras.Sequential([layers.Dense(256, "relu"), layers.Dropout(0.3), layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, 64, EPOCHS, verbose=0, validation_data=(x_test, y_test))
""",
    "mxnet": """\
np.bool = bool
from mxnet import autograd, gluon, nd
net = gluon.nn.HybridSequential()
net.add(gluon.nn.Dense(256, "relu"), gluon.nn.Dropout(0.3), gluon.nn.Dense(10))
net.initialize()
net.hybridize()
trainer, criterion = gluon.Trainer(net.collect_params(), "adam"), gluon.loss.SoftmaxCrossEntropyLoss()
for epoch in range(EPOCHS):
    for inputs, labels in gluon.data.DataLoader(gluon.data.ArrayDataset(x, y), 64, shuffle=True):
        with autograd.record():
            loss = criterion(net(inputs), labels)
        loss.backward()
        trainer.step(len(inputs))
    net(nd.array(x_test)).asnumpy()
""",
}


def timed(command: list, folder: str, status: int = 0) -> tuple[float, float]:
    """Seconds, and the most megabytes that the process and its children held together."""
    started, most = perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(list(map(str, command)), cwd=folder, **quiet) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                most = max(most, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
                process.wait(0.5)
    if process.returncode != status:
        sys.exit(f"{' '.join(map(str, command))} ended with status {process.returncode}")
    return perf_counter() - started, most / 1e6


def verify(framework: str, seconds: float | None, folder: str) -> bool:
    script = Path(folder, f"in_{framework}.py")
    script.write_text(DATA + SCRIPTS[framework])
    epochs, one = 2, timed([sys.executable, script, 2], folder)[0]  # this also fills the file cache
    if seconds:
        start, more = (timed([sys.executable, script, count], folder)[0] for count in (2, 22))
        epochs = max(2, round((seconds - one) * 20 / (more - start)))
    alone, memory = timed([sys.executable, script, epochs], folder)
    watched, watched_memory = timed([*DROPBENCH, "verify", script, "--", epochs], folder)
    added, held = f"{watched - alone:+.1f} s, {watched / alone - 1:+.1%}", f"{memory:.0f} and {watched_memory:.0f} MB"
    print(f"{framework}: {alone:.1f} s alone, {watched:.1f} s verified ({added}); {held}")
    return watched - alone <= (0.05 * alone if seconds else 10)


def compare(folder: str) -> bool:
    scripts = [EXAMPLES / "train_keras.py", EXAMPLES / "train_torch.py"]
    alone = sum(timed([sys.executable, script], folder)[0] for script in scripts)
    compared = timed([*DROPBENCH, "compare", *scripts], folder, status=1)[0]
    print(f"both scripts: {alone:.1f} s alone, {compared:.1f} s compared ({compared - alone:+.1f} s)")
    return compared - alone <= 60


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("short", "long", "compare"))
    parser.add_argument("--frameworks", default=",".join(FRAMEWORKS))
    parser.add_argument("--seconds", type=float, default=300, help="of a long script")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "compare":
            return 0 if compare(folder) else 1
        seconds = options.seconds if options.what == "long" else None
        met = [verify(framework, seconds, folder) for framework in options.frameworks.split(",")]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
